"""The registry's silence is not a worker's. After a start or a pause, workers get time to report."""

import math
from collections.abc import Callable

# The registry looks at its clock several times within this, so a longer gap means that it did not run.
_PAUSE_SECONDS = 2
# A source notices a broken connection at once, and then tries to publish every second.
_RECOVERY_SECONDS = 3
# If the registry's host vanished, a source only notices when a heartbeat goes unanswered.
_RECOVERY_SECONDS_FOR_A_LARGE_MODEL = 17


class Recovery:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began, self._looked_at = -math.inf, clock()

    def begin(self) -> None:
        self._began = self._clock()

    def is_under_way(self, *, is_large: bool = False) -> bool:
        now, before = self._clock(), self._looked_at
        self._looked_at = now
        if now - before > _PAUSE_SECONDS:
            self._began = now
        return now - self._began < (_RECOVERY_SECONDS_FOR_A_LARGE_MODEL if is_large else _RECOVERY_SECONDS)
