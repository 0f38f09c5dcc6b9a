"""Shares an API server's LoRA adapters, and is its resolver for those that it lacks."""

import asyncio
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.lora.request import LoRARequest
from vllm.lora.resolver import LoRAResolver, LoRAResolverRegistry
from vllm.lora.utils import get_adapter_absolute_path

from modelexpress.engines.boundary import attempt
from modelexpress.engines.patching import Arguments, install
from modelexpress.engines.process import process
from modelexpress.engines.vllm.load.storage import Storage
from modelexpress.errors import FilesError, ModelExpressError
from modelexpress.files.adapters import Adapters
from modelexpress.identity.source import SourceIdentity, exact
from modelexpress.settings import Settings
from modelexpress.text import plain

log = logging.getLogger(__name__)

T = TypeVar("T")

_NAME = "modelexpress"


def install_hooks() -> None:
    """vLLM has a hook for finding an adapter, but none that tells of one that was loaded or unloaded."""
    if _NAME not in LoRAResolverRegistry.get_supported_resolvers():
        LoRAResolverRegistry.register_resolver(_NAME, resolver := PeerResolver())
        install(OpenAIServingModels, {"__init__": (None, resolver.attach)})
        for method in ("load_lora_adapter", "unload_lora_adapter", "resolve_lora"):
            setattr(OpenAIServingModels, method, _followed(getattr(OpenAIServingModels, method), resolver))


def _followed(method: Any, resolver: "PeerResolver") -> Any:
    @functools.wraps(method)
    async def call(models: Any, *args: Any, **kwargs: Any) -> Any:
        result = await method(models, *args, **kwargs)
        await resolver.follow(models.lora_requests)
        return result

    return call


class PeerResolver(LoRAResolver):  # type: ignore[misc]
    def __init__(self) -> None:
        self._config: Any = None
        self._adapters: Adapters | None = None
        self._shared: dict[str, Any] = {}  # vLLM's request for each adapter, by name.
        self._lock = asyncio.Lock()

    def attach(self, arguments: Arguments) -> None:
        self._config = arguments["engine_client"].vllm_config

    async def resolve_lora(self, base_model_name: str, lora_name: str) -> Any:
        if not (pulled := await self._try(lora_name, "pulled", lambda adapters: adapters.pull(lora_name))):
            return None
        log.info("adapter installed: name=%s source=%s", plain(lora_name), plain(pulled.source))
        is_3d = pulled.options.get("is_3d_lora_weight") is True
        # vLLM replaces the number with one of its own.
        return LoRARequest(lora_name=lora_name, lora_int_id=1, lora_path=pulled.folder, is_3d_lora_weight=is_3d)

    async def follow(self, loaded: dict[str, Any]) -> None:
        async with self._lock:
            for name in self._shared.keys() | loaded.keys():
                if (request := loaded.get(name)) is not self._shared.get(name):
                    await self._try(name, "shared", functools.partial(_share, name, request))
                    self._shared.update({name: request}) if request else self._shared.pop(name)

    async def _try(self, name: str, verb: str, step: Callable[[Adapters], T]) -> T | None:
        """In a thread, since the server goes on answering meanwhile."""

        def run() -> T:
            try:
                return step(self._open())
            except OSError as error:
                raise FilesError(str(error)) from None

        try:
            return await asyncio.to_thread(attempt, run)
        except ModelExpressError as error:
            log.warning("the adapter %s is not %s: %s", plain(name[:200]), verb, plain(str(error)))
            return None

    def _open(self) -> Adapters:
        if not self._adapters:
            config, settings = self._config, Settings(transport="tcp")
            storage = Storage(config.load_config, config.model_config, settings, config)
            extras = {"run": exact(settings.run)} if settings.run else {}
            base = SourceIdentity(model_name=storage.model_name, revision=storage.revision(), extra_parameters=extras)
            self._adapters = Adapters(process.worker(settings), base)
        return self._adapters


def _share(name: str, request: Any, adapters: Adapters) -> None:
    if request is None:
        adapters.forget(name)
    else:
        folder = Path(get_adapter_absolute_path(request.lora_path))
        adapters.share(name, folder, {"is_3d_lora_weight": request.is_3d_lora_weight})
