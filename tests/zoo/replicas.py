"""One rank of any model: in a whole engine if that runs here, or else alone."""

import math
import os
import sys

import torch
from vllm import PoolingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

from modelexpress.engines.vllm.identity import derive
from tests.engines.vllm.ranks import PROMPTS, Rank, name_groups_by_replica
from tests.zoo.state import describe, fill_fresh_memory


class ZooRank(Rank):
    def __init__(self, log, is_other_layout=False):
        os.dup2(descriptor := os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.stdout.fileno())
        os.dup2(descriptor, sys.stderr.fileno())
        fill_fresh_memory()
        # vLLM inspects each model's class in a new Python, which would take most of the time.
        registry._run_in_subprocess = lambda inspect: inspect()
        self.models = []
        if is_other_layout:
            derived = derive._derived_settings
            derive._derived_settings = lambda *arguments: derived(*arguments) | {"vllm_pp_layer_partition": "other"}

    def start_engine(self, folder, before=None, **options):
        super().__init__(folder, before, **options)
        self.config = self.worker.vllm_config
        draft = self.worker.get_draft_model() if "speculative_config" in options else None
        self.models = [self.worker.get_model(), *filter(None, [draft])]

    def load_alone(self, folder, before=None, **options):
        self.record_log()
        name_groups_by_replica()
        if before:
            before()
        import vllm.v1.worker.cpu.shm  # noqa: F401  A worker would import this before it loads.

        torch.accelerator.get_memory_info = lambda: (1, 1)
        options = {"load_format": "modelexpress", "enforce_eager": True, **options}
        options.setdefault("max_model_len", 64)
        self.config = config = EngineArgs(str(folder), **options).create_engine_config()
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, f"file://{os.environ['ZOO_MEETING']}{os.getpid()}", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            torch.manual_seed(0)
            self.models = [get_model(vllm_config=config)]
            if speculative := config.speculative_config:
                self.models.append(get_model(vllm_config=config, model_config=speculative.draft_model_config))

    @torch.no_grad()
    def state(self):
        return describe(self.models)

    def outputs(self):
        if self.llm.model_config.runner_type == "pooling":
            task = self.llm.model_config.get_pooling_task(self.llm.supported_tasks)
            prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
            outputs = self.llm.encode(prompts, PoolingParams(), pooling_task=task, use_tqdm=False)
            answers = numbers = [number for output in outputs for number in output.outputs.data.flatten().tolist()]
        else:
            answers = self.answers()
            numbers = [logprob for _, rivals in answers for logprob in rivals.values()]
        if not all(map(math.isfinite, numbers)) or len(set(numbers)) < 2:
            raise ValueError("the random weights give outputs that are constant or not finite")
        return answers
