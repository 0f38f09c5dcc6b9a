"""How often a target talks, given how long it has been pulling. Short pulls need quick news; long ones do not."""


def sync_delay(elapsed: float) -> float:
    """Until its next call to the registry."""
    return min(max(elapsed / 2, 0.01), 0.5)


def progress_delay(elapsed: float) -> float:
    """Between two messages that tell a reader of new pieces."""
    return min(max(elapsed / 150, 0.001), 0.05)
