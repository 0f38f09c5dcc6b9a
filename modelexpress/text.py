"""Text for people."""

from collections.abc import Sequence
from itertools import groupby


def plain(text: str) -> str:
    """Text from the network must not move a terminal's cursor or start a log line of its own."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    )


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lines of aligned columns, each cell made plain."""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def ranges(numbers: Sequence[int]) -> str:
    """Such as 0-3,8."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"


def size_text(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes:.0f} B"


def rate_text(nbytes: int, seconds: float) -> str:
    return f"{size_text(nbytes / seconds)}/s" if seconds > 0 else "-"


def duration_text(seconds: float) -> str:
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds // scale:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
