"""What SGLang runs in each of its processes. It does nothing in a server that does not name our backend."""

import json
import logging
import os
import threading
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from modelexpress.engines.leaving import drain_ranks
from modelexpress.engines.sglang import private
from modelexpress.errors import SettingsError
from modelexpress.serve.drain import drain_on_sigterm
from modelexpress.settings import StorageSettings
from modelexpress.settings.names import OLDER_NAMES

log = logging.getLogger(__name__)


def register() -> None:
    resolve = "sglang.srt.server_args.ServerArgs.resolve_once"
    HookRegistry.register(resolve, _before_resolving, HookType.BEFORE)
    HookRegistry.register(resolve, _after_resolving, HookType.AFTER)


def _before_resolving(server_args: Any) -> None:
    """Takes the small files from peers if the Hub cannot be reached. The path of a snapshot is left as it is."""
    if server_args.remote_instance_weight_loader_backend != "modelexpress" or envs.SGLANG_USE_MODELSCOPE.get():
        return
    if private.IS_RESOLVED.name in vars(server_args):
        return
    from modelexpress.files.locate import locate

    options = server_args.modelexpress_config or {}
    url = (json.loads(options) if isinstance(options, str) else options).get("url")
    variables = {OLDER_NAMES["server_address"]: url} if url else {}
    given = server_args.model_path
    if (path := locate(given, server_args.revision, server_args.download_dir, **variables)) != given:
        server_args.model_path, server_args.served_model_name = path, server_args.served_model_name or given


def _after_resolving(result: None, server_args: Any) -> None:
    """A hook imports its target, and SGLang's managers must not be imported before its settings are resolved."""
    if server_args.remote_instance_weight_loader_backend != "modelexpress":
        return
    from sglang.srt.arg_groups.overrides import resolving_view

    if (load_format := resolving_view(server_args).load_format) != "remote_instance":
        problem = (
            f"SGLang's load format is {load_format}, so it will not load from peers. "
            "Give --load-format remote_instance, and put an object store's URI in MX_MODEL_URI, not in --model-path."
        )
        if StorageSettings().require_peers:
            raise SettingsError(f"MX_REQUIRE_PEERS forbids reading storage, and {problem}")
        log.warning("%s", problem)
        return
    # SGLang applies the hooks of one target only once.
    on_sigterm = "sglang.srt.managers.tokenizer_manager.SignalHandler.sigterm_handler"
    HookRegistry.register(on_sigterm, _begin_draining, HookType.BEFORE)
    HookRegistry.register("sglang.srt.utils.kill_process_tree", _drain_before_killing, HookType.BEFORE)
    HookRegistry.register("uvicorn.Server.run", _drain_on_unhandled_sigterm, HookType.BEFORE)
    HookRegistry.apply_hooks()


def _begin_draining(*args: object, **kwargs: object) -> None:
    """In a thread, since the server's requests finish meanwhile."""
    threading.Thread(target=drain_ranks, args=[lambda: [os.getpid()]], name="mx-drain", daemon=True).start()


def _drain_on_unhandled_sigterm(*args: object, **kwargs: object) -> None:
    """Until its first request SGLang has no handler, so Uvicorn ends this process, and the ranks die with it."""
    drain_on_sigterm(lambda: drain_ranks(lambda: [os.getpid()]))


def _drain_before_killing(parent_pid: int | None, *args: object, **kwargs: object) -> None:
    drain_ranks(lambda: [parent_pid or os.getpid()])
