"""modelexpress hold"""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Sequence
from pathlib import Path

from modelexpress import limits
from modelexpress.errors import SettingsError
from modelexpress.hold.folder import Folder
from modelexpress.hold.holder import Holder
from modelexpress.identity.checkpoint.hub import SNAPSHOT
from modelexpress.identity.checkpoint.revision import model_name
from modelexpress.processes import allow_most_open_files
from modelexpress.serve.worker import Worker
from modelexpress.settings import DEFAULT_REGISTRY_PORT, Settings, environment, values
from modelexpress.text import plain, size_text
from modelexpress.threads import DaemonExecutor

log = logging.getLogger(__name__)


def run(folder: Path, models: Sequence[str], max_bytes: str, keeps_versions: bool) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    names = list(dict.fromkeys(_name(item) for model in models for item in model.split(",") if item.strip()))
    if not names:
        raise SettingsError("name at least one model, as `modelexpress sources` shows it")
    try:
        limit = values.size(environment.clean(max_bytes)) if max_bytes.strip() else None
    except SettingsError as error:
        raise SettingsError(f"--max-bytes {max_bytes} is invalid: {error}") from None
    settings = Settings(transport="tcp")  # NIXL moves only memory.
    logging.getLogger().setLevel(settings.log_level)
    if not settings.server_address:
        settings = settings.model_copy(update={"server_address": f"localhost:{DEFAULT_REGISTRY_PORT}"})
    allow_most_open_files()  # Each copy keeps a file open.
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *details: stop.set())
    with contextlib.closing(Folder(folder.expanduser(), limit)) as copies:
        worker = Worker(settings)
        print(f"holding {plain(', '.join(names))} in {folder}, up to {size_text(copies.limit())}", flush=True)
        running = DaemonExecutor().submit(Holder(copies, worker, names, keeps_versions=keeps_versions).run, stop)
        running.add_done_callback(lambda _: stop.set())
        stop.wait()
        worker.drain(settings.drain_timeout)
        worker.close()
        running.result()


def _name(model: str) -> str:
    """An engine may have been given a folder that this host lacks."""
    model = environment.clean(model).rstrip("/")
    environment.require_expanded(model)
    limits.check_strings(model)
    if snapshot := SNAPSHOT.fullmatch(model):
        return snapshot["repo"].replace("--", "/")
    if model.startswith(("/", "./", "../", "~")):
        return os.path.basename(model)
    return model_name(model) if "://" in model else model
