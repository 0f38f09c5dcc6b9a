"""Decides which pieces one target asks of which upstream. A set of pieces is the bits of an integer."""

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

# An upstream's window covers this much of its time, which hides the gap between requests.
_WINDOW_SECONDS = 0.01
# The most that may be in flight, as a part of all pieces. Among relays it is small, because a piece
# cannot travel on until it has arrived, and that wait is paid at every hop.
_MOST_IN_FLIGHT_ALONE, _MOST_IN_FLIGHT_AMONG_RELAYS = 1 / 128, 1 / 512
# A source's only reader has no neighbours to wait for it, and larger batches cost less for each byte.
_MOST_IN_FLIGHT_AS_ONLY_READER = 1 / 16
_MEMORY = 0.9  # How much of a rate's history survives each piece.
_PACE_SLACK_SECONDS = 0.1
_FAIR_TRIAL = 8  # The pieces that upstreams must average before one is judged.


@dataclass(slots=True)
class _Upstream:
    lanes: int
    full: int  # The pieces that it has once it is complete.
    can_relay: bool  # Otherwise it has all that it ever will.
    has: int = 0
    reader_index: int = 0
    reader_count: int = 1
    in_flight: int = 0
    pace: float = 0  # The pieces a second that it allows, or 0 for any number.
    not_before: float = 0
    busy_since: float = 0
    recent_pieces: float = 0
    recent_seconds: float = 0
    rate: float = 0  # Pieces a second while it had work, or 0 if it has not delivered yet.
    delivered: int = 0  # Since `weakest` last looked.
    judged: bool = False


