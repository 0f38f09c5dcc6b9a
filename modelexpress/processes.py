"""What the kernel says of running processes, and allows them."""

import contextlib
import os
import resource
from collections import defaultdict
from pathlib import Path


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    children: defaultdict[int, list[int]] = defaultdict(list)
    for other in filter(str.isdigit, os.listdir("/proc")):
        for parent in stat_fields(other)[1:2]:
            children[int(parent)].append(int(other))
    members = [pid]
    for member in members:
        members += children.pop(member, [])
    return members


def stat_fields(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat from the state on. The name before it may hold spaces."""
    return proc_file(pid, "stat").rpartition(")")[2].split()


def proc_file(pid: int | str, name: str) -> str:
    with contextlib.suppress(OSError):  # A process may end while we look.
        return Path("/proc", str(pid), name).read_text(errors="replace")
    return ""


def allow_most_open_files() -> None:
    """The usual soft limit is 1,024."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
