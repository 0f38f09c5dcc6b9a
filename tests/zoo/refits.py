"""Refits a model to a second checkpoint, and says whether it then equals a storage load of that one."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm.config import CUDAGraphMode, WeightTransferConfig, set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngineFactory

import modelexpress as mx
from tests.engines.vllm.training import REFIT
from tests.zoo.kernels import blackwell, hopper
from tests.zoo.state import reachable, text_of
from tests.zoo.trial import DIFFERENT, EQUAL_OUTPUTS, EQUAL_STATE, FAILURES, NOT_BUILT, Result, Trial, cause

NEXT, REFUSED, STOPS = "next", "refused", "stops serving"
_PLANNED_FAILURE = "the zoo has planned this failure"
# Earlier requests have left their entries here, and the engine's scheduler forgets those at a pause.
_OF_REQUESTS = re.compile(r"/kv_cache\b")
# No graph reads these.
_ON_THE_HOST = re.compile(r"_cpu$|/cpu_linear/")


def numbers(rank):
    """Flags and counters tell a reloaded layer from a new one, so only tensors and floats are compared."""
    kinds = (torch.Tensor, torch.nn.Module, float)
    found = {path: thing for path, thing in reachable(rank.models) if isinstance(thing, kinds)}
    return {path: text for path, thing in found.items() if not _OF_REQUESTS.search(path) and (text := text_of(thing))}


def _tensors(rank):
    return {path: thing for path, thing in reachable(rank.models) if isinstance(thing, torch.Tensor)}


def _weights(folder):
    weights = load_file(folder / "model.safetensors")
    for file in folder.glob("draft/model.safetensors"):
        weights |= {f"draft.{name}": tensor for name, tensor in load_file(file).items()}
    return weights


def _fail_once_at_the_end(model):
    def load_and_fail(weights):
        del model.load_weights
        model.load_weights(weights)
        raise MemoryError(_PLANNED_FAILURE)

    model.load_weights = load_and_fail


def refit(rank, folder, has_graphs):
    """An install that fails, one that repairs it, and one more. Returns the tensors that graphs have lost sight of."""
    if has_graphs:
        rank.config.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE
    before = {path: tensor.untyped_storage() for path, tensor in _tensors(rank).items() if tensor.numel()}
    with set_current_vllm_config(rank.config), mx.Trainer("run", 0, 1) as trainer:
        engine = WeightTransferEngineFactory.create_engine(
            WeightTransferConfig(backend="modelexpress"), rank.config, torch.device("cpu"), rank.models[0]
        )
        engine.draft = rank.models[1] if rank.models[1:] else None
        _fail_once_at_the_end(rank.models[0])
        for version, checkpoint in enumerate([folder / NEXT, folder, folder / NEXT]):
            trainer.publish(version, _weights(checkpoint), unwrap=False)
            engine.init_transfer_engine(engine.parse_init_info({"run": "run", "version_id": version}))
            try:
                engine.update_weights({"version_id": version})
            except mx.RefitError as error:
                if _PLANNED_FAILURE not in str(error):
                    raise
    kept = {tensor.untyped_storage().data_ptr() for tensor in _tensors(rank).values()}
    moved = [path for path, memory in before.items() if memory.data_ptr() not in kept]
    return [path for path in moved if has_graphs and not _ON_THE_HOST.search(path)]


class RefitTrial(Trial):
    def __init__(self, folder, options):
        super().__init__(folder, options | REFIT)

    def compare(self, *, in_engine=True):
        try:
            fresh, expected = self._served(how := "start_engine" if in_engine else "load_alone", NEXT)
        except FAILURES as error:
            self.close()
            return self.compare(in_engine=False) if in_engine else Result(NOT_BUILT, cause(error, self._folder))
        rank, first = self._served(how)
        try:
            moved = rank.run(refit, self._folder, self._options["before"] in (hopper, blackwell))
        except FAILURES as error:
            verdict = STOPS if "must not serve" in str(error) else REFUSED
            why = cause(error, self._folder)
            return Result(verdict if "modelexpress.errors" in str(error) else DIFFERENT, why)
        if in_engine and not rank.outputs() == expected != first:
            return Result(DIFFERENT, "the outputs")
        state = fresh.run(numbers)
        if stale := _unlike(state, rank.run(numbers)):
            stale -= _unlike(state, self._served(how, NEXT)[0].run(numbers))  # These belong to the process.
        for paths, what in [(sorted(stale), "values"), (moved, "tensors have left a graph's memory")]:
            if paths:
                Path(f"{self._folder}.differences").write_text("\n".join(paths))
                return Result(DIFFERENT, f"{len(paths)} {what}, such as {', '.join(paths[:3])}")
        unshared = next((line for line in rank.log() if "not shared" in line), "")
        return Result(EQUAL_OUTPUTS if in_engine else EQUAL_STATE, unshared[:400])

    def _served(self, how, checkpoint=""):
        """Some layers copy a weight at their first request."""
        rank, _ = self.start(how, checkpoint=checkpoint)
        return rank, how == "start_engine" and rank.outputs()


def _unlike(ours, theirs):
    """A reload changes which path reaches a shared tensor first, so a path that only one has says nothing."""
    return {path for path in ours.keys() & theirs.keys() if ours[path] != theirs[path]}
