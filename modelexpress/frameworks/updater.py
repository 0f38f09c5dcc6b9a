"""The weight updater of slime and of its fork, vime. They and Ray are imported only once they call it."""

import functools
import secrets
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from modelexpress.errors import SettingsError
from modelexpress.frameworks.together import together
from modelexpress.load.vote import Ballot, Verdict, vote
from modelexpress.refit.trainer.trainer import Trainer
from modelexpress.settings import Settings


class Updater:
    """Every training rank has one, and all make the same calls. Keywords that it does not name go to `Settings`."""

    package: ClassVar[str]
    update_servers: ClassVar[Callable[..., None]]

    @classmethod
    def install(cls, args: Namespace) -> None:
        """For --custom-megatron-init-path, which runs just before the actor makes its updater."""
        if args.colocate:
            raise SettingsError("refits need rollout engines with GPUs of their own. Leave out --colocate.")
        # Not every release has these two flags.
        if getattr(args, "update_weight_transport", "") == "disk":
            raise SettingsError("refits write no files for the engines to reload. Leave out --update-weight-transport.")
        if getattr(args, "megatron_to_hf_mode", "") == "bridge":
            raise SettingsError("refits use the direct export, not Megatron-Bridge's. Leave out --megatron-to-hf-mode.")
        options = dict(getattr(args, "modelexpress", None) or {})

        def create(args: Namespace, model: Any, weights_getter: Any, **keywords: Any) -> Updater:
            updater = cls(args, model, weights_getter, **keywords, **options)
            updater.weight_version = getattr(args, "update_weight_start_version", 0)
            return updater

        actor = vars(import_module(f"{cls.package}.backends.megatron_utils.actor"))
        # Later releases have a factory, and earlier ones name the class.
        if not (known := actor.keys() & {"create_weight_updater", "UpdateWeightFromDistributed"}):
            raise SettingsError(f"this release of {cls.package} makes its weight updater in a way that we do not know")
        actor.update(dict.fromkeys(known, create))

    def __init__(
        self,
        args: Namespace,
        model: Sequence[torch.nn.Module],
        weights_getter: Callable[[], Mapping[str, torch.Tensor]],
        *,
        model_name: str,
        quantization_config: Mapping[str, Any] | None,
        run: str = "",
        deltas: bool = False,
        optional: str = "",
        **settings: Any,
    ) -> None:
        export = import_module(f"{self.package}.backends.megatron_utils.update_weight.hf_weight_iterator_direct")
        self.weight_version = 0  # The framework sets it when it resumes, and compares it with the engines'.
        self._weights, self._deltas, self._optional = weights_getter, deltas, optional
        self._exporter = export.HfWeightIteratorDirect(
            args=args, model=model, model_name=model_name, quantization_config=quantization_config
        )
        self._engines: Sequence[Any] = ()
        self._metrics: dict[str, float] = {}
        run = vote(self._groups(), Ballot(Verdict.GO, str(run or f"{self.package}-{secrets.token_hex(6)}"))).text
        together(self._groups(), functools.partial(self._open, run, settings))

    def _open(self, run: str, settings: dict[str, Any]) -> None:
        self._trainer = Trainer(run, settings=Settings(**settings))

    def connect_rollout_engines(
        self,
        rollout_engines: Sequence[Any],
        rollout_engine_lock: object,
        engine_gpu_counts: object = None,
        engine_gpu_offsets: object = None,
        engine_parallel_configs: object = None,
    ) -> None:
        """Engines find their own slices, and no group is formed, so neither their layout nor the lock is needed."""
        self._engines = tuple(rollout_engines)

    def disconnect_rollout_engines(self) -> None:
        self._engines = ()

    def update_weights(self) -> None:
        """A failure on any rank raises RefitError on all of them."""
        self.weight_version += 1
        started = time.monotonic()
        together(self._groups(), self._publish)
        published = time.monotonic()
        together(self._groups(), self._update_engines)
        self._metrics = {
            "perf/mx_publish_time": published - started,
            "perf/mx_update_engine_weights_time": time.monotonic() - published,
        }

    def pop_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def close(self) -> None:
        """The framework does not call this. The end of the process does the same."""
        self._trainer.close()

    @torch.no_grad()
    def _publish(self) -> None:
        stream = (pair for chunk in self._exporter.get_hf_weight_chunks(self._weights()) for pair in chunk)
        self._trainer.publish(self.weight_version, stream, base=self._trainer.version if self._deltas else None)

    def _update_engines(self) -> None:
        import ray

        if self._trainer.rank or not self._engines:
            return
        timeout = self._trainer.settings.refit_timeout
        urls = ray.get([engine.get_url.remote() for engine in self._engines], timeout=timeout)
        # An engine's further nodes have no URL. Like the framework's own updaters, this keeps the requests in flight.
        type(self).update_servers(self._trainer, [url for url in urls if url], pause="keep", optional=self._optional)

    def _groups(self) -> list[dist.ProcessGroup]:
        """The framework replaces its group whenever it offloads the trainer, so we must not keep it."""
        return [import_module(f"{self.package}.utils.distributed_utils").get_gloo_group()]