class Planner:
    """No piece is ever in flight twice, since both reads would write to live memory."""

    def __init__(self, count: int, have: int = 0, seed: int | None = None) -> None:
        self.count = count
        self.have = have
        self._all = (1 << count) - 1
        self._unclaimed = self._all & ~have
        self._upstreams: dict[str, _Upstream] = {}
        self._random = random.Random(seed)

    @property
    def complete(self) -> bool:
        return self.have == self._all

    @property
    def starved(self) -> bool:
        """Nothing is on its way, and no upstream has a piece that we lack."""
        return not any(up.in_flight or up.has & self._unclaimed for up in self._upstreams.values())

    def lacks(self, pieces: int) -> bool:
        return bool(pieces & ~self.have)

    def is_spent(self, name: str) -> bool:
        """Whether we have all that this upstream will ever hold."""
        return not self.lacks(self._upstreams[name].full)

    def add(self, name: str, lanes: int, only: int | None = None) -> None:
        """An upstream of another layout holds `only` some of our pieces."""
        self._upstreams[name] = _Upstream(lanes, self._all if only is None else only, can_relay=only is None)

    def update(self, name: str, has: int, reader_index: int = 0, reader_count: int = 1, pace: float = 0) -> None:
        """We are number `reader_index` of the upstream's `reader_count` readers."""
        up = self._upstreams[name]
        up.has, up.reader_index, up.reader_count, up.pace = has & up.full, reader_index, reader_count, pace
        if not up.can_relay:
            up.full = up.has

    def remove(self, name: str) -> None:
        """Frees the upstream's unfinished pieces for others, so fence its reads first."""
        self._unclaimed |= self._upstreams.pop(name).in_flight

    def give_back_if_gone(self, name: str, pieces: Sequence[int]) -> bool:
        """For pieces whose reads have ended. Returns whether the upstream no longer has any of them."""
        up, gone = self._upstreams[name], sum(1 << piece for piece in pieces)
        if up.has & gone:
            return False
        up.in_flight ^= gone
        self._unclaimed |= gone
        return True

    def take(self, name: str, now: float) -> list[int]:
        """The next pieces for one lane to read. Empty if there is nothing for it now."""
        up = self._upstreams[name]
        wanted = up.has & self._unclaimed
        if not wanted or now < up.not_before:
            return []
        among_relays = total_rate = 0.0
        at_relays = at_faster = 0
        for other in self._upstreams.values():
            total_rate += other.rate
            among_relays = among_relays or other.has != other.full
            if other is not up:
                at_relays |= other.has if other.has != other.full else 0
                at_faster |= other.has if other.rate > 2 * up.rate else 0

        alone = _MOST_IN_FLIGHT_AS_ONLY_READER if up.reader_count == 1 else _MOST_IN_FLIGHT_ALONE
        most = self.count * (_MOST_IN_FLIGHT_AMONG_RELAYS if among_relays else alone)
        share = up.rate / total_rate if up.rate else 0
        window = int(min(min(up.rate, up.pace or up.rate) * _WINDOW_SECONDS, most * share) + 1.5)
        room = min(window - up.in_flight.bit_count(), -(-window // up.lanes))
        if room <= 0:
            return []
        # Near the end, a piece given to a slow upstream would arrive after all the rest.
        if up.rate and self._unclaimed.bit_count() * share < window:
            wanted &= ~at_faster
        rare = wanted & ~at_relays
        ours = self._unsent(rare, up, room) if up.has == up.full else []
        return self._claim(up, ours or self._at_random(rare or wanted, room), now)

    def _unsent(self, rare: int, up: _Upstream, count: int) -> list[int]:
        """A lone source should send each piece once. Each of its readers works up through a stripe of its own,
        then helps with the stripe that is furthest behind, from the far end."""
        stripes, spaced = _stripes(range((up.full & -up.full).bit_length() - 1, up.full.bit_length()), up.reader_count)
        if own := rare & stripes[up.reader_index]:
            return _lowest(own, count)
        behind = max((rare & spaced << up.reader_index & stripe for stripe in stripes), key=int.bit_count)
        pieces: list[int] = []
        while behind and len(pieces) < count:
            pieces.append(behind.bit_length() - 1)
            behind ^= 1 << pieces[-1]
        return pieces

    def _at_random(self, choices: int, count: int) -> list[int]:
        """A run from a uniformly chosen piece. Targets that chose alike would have nothing to give each other."""
        if not choices:
            return []
        wanted = self._random.randint(1, choices.bit_count())
        at = bisect_left(range(self.count + 1), True, key=lambda shift: (choices >> shift).bit_count() < wanted) - 1
        return [at + piece for piece in _lowest(choices >> at, count)]

    def _claim(self, up: _Upstream, pieces: list[int], now: float) -> list[int]:
        claimed = sum(1 << piece for piece in pieces)
        if not up.in_flight:
            up.busy_since = now
        up.in_flight |= claimed
        self._unclaimed ^= claimed
        if up.pace:
            up.not_before = max(up.not_before, now - _PACE_SLACK_SECONDS) + len(pieces) / up.pace
        return pieces

    def verified(self, name: str, pieces: Sequence[int], now: float) -> None:
        if not pieces:
            return
        up, arrived, kept = self._upstreams[name], sum(1 << piece for piece in pieces), _MEMORY ** len(pieces)
        self.have |= arrived
        up.in_flight ^= arrived
        up.delivered += len(pieces)
        up.recent_pieces = up.recent_pieces * kept + len(pieces)
        up.recent_seconds = up.recent_seconds * kept + now - up.busy_since
        up.busy_since, up.rate = now, up.recent_pieces / max(up.recent_seconds, 1e-9)

    def trickling(self, now: float, patience: float) -> list[str]:
        """Upstreams that have long held pieces which much faster ones could send. A trickle is not a stall."""
        return self._overtaken(now, patience, lambda other, waited: other.rate * waited > _FAIR_TRIAL)

    def holding_up_the_end(self, now: float, patience: float) -> list[str]:
        """Upstreams that have held pieces for a while, which others that have nothing left to do could send."""

        def is_ready(other: _Upstream, waited: float) -> bool:
            is_idle = not other.in_flight and not other.has & self._unclaimed
            return is_idle and (not other.rate or other.rate * waited > 2)

        return self._overtaken(now, patience, is_ready)

    def _overtaken(self, now: float, patience: float, can_take_over: Callable[[_Upstream, float], bool]) -> list[str]:
        names = []
        for name, up in self._upstreams.items():
            if up.in_flight and (waited := now - up.busy_since) > patience:
                stuck = up.in_flight
                for other in self._upstreams.values():
                    if other is not up and can_take_over(other, waited):
                        stuck &= ~other.has
                names += [] if stuck else [name]
        return names

    def weakest(self) -> str | None:
        """The upstream to trade for another: one that gave far less than the rest since the last call."""
        if (
            sum(up.delivered for up in self._upstreams.values()) < _FAIR_TRIAL * len(self._upstreams)
            and not self.starved
        ):
            return None
        judged = {name: up.delivered for name, up in self._upstreams.items() if up.judged}
        for up in self._upstreams.values():
            up.delivered, up.judged = 0, True
        name = min(judged, key=judged.__getitem__, default=None)
        return name if name and judged[name] * 3 * len(judged) <= sum(judged.values()) else None


def _lowest(choices: int, count: int) -> list[int]:
    pieces: list[int] = []
    while choices and len(pieces) < count:
        bit = choices & -choices
        pieces.append(bit.bit_length() - 1)
        choices ^= bit
    return pieces


@lru_cache(maxsize=64)
def _stripes(part: range, reader_count: int) -> tuple[list[int], int]:
    """A run of pieces for each reader, and the set of every `reader_count`-th piece."""
    edges = [1 << part.start + len(part) * reader_index // reader_count for reader_index in range(reader_count + 1)]
    return [high - low for low, high in pairwise(edges)], sum(1 << piece for piece in part[::reader_count])
