"""Whether this process is at work. No loader reports progress, but one that hangs uses neither CPU nor I/O."""

import contextlib
import os
import re
from collections import defaultdict
from pathlib import Path


def work_done() -> tuple[float, int]:
    """CPU seconds and bytes of I/O so far. Child processes count, since one may be a download tool, and the
    calling thread does not, since looking is work too."""
    children: defaultdict[str, list[str]] = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        for parent in _stat(pid)[1:2]:
            children[parent].append(pid)
    family = [str(os.getpid())]
    for pid in family:
        family += children.pop(pid, [])
    seconds, nbytes = map(sum, zip(*map(_usage, family), strict=True))
    own_seconds, own_bytes = _usage("thread-self")
    return seconds - own_seconds, int(nbytes) - own_bytes


def _usage(pid: str) -> tuple[float, int]:
    counters = re.findall(r"^(?:[rw]char|read_bytes): (\d+)", _read(pid, "io"), re.MULTILINE)
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK"), sum(map(int, counters))


def _stat(pid: str) -> list[str]:
    """From the state on. The name before it may hold spaces."""
    return _read(pid, "stat").rpartition(")")[2].split()


def _read(pid: str, name: str) -> str:
    with contextlib.suppress(OSError):  # A process may end while we look.
        return Path("/proc", pid, name).read_text(errors="replace")
    return ""
