"""The class that TensorRT-LLM's `MXCheckpointLoader` builds for each load."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.logs import apply_log_level
from modelexpress.engines.trtllm.adapter import TrtllmAdapter
from modelexpress.engines.trtllm.reloads import before_reload
from modelexpress.engines.trtllm.request import Request
from modelexpress.errors import LoadError, ModelExpressError
from modelexpress.load.steps import Load, fill
from modelexpress.settings import StorageSettings

log = logging.getLogger(__name__)


class MxModelLoader:
    """The engine calls `load_model`, fills and finishes the model, calls `publish_model`, and at shutdown `cleanup`."""

    def __init__(
        self,
        *,
        model_config: Any,
        load_config: Any,
        checkpoint_loader: Any,
        checkpoint_dir: str,
        native_loader_kwargs: Mapping[str, Any],
        mapping: Any,
        source_identity: Any,
        prepare_post_transform_receiver: Callable[[nn.Module], None],
        transform_protocol_version: int | None,
        p2p_enabled: bool,
        mx_server_url: str | None,
    ) -> None:
        _show_our_log()
        StorageSettings().refuse_run("TensorRT-LLM")
        self.p2p_succeeded = False
        # It is in the id, so a source's is always the same.
        self.transform_protocol_version = transform_protocol_version
        self._request = Request(
            model_config=model_config,
            llm_args=load_config,
            checkpoint_loader=checkpoint_loader,
            checkpoint_dir=str(checkpoint_dir),
            native_kwargs=native_loader_kwargs,
            mapping=mapping,
            engine_identity=source_identity,
            prepare_receiver=prepare_post_transform_receiver,
            protocol=transform_protocol_version,
            is_qualified=p2p_enabled,
            server_url=mx_server_url,
        )
        self._unfinished: tuple[Load, TrtllmAdapter] | None = None
        self._at_cleanup: list[Callable[[], None]] = []

    def load_model(self, model: nn.Module) -> dict[str, Any]:
        """Fills `model` from peers and returns nothing, or returns the checkpoint for the engine to load."""
        self.cleanup()
        adapter = TrtllmAdapter(self._request, model)
        load = fill(adapter)
        self.p2p_succeeded = load.is_from_peers
        if self._request.is_qualified:
            self._unfinished = load, adapter
        else:
            load.finish()  # The engine will not call `publish_model`.
        return adapter.hand_over()

    def publish_model(self, model: nn.Module) -> None:
        if self._unfinished is None:
            return
        load, adapter = self._unfinished
        self._require_pulled_bytes(load)
        self._unfinished = None
        load.finish()
        if share := load.share:
            worker = adapter.worker

            def stop_sharing() -> None:
                worker.drop(share)
                share.shard.weights.release()

            self._at_cleanup.append(stop_sharing)
            try:
                self._at_cleanup.append(attempt(lambda: before_reload(model, self.cleanup)))
            except ModelExpressError as error:
                log.warning("not sharing %s, as changes to it would go unseen: %s", share.shard, error)
                self.cleanup()

    def cleanup(self) -> None:
        """Afterwards the weights may change or be freed."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            unfinished[0].abort()
        while self._at_cleanup:
            self._at_cleanup.pop(0)()

    def _require_pulled_bytes(self, load: Load) -> None:
        """A source publishes after the same hooks, so they must leave a receiver's bytes as they were."""
        try:
            changed = attempt(load.changed_since_pull)
        except ModelExpressError as error:
            changed = f"they can no longer be checked: {error}"
        if changed:
            self.cleanup()
            raise LoadError(
                f"TensorRT-LLM's post-load hooks altered weights that came from a peer ({changed}), so they no longer "
                "equal a storage load, and it is too late to read storage. Use checkpoint_format HF for this model."
            )


def _show_our_log() -> None:
    """The engine configures only its own logger."""
    ours = logging.getLogger("modelexpress")
    if not ours.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(asctime)s] [modelexpress] [%(levelname).1s] %(message)s"))
        ours.addHandler(handler)
    apply_log_level()
