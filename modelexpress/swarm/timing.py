"""How often a worker talks. Short pulls need quick news; long ones do not."""

# Nobody waits for a later heartbeat, and giving up on a registry that is only busy would add to its work.
HEARTBEAT_PATIENCE = 10


def sync_delay(elapsed: float) -> float:
    """Until a target's next call to the registry."""
    return min(max(elapsed / 2, 0.01), 0.5)


def back_off(answer_seconds: float) -> float:
    """The least time until the next call to a registry that took this long over the last. A slow one is busy."""
    return min(5 * answer_seconds, 5)


def progress_delay(elapsed: float) -> float:
    """Between two messages that tell a reader of new pieces."""
    return min(max(elapsed / 150, 0.001), 0.05)


def heartbeat_delay(records: int, *, is_behind: bool = False) -> float:
    """The least time between a source's heartbeats. A thousand a second leave a registry's core time for the rest.
    The cap keeps the time in which sources return to an emptied store under 15 s.
    A registry with less than a core falls behind, and then asks for a third as many."""
    return min(records / 1000, 10) * (3 if is_behind else 1)


def report_delay(loads: int) -> float:
    """Between two reports of a load's progress. They are only for display, so they get less than heartbeats do."""
    return min(max(loads / 400, 1), 20)


def claim_delay(waited: float) -> float:
    """Between two questions about another replica's claim."""
    return min(max(waited / 20, 0.01), 1)


def search_delay(waited: float) -> float:
    """Between a waiter's searches. The end of a claim prompts one at once, but a source may also appear otherwise."""
    return min(max(waited / 10, 2), 10)


def registry_patience(*, is_large: bool, has_answered: bool) -> float:
    """How long a load waits for a silent registry. Only a small model is read sooner than a registry restarts."""
    return 30 if is_large or has_answered else 0
