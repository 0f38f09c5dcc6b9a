"""Tries every architecture and weight format, and writes docs/models.md. With names, it tries and prints only those.

With --other-layout, each target has another id of its source's family, and so loads by part. With --refit, each model
is refitted to other weights instead. Neither writes a table.
"""

import multiprocessing.forkserver
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import tests.conftest  # noqa: F401  Keeps vLLM on loopback.
from tests.support.processes import CONTEXT, ROOT

WORK = ROOT / ".build/zoo"
_MOST_AT_ONCE = 8

if __name__ == "__main__":
    CONTEXT.set_forkserver_preload(["tests.zoo.preload"])
    multiprocessing.forkserver.ensure_running()  # It imports vLLM while we do.
    from tests.zoo import table
    from tests.zoo.cases import ARCHITECTURES, VARIANTS, try_case
    from tests.zoo.trial import DIFFERENT, Trial

    def run(name):
        result = try_case(name, folder := WORK / re.sub(r"\W+", "_", name), refit="--refit" in sys.argv)
        shutil.rmtree(folder, ignore_errors=True)
        print(table.row(name, result), flush=True)
        return name, result

    names = [name for name in sys.argv[1:] if name not in ("--other-layout", "--refit")] or [*ARCHITECTURES, *VARIANTS]
    Trial.other_layout = "--other-layout" in sys.argv
    if unknown := set(names) - {*ARCHITECTURES, *VARIANTS}:
        sys.exit(f"there is no row {unknown.pop()!r} in docs/models.md")
    WORK.mkdir(exist_ok=True)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)) as pool:
        results = dict(pool.map(run, names))
    if not sys.argv[1:]:
        table.write(ROOT / "docs/models.md", results, ARCHITECTURES)
    sys.exit(any(result.verdict == DIFFERENT for result in results.values()))
