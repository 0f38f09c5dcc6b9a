"""Our log, inside an engine that configures only its own."""

import logging

from modelexpress.errors import SettingsError
from modelexpress.settings import Settings


def apply_log_level() -> None:
    """MX_LOG_LEVEL, unless the application has set a level."""
    ours = logging.getLogger("modelexpress")
    if ours.level == logging.NOTSET:
        try:
            ours.setLevel(Settings().log_level)
        except SettingsError:  # The load's log line reports it.
            ours.setLevel(logging.INFO)
