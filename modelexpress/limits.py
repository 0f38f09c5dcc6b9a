"""The most that is taken from the network. docs/security.md sets these beside a trillion-parameter model."""

from modelexpress.errors import LimitError, ModelExpressError

MESSAGE_BYTES = 100 << 20  # What existing clients may send.
SWARM_REQUEST_BYTES = 1 << 20
LOAD_STATUS_BYTES = 16 << 10
IDENTITY_BYTES = 64 << 10
STRING_LENGTH = 1024
LABELS = 64
RECORDS = 100_000
PIECES = 1_000_000
TENSORS = 1_000_000
EXPERTS = 65_536
SCALARS = 250_000
CACHE_BYTES = 4 << 30
CACHE_FILES = 200_000


def check(what: str, size: int, most: int, error: type[ModelExpressError] = LimitError) -> None:
    if size > most:
        raise error(f"{what} is {size:,}, and the limit is {most:,}")


def check_strings(*texts: str) -> None:
    longest = max(texts, key=len, default="")
    if len(longest) > STRING_LENGTH:
        check(f"the length of {longest[:20]!r}...", len(longest), STRING_LENGTH)
