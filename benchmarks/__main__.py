"""Runs the benchmarks that are named, or all of them, and prints one table."""

import importlib
import sys

NAMES = ["memory"]

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        for row in importlib.import_module(f"benchmarks.{name}").run():
            print("| " + " | ".join(row) + " |", flush=True)
