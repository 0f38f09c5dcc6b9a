"""What vLLM runs in each of its processes. It stays light: most of them never load a model."""

import contextlib
import logging
import os
from typing import Any

from modelexpress.engines.leaving import drain_ranks
from modelexpress.engines.logs import apply_log_level
from modelexpress.engines.patching import Arguments, install, surround
from modelexpress.settings import environment
from modelexpress.settings.fields import VARIABLES, log_ignored
from modelexpress.settings.names import OLDER_NAMES

_RAY_LIST = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def register() -> None:
    # An RL framework may pin a release that is older than our load format, and needs none.
    with contextlib.suppress(ImportError):
        from vllm.model_executor.model_loader import ModelExpressModelLoader, register_model_loader

        register_model_loader("mx")(ModelExpressModelLoader)
    log_ignored(logging.getLogger("vllm.modelexpress"))  # Here, since Ray passes no misspelt name on to a worker.
    _pass_settings_through_ray()
    # Only a worker with a registry can have readers or be refitted.
    if environment.variables().keys() & {"MX_RUN", "MX_SERVER_ADDRESS", OLDER_NAMES["server_address"]}:
        _drain_before_shutdown()
        _keep_version_label()
        _share_from_late_joiners()
        _take_files_from_peers()
        _share_refits_of_dummy_weights()


def _drain_before_shutdown() -> None:
    """By default vLLM kills its engines right after it has signalled them, and their workers 5 s after."""
    with contextlib.suppress(ImportError):  # An older release, as above.
        from vllm.v1.engine.utils import CoreEngineProcManager
        from vllm.v1.executor.multiproc_executor import MultiprocExecutor

        install(CoreEngineProcManager, {"shutdown": (_drain_engines, None)})
        install(MultiprocExecutor, {"shutdown": (_drain_workers, None)})


def _drain_engines(arguments: Arguments) -> None:
    drain_ranks(lambda: [engine.pid for engine in arguments["self"].processes if engine.is_alive()])


def _drain_workers(arguments: Arguments) -> None:
    """An executor whose start has failed has no `workers`."""
    workers = vars(arguments["self"]).get("workers", ())
    drain_ranks(lambda: [worker.proc.pid for worker in workers if worker.proc.is_alive()])


def _share_from_late_joiners() -> None:
    if os.environ.get("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", "0") != "0":
        with contextlib.suppress(ImportError):  # An older release, as above.
            from vllm.distributed.elastic_ep.elastic_execute import ElasticEPScalingExecutor

            from modelexpress.engines.vllm.load.elastic import joining

            surround(ElasticEPScalingExecutor, "load_model", joining)


def _take_files_from_peers() -> None:
    with contextlib.suppress(ImportError, AttributeError):  # An older release, as above.
        from modelexpress.engines.vllm.files.small import install_hooks

        configure_vllm_logging()
        install_hooks()


def _share_refits_of_dummy_weights() -> None:
    """NeMo-RL forces the dummy format. Only a model that our loader has built can be shared later."""
    with contextlib.suppress(ImportError):  # An older release, as above.
        from vllm.model_executor.model_loader import BaseModelLoader, DummyModelLoader

        def load_model(loader: Any, vllm_config: Any, model_config: Any, **options: Any) -> Any:
            transfer = vllm_config.weight_transfer_config
            if transfer is None or transfer.backend != "modelexpress" or model_config is not vllm_config.model_config:
                return BaseModelLoader.load_model(loader, vllm_config, model_config, **options)
            from modelexpress.engines.vllm.loader import MxModelLoader

            ours = MxModelLoader(loader.load_config, storage_format="dummy", model_uri="")
            return ours.load_model(vllm_config, model_config, **options)

        DummyModelLoader.load_model = load_model


def _keep_version_label() -> None:
    from vllm.v1.engine.core import EngineCore

    if hasattr(EngineCore, "set_weight_version"):
        from modelexpress.engines.vllm.refit.version_label import ENGINE_HOOKS

        install(EngineCore, ENGINE_HOOKS)


def _pass_settings_through_ray() -> None:
    """Ray's workers get only the variables that vLLM lists. The advertised host differs on each node.
    The list is part of vLLM's compile key, so it is the same whichever of the settings are set."""
    ours = VARIABLES - {"MX_WORKER_HOST"}
    if ours & os.environ.keys():
        os.environ[_RAY_LIST] = ",".join(sorted(ours | set(filter(None, os.environ.get(_RAY_LIST, "").split(",")))))


def configure_vllm_logging() -> None:
    """Sends our log through vLLM's handlers, unless the application has given it handlers of its own."""
    ours, theirs = logging.getLogger("modelexpress"), logging.getLogger("vllm")
    if not ours.handlers and theirs.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), theirs.propagate
    apply_log_level()
