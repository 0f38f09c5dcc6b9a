"""What every transport provides. tests/transport/test_transport.py holds each of them to it."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from modelexpress.wire import peer_pb2


class Exporter(Protocol):
    """The source's side. It costs no CPU while idle, and no reader can crash it or block it."""

    def admit(self, grant: peer_pb2.Grant) -> AbstractContextManager[object]:
        """Writes this transport's offer into `grant`. The offer is good until the context exits."""

    def close(self) -> None:
        """Afterwards, this process no longer touches the weights and holds no registration of them."""


class Link(Protocol):
    """The target's side: a connection to one source, with a lane for each reading thread."""

    transport: str
    lanes: int

    def read(self, lane: int, pieces: Sequence[int]) -> Generator[Sequence[int], None, None]:
        """Yields the pieces as they come to be in place, unverified, in groups that are best digested together.

        Raises SourceError if the source fails or stalls.
        """

    def abort(self) -> None:
        """Makes reads fail promptly. Safe from any thread."""

    def close(self) -> None:
        """The fence: afterwards no late byte can land. Call it once no read is running."""
