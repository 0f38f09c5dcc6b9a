"""Runs the benchmarks that are named, or all of them. Prints a table, and exits non-zero if a target is missed."""

import importlib
import sys
import traceback

import tests.conftest  # noqa: F401  Keeps NIXL and vLLM on loopback.
from benchmarks.rows import HEADER
from tests.support.processes import CONTEXT

NAMES = [
    "links",
    "single",
    "scaling",
    "faults",
    "fleet",
    "registry",
    "stampede",
    "memory",
    "simulated",
    "layouts",
    "holder",
    "refit",
    "refit_memory",
    "refit_engine",
    "first_token",
]

if __name__ == "__main__":
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        sys.exit(f"there is no benchmark {unknown.pop()}; choose from {', '.join(NAMES)}")
    CONTEXT.set_forkserver_preload(["benchmarks.contenders"])
    print(HEADER)
    missed = False
    for name in names:
        try:
            for row in importlib.import_module(f"benchmarks.{name}").run():
                print(row, flush=True)
                missed |= not row.met
        except Exception:  # noqa: BLE001  The other parts take long, and do not depend on this one.
            traceback.print_exc()
            print(f"| The rest of `{name}` | **failed** | | |", flush=True)
            missed = True
    sys.exit(missed)
