"""Derives the source identity from vLLM's config."""

import dataclasses
import functools
import os
from typing import Any

from pydantic.fields import FieldInfo
from vllm import envs

from modelexpress.engines.identity.builder import Config
from modelexpress.engines.identity.checkpoint import Checkpoint
from modelexpress.engines.vllm.identity.fields import ENVIRONMENT, VLLM
from modelexpress.identity.source import SourceIdentity
from modelexpress.identity.topology import Topology
from modelexpress.identity.values import config_digest


@VLLM.requiring_fields()
def source_identity(config: Any, model_config: Any, checkpoint: Checkpoint, prefix: str = "") -> SourceIdentity:
    read = functools.partial(_read_config, config, model_config)
    settings = VLLM.classify(read, moe=model_config.is_moe, draft=is_draft(config, model_config))
    topology = topology_of(config, model_config)
    return VLLM.identity(
        checkpoint,
        sizes=(topology.tp, topology.pp, topology.ep),
        dtype=model_config.dtype,
        quantization=model_config.quantization,
        settings={**topology.extra_parameters, **settings, **_derived_settings(config, model_config, prefix)},
    )


def topology_of(config: Any, model_config: Any) -> Topology:
    return parallel_topology(config.parallel_config, moe=model_config.is_moe)


def parallel_topology(parallel: Any, *, moe: bool) -> Topology:
    return Topology(
        tp=parallel.tensor_parallel_size,
        pp=parallel.pipeline_parallel_size,
        dp=parallel.data_parallel_size,
        pcp=parallel.prefill_context_parallel_size,
        moe=moe,
        # A dense draft model runs under its MoE target's parallel config.
        expert_parallel=parallel.enable_expert_parallel and moe,
    )


def is_draft(config: Any, model_config: Any) -> bool:
    speculative = config.speculative_config
    if model_config.runner_type == "draft" or model_config is not config.model_config:
        return True
    # Methods such as ngram have no draft model, and point this field at the main one.
    return (
        speculative is not None
        and model_config is speculative.draft_model_config is not speculative.target_model_config
    )


def takes_refits(config: Any, model_config: Any) -> bool:
    transfer = config.weight_transfer_config
    return transfer is not None and transfer.backend == "modelexpress" and not is_draft(config, model_config)


def _derived_settings(config: Any, model_config: Any, prefix: str) -> dict[str, object]:
    parallel, multimodal = config.parallel_config, model_config.multimodal_config
    variables = filter(ENVIRONMENT.fullmatch, envs.environment_variables.keys() & os.environ.keys())
    settings: dict[str, object] = {
        "hf_config": config_digest(model_config.hf_config.to_dict()),
        "runner": model_config.runner_type,
        **{name.lower(): getattr(envs, name) for name in variables},
    }
    optional = {
        "convert": model_config.convert_type != "none" and model_config.convert_type,
        "lora": config.lora_config is not None,
        "additional_config": config.additional_config,
        # The built-in worker classes stand for the hardware, which the layout covers.
        "worker_cls": not str(parallel.worker_cls).startswith(("auto", "vllm.")) and parallel.worker_cls,
        "disabled_modalities": multimodal and sorted(k for k, v in multimodal.limit_per_prompt.items() if not v.count),
        "num_redundant_experts": parallel.enable_eplb and parallel.eplb_config.num_redundant_experts,
        "prefix": prefix,
        "role": is_draft(config, model_config) and "draft",
    }
    if _replicates_queries(parallel):
        optional["dcp_q_replicate"] = f"{parallel.decode_context_parallel_size}"
    return settings | {name: value for name, value in optional.items() if value}


def _replicates_queries(parallel: Any) -> bool:
    """The one case in which decode context parallelism changes what a rank holds."""
    wanted = envs.VLLM_DCP_Q_REPLICATE if "VLLM_DCP_Q_REPLICATE" in os.environ else parallel.dcp_q_replicate
    return bool(wanted) and parallel.decode_context_parallel_size > 1


def _read_config(config: Any, model_config: Any, path: str) -> Config:
    """A draft has a model config of its own, and shares the others with the main model."""
    if path == "environment":
        return Config(envs, envs.environment_variables.keys() & os.environ.keys())
    first, *rest = path.split(".")
    roots = vars(config) | {"vllm_config": config, "model_config": model_config}
    # A later release may have dropped a config, and those that we only search for new fields are not in every release.
    if first not in roots and VLLM.is_known_release and VLLM.classified(path):
        raise VLLM.lacking(first)
    values = functools.reduce(getattr, rest, roots.get(first))
    declared = {} if values is None else {field.name: field for field in dataclasses.fields(values)}
    return Config(values, declared, lambda name: _default(declared[name]))


def _default(field: dataclasses.Field[Any]) -> object:
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True)
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
