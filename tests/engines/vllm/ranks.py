"""Replicas whose ranks are real vLLM engines, each in a process of its own."""

import logging
import os
import uuid
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from tests.support.processes import Ranks, Remote, free_port

PROMPTS = [[5, 17, 99, 3, 200, 41], list(range(10, 90))]


def name_groups_by_replica():
    """Replicas launched this way would all give their shared memory one name.

    Names that differ between ranks select gloo, which does not spin. Pipeline stages need the shared memory.
    """

    def name(group):
        return f"{os.environ['REPLICA_NAME']}-pp" if group.unique_name.startswith("pp") else str(os.getpid())

    _CPUSHMDistributed.make_group_name = staticmethod(name)


def reduce_like_a_server():
    """`vllm serve` sums tensor-parallel ranks in shared memory, which rounds otherwise than gloo."""
    _CPUSHMDistributed.make_group_name = staticmethod(
        lambda group: f"{os.environ['REPLICA_NAME']}-{group.unique_name[:2]}"
    )


class Recording:
    def record_log(self):
        from modelexpress import configure_vllm_logging

        configure_vllm_logging()
        self._lines = []
        handler = logging.Handler()
        handler.emit = lambda record: self._lines.append(record.getMessage())
        logging.getLogger("modelexpress").addHandler(handler)

    def log(self):
        return self._lines

    def load_lines(self):
        return [line for line in self._lines if line.startswith("loaded:")]

    def run(self, function, *args):
        """Calls a function of the test's with this rank."""
        return function(self, *args)


class Rank(Recording):
    def __init__(self, model, before=None, **options):
        self.record_log()
        name_groups_by_replica()
        del os.environ["VLLM_CPU_KVCACHE_SPACE"]
        if before:
            before()
        options = {"load_format": "modelexpress", "max_model_len": 128, "max_num_batched_tokens": 256, **options}
        options = {"enforce_eager": True, "enable_prefix_caching": False, "kv_cache_memory_bytes": 8 << 20, **options}
        self.llm = LLM(str(model), **options)
        self.worker = self.llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker
        if "pipeline_parallel_size" in options:
            # The CPU worker skips this in eager mode, and a later stage then has no input buffers.
            self.worker.model_runner.profile_run()

    def answers(self):
        """Each token, with the logprobs of its five likeliest rivals."""
        sampling = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)
        outputs = [
            self.llm.generate([{"prompt_token_ids": p}], sampling, use_tqdm=False)[0].outputs[0] for p in PROMPTS
        ]
        return [
            (token, {rival: entry.logprob for rival, entry in rivals.items()})
            for output in outputs
            for token, rivals in zip(output.token_ids, output.logprobs, strict=True)
        ]

    def experts(self):
        """For each layer and global expert held: its values, sorted, since the kernel repacks them."""
        found = {}
        for name, layer in self.worker.get_model().named_modules():
            if isinstance(layer, RoutedExperts):
                slots = range(layer.global_num_experts) if layer.expert_map is None else layer.expert_map.tolist()
                for expert, slot in enumerate(slots):
                    if slot >= 0:
                        values = torch.cat([layer.w13_weight[slot].flatten(), layer.w2_weight[slot].flatten()])
                        found[int(name.split(".")[2]), expert] = values.float().sort().values.numpy()
        return found


class Replica(Ranks):
    def __init__(self, kind, model, env=None, env_by_rank=None, **options):
        size = 1
        for axis in ("tensor", "pipeline", "data", "prefill_context"):
            size *= options.get(f"{axis}_parallel_size", 1)
        # vLLM refuses shared memory whose name exists, and a killed run may have left some, so no name is used twice.
        port, self.name, self.ranks = free_port(), f"test-{uuid.uuid4().hex}", []
        for rank in range(size):
            launch = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": size,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "REPLICA_NAME": self.name,
            }
            launch = {name: str(value) for name, value in launch.items()}
            if size > 1:
                options["distributed_executor_backend"] = "external_launcher"
            environment = {**launch, **(env or {}), **(env_by_rank or {}).get(rank, {})}
            self.ranks.append(Remote(kind, model, env=environment, **options))

    def kill(self):
        super().kill()
        for memory in Path("/dev/shm").glob(f"{self.name}-*"):
            memory.unlink()
