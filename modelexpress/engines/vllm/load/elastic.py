"""vLLM loads a rank that joins an elastic replica with placeholders, whatever the load format, and then moves experts
to it. Unless it shares them, the resized replica would no longer offer every expert."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from modelexpress.engines.boundary import attempt
from modelexpress.engines.patching import Arguments
from modelexpress.engines.process import process
from modelexpress.engines.vllm.hooks import install_hooks
from modelexpress.engines.vllm.identity.derive import source_identity
from modelexpress.engines.vllm.identity.facts import expert_layers
from modelexpress.engines.vllm.load.storage import Storage, apply_model_uri
from modelexpress.engines.vllm.plugin import configure_vllm_logging
from modelexpress.engines.vllm.ranks import Ranks
from modelexpress.errors import ModelExpressError
from modelexpress.load.family.joiner import share_arrivals
from modelexpress.load.outcomes import Wanted
from modelexpress.model.weights import Weights
from modelexpress.parts.division import Division
from modelexpress.settings import StorageSettings
from modelexpress.settings.fields import OUR_FORMATS

log = logging.getLogger(__name__)


@contextlib.contextmanager
def joining(arguments: Arguments) -> Iterator[None]:
    """Surrounds the load. The identity is taken first, since building a model edits its config."""
    worker, wanted = arguments["self"].worker, None
    if worker.vllm_config.load_config.load_format in OUR_FORMATS:
        configure_vllm_logging()
        with _logging_failure():
            wanted = attempt(lambda: _identify(worker.vllm_config))
    yield
    if wanted:
        with _logging_failure():
            attempt(lambda: _share(worker, wanted))


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except ModelExpressError as error:
        log.warning("this rank has joined its replica, but does not share its experts: %s", error)


def _identify(config: Any) -> Wanted:
    apply_model_uri(config, config.model_config, settings := StorageSettings())
    storage = Storage(config.load_config, config.model_config, settings, config)
    identity = source_identity(config, config.model_config, storage)
    return Wanted(process.worker(), identity, Ranks(config, config.model_config).worker_rank())


def _share(worker: Any, wanted: Wanted) -> None:
    model = worker.model_runner.get_model()
    layers = expert_layers(model)
    addresses = {rows.data_ptr() for layer in layers for rows in layer.movable if rows.numel()}
    # An expert's tensors are ordered by their shortest names, so aliases must count as they do on the other ranks.
    named = model.named_parameters(remove_duplicate=False)
    tensors = {name: tensor for name, tensor in named if tensor.data_ptr() in addresses}
    experts = Weights(tensors, {}, divide=(division := Division(model, layers)))
    share = share_arrivals(wanted, experts, division)
    process.follow_experts(model, share, expert_layers, gather=lambda ours: [])
    process.watch(model, wanted.worker, share, lambda: install_hooks(worker.vllm_config), warms_up=False)
