"""How often a worker talks. Short pulls need quick news; long ones do not."""


def sync_delay(elapsed: float) -> float:
    """Until a target's next call to the registry."""
    return min(max(elapsed / 2, 0.01), 0.5)


def progress_delay(elapsed: float) -> float:
    """Between two messages that tell a reader of new pieces."""
    return min(max(elapsed / 150, 0.001), 0.05)


def heartbeat_delay(records: int) -> float:
    """The least time between a source's heartbeats. A thousand a second leave a registry's core time for the rest.
    The cap keeps the time in which sources return to an emptied store under 15 s."""
    return min(records / 1000, 10)
