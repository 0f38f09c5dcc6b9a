"""A rank that loads models through vLLM's real loader interface, and has no engine around it."""

import contextlib
import gc
import os
import types

import torch
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.v1.worker.gpu_worker import Worker

from modelexpress.engines.process import process
from modelexpress.engines.vllm.identity import command
from tests.engines.vllm.ranks import Recording, name_groups_by_replica


class DeviceWorker(Worker):
    """vLLM's GPU worker, whose sleep and reload methods run unchanged. A CPU worker cannot sleep.

    The sleep back end is a stand-in: it wipes the parameters where the real one unmaps them.
    """

    def __init__(self, config, model, on_suspend):
        self.vllm_config, self.model_config, self.device = config, config.model_config, torch.device("cpu")
        self.model_runner = types.SimpleNamespace(
            model=model,
            get_model=lambda: model,
            reset_lora_state=lambda: None,
            on_target_weights_replaced=lambda: None,
            reload_weights=lambda weights_iterator=None, weights_path=None, is_checkpoint_format=True: reload_weights(
                config, model, weights_iterator, weights_path, is_checkpoint_format
            ),
        )
        self._sleep_saved_parameters, self._sleep_saved_buffers, self._sleep_saved_draft_buffers = {}, {}, {}
        self._kv_cache_reclaimable = self._weight_update_active = False
        self._incomplete_weight_updates, self._weight_update_kv_cache_loan = set(), contextlib.ExitStack()
        self._on_suspend, self._saved = on_suspend, []

    @property
    def sleep_mode_backend(self):
        return self

    def suspend(self, level_or_discardable):
        self._on_suspend()
        parameters = list(self.model_runner.model.parameters())
        keep = level_or_discardable in (1, set())
        self._saved = [(parameter, parameter.data.clone()) for parameter in parameters] if keep else []
        for parameter in parameters:
            parameter.data.zero_()

    def resume(self, tags):
        for parameter, saved in self._saved if tags is None or "weights" in tags else ():
            parameter.data.copy_(saved)

    def get_draft_model(self):
        return None

    def synchronize_device(self):
        pass

    def compile_or_warm_up_model(self, changes=None):
        if changes:
            self.model_runner.model.get_parameter(changes).data.add_(1)


class Loading(Recording):
    def __init__(self, model, flags=(), load_format="modelexpress", before=None, edit=None, **sizes):
        self.record_log()
        if before:
            before()
        name_groups_by_replica()
        # What a worker would do before it loads.
        import vllm.v1.worker.cpu.shm  # noqa: F401

        torch.accelerator.get_memory_info = lambda: (1, 1)
        # vLLM's checks allow this one only with a model runner that needs a GPU, so it is set after them.
        prefill_context = sizes.pop("prefill_context_parallel_size", 1)
        flags = [*flags, *(f"--{name.replace('_', '-')}={size}" for name, size in sizes.items() if "size" in name)]
        flags += ["--distributed-executor-backend=external_launcher"] if "data_parallel_size" in sizes else []
        self.config = config = command.engine_config(command.parse(str(model), ["--enforce-eager", *flags]))
        config.parallel_config.prefill_context_parallel_size = prefill_context
        config.parallel_config.world_size *= prefill_context
        config.load_config.load_format = load_format
        config.parallel_config.worker_cls = f"{__name__}.DeviceWorker"
        config.parallel_config.rank = rank = int(os.environ["RANK"])
        if edit:
            edit(config)
        with set_current_vllm_config(config):
            init_distributed_environment(int(os.environ["WORLD_SIZE"]), rank, "env://", rank, "gloo")
            parallel = config.parallel_config
            ensure_model_parallel_initialized(
                parallel.tensor_parallel_size,
                parallel.pipeline_parallel_size,
                prefill_context,
                parallel.decode_context_parallel_size,
            )
            self.model = self.load()
        self.listed_at_suspend = None
        self.worker = DeviceWorker(config, self.model, self._note_listing)

    def load(self):
        return get_model(vllm_config=self.config)

    def unload(self):
        process.drop_all()
        self.config.compilation_config.static_forward_context.clear()
        self.model = self.worker = None
        gc.collect()

    def load_again(self):
        with set_current_vllm_config(self.config):
            self.model = self.load()

    def _note_listing(self):
        self.listed_at_suspend = listed()

    def call_worker(self, method, *args):
        with torch.no_grad():
            getattr(self.worker, method)(*args)
        return self.listed_at_suspend

    def load_draft(self, folder):
        with set_current_vllm_config(self.config):
            draft = ModelConfig(str(folder), runner="draft", enforce_eager=True)
            self.draft = get_model(vllm_config=self.config, model_config=draft, prefix="draft_model")
        return outputs(self.draft)

    def outputs(self):
        return outputs(self.model)


def listed():
    import modelexpress as mx
    from modelexpress.p2p_pb2 import SOURCE_STATUS_READY

    return [
        (ref.mx_source_id, ref.worker_rank) for ref in mx.MxClient().list_sources(None, SOURCE_STATUS_READY).instances
    ]


def outputs(model):
    """What each matrix does to one input. Unlike a checksum, this sees the packed copy that the kernel uses."""
    results = {}
    for name, layer in model.named_modules():
        if callable(vars(layer).get("cpu_linear")) and not name.endswith("embed_tokens"):
            x = torch.linspace(-1, 1, 256, dtype=torch.bfloat16)[None]
            results[name] = layer.cpu_linear(x, layer.weight, None).tolist()
    assert results
    return results
