"""Replicas whose ranks are SGLang's real model runners, each in a process of its own."""

import contextlib
import functools
import logging

import sglang
import torch
import xxhash
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.distributed.parallel_state import patch_tensor_parallel_group
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.server_args import prepare_server_args

from tests.engines.sglang.conftest import CORE
from tests.support.processes import Ranks, Remote, free_port

IS_1_0 = not sglang.__version__.startswith("0.")
PEERS = ["--load-format", "remote_instance", "--remote-instance-weight-loader-backend", "modelexpress"]
SMALL = ["--device", "cpu", "--max-total-tokens", "512", "--disable-overlap-schedule"]


def attention_dp(size):
    return ["--attn-dp-size", size] if IS_1_0 else ["--dp-size", size, "--enable-dp-attention"]


DP_ATTENTION = ["--tp-size", 2, *attention_dp(2), "--ep-size", 2, "--enable-dp-lm-head", "--moe-dense-tp-size", 1]


def publish(model, flags, rank=0):
    args = prepare_server_args(["--model-path", *map(str, [model, *SMALL, *flags])])
    runtime_context.publish(args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=0))
    return args, ModelConfig.from_server_args(args)


class Rank:
    def __init__(self, model, flags, rank, port, before=None):
        self._lines, handler = [], logging.Handler()
        handler.emit = lambda record: self._lines.append(handler.format(record))
        logging.getLogger("modelexpress").addHandler(handler)
        if before:
            before()
        args, config = publish(model, flags, rank)
        bootstrap.init_parallel_runtime(server_args=args, device="cpu", dist_port=port)
        bootstrap.init_layer_runtime(model_config=config)
        self._run_model = functools.partial(
            ModelRunner, mem_fraction_static=0.5, gpu_id=0, nccl_port=port, server_args=args
        )
        self.runner = self._run_model(model_config=config)

    def load_draft(self):
        args = runtime_context.get_server_args()
        config = ModelConfig.from_server_args(args, model_path=args.speculative_draft_model_path, is_draft_model=True)
        parallel = runtime_context.get_parallel()
        narrowed = patch_tensor_parallel_group(parallel.attn_tp_group, owns_attention=True)
        with narrowed if parallel.attn_dp_size > 1 else contextlib.nullcontext():
            self.runner = self._run_model(model_config=config, is_draft_worker=True)
        return self.tensors()

    def log(self):
        return "\n".join(self._lines)

    def run(self, function, *args):
        return function(self, *args)

    def tensors(self):
        """A digest of every tensor on every module, found without our own discovery."""
        return {
            f"{path}.{name}": (value.shape, xxhash.xxh64_digest(value.detach().float().contiguous().numpy()))
            for path, module in self.runner.model.named_modules()
            for name, value in {**vars(module), **module._parameters, **module._buffers}.items()
            if isinstance(value, torch.Tensor)
        }


class Replica(Ranks):
    def __init__(self, model, flags, size, env=None, before=None):
        port, env = free_port(), {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([CORE] * size), **(env or {})}
        self.ranks = [Remote(Rank, model, flags, rank, port, before, env=env) for rank in range(size)]
