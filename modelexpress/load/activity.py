"""Whether this process is at work. No loader reports progress, but one that hangs moves no data."""

import os
import re
from typing import NamedTuple

from modelexpress.processes import family, proc_file, stat_fields

# In a second, an idle process's own threads stay well below these.
_BUSY_CPU_SECONDS = 0.05
_BUSY_BYTES = 256 << 10
# Quantising or compiling moves no data, but neither does a rank that spins in a collective for ever.
_LONGEST_COMPUTATION = 20 * 60


class Usage(NamedTuple):
    cpu_seconds: float
    read: int  # From files and pipes, and from disk into mapped memory.
    written: int
    received: int  # Over the network, by the whole pod. The kernel does not count that for a process.


def usage() -> Usage:
    """Child processes count, since one may be a download tool. The calling thread's own looking does not."""
    totals = map(sum, zip(*map(_usage_of, family(os.getpid())), strict=True))
    seconds, read, written = (total - own for total, own in zip(totals, _usage_of("thread-self"), strict=True))
    received = re.findall(r"^ *(?!lo:)[^ :]+: *(\d+)", proc_file("self", "net/dev"), re.MULTILINE)
    return Usage(seconds, int(read), int(written), sum(map(int, received)))


def _usage_of(pid: int | str) -> tuple[float, float, float]:
    io = {name: int(count) for name, count in re.findall(r"(\w+): (\d+)", proc_file(pid, "io"))}
    fields = stat_fields(pid)
    faulted = sum(map(int, fields[9:10])) * os.sysconf("SC_PAGE_SIZE")
    read = max(io.get("rchar", 0), io.get("read_bytes", 0), faulted)
    return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK"), read, io.get("wchar", 0)


class Activity:
    """Judges a storage load by its usage, of which it is told about once a second."""

    def __init__(self, first: Usage, now: float, patience: float) -> None:
        self._last, self._patience = first, patience
        self._worked_at = self._moved_data_at = now

    def is_at_work(self, usage: Usage, now: float) -> bool:
        cpu_seconds, read, written, received = (new - old for new, old in zip(usage, self._last, strict=True))
        self._last, computes = usage, cpu_seconds > _BUSY_CPU_SECONDS
        # What the pod receives may be for another process, so it counts only while ours is busy too.
        if read + written > _BUSY_BYTES or (computes and received > _BUSY_BYTES):
            self._worked_at = self._moved_data_at = now
        elif computes and now - self._moved_data_at < _LONGEST_COMPUTATION:
            self._worked_at = now
        return now - self._worked_at < self._patience
