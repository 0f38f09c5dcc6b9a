"""Derives the source identity from vLLM's config. Fields are read directly: a missing one is an error."""

import dataclasses
import os
import re
from typing import Any

import vllm
from pydantic.fields import FieldInfo
from vllm import envs

from modelexpress.engines.identity import engine_identity, refuse_unshareable
from modelexpress.engines.vllm.identity import fields
from modelexpress.engines.vllm.load.storage import Storage
from modelexpress.errors import IdentityError
from modelexpress.identity.source import Framework, SourceIdentity
from modelexpress.identity.topology import Topology
from modelexpress.identity.values import config_digest

OLDEST, NEWEST = (0, 32), (0, 35)


def source_identity(config: Any, model_config: Any, storage: Storage, prefix: str = "") -> SourceIdentity:
    try:
        _refuse_unshareable(config, model_config)
        topology = topology_of(config, model_config)
        return engine_identity(
            Framework.VLLM,
            vllm.__version__,
            checkpoint=(storage.model_name, storage.revision()),
            sizes=(topology.tp, topology.pp, topology.ep),
            dtype=model_config.dtype,
            quantization=model_config.quantization,
            settings={**topology.extra_parameters, **_settings(config, model_config, prefix), **storage.file_choice},
        )
    except AttributeError as error:
        raise IdentityError(f"vLLM {vllm.__version__} lacks a field that the identity needs: {error}") from None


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


def supported_release() -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d+)", vllm.__version__)
    release = (int(match[1]), int(match[2])) if match else (0, 0)
    if not OLDEST <= release <= NEWEST:
        raise IdentityError(
            f"vLLM {vllm.__version__} may have settings that change weights and that we do not know. "
            f"Use vLLM {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, or a newer modelexpress."
        )
    return release


def _refuse_unshareable(config: Any, model_config: Any) -> None:
    parallel, offload, release = config.parallel_config, config.offload_config, supported_release()
    unknown = {field.name for field in dataclasses.fields(parallel)} - set(fields.classified_parallel_fields())
    if unknown:
        raise IdentityError(f"vLLM's parallel config has fields whose effect we do not know: {sorted(unknown)}")

    moving = [name for name in fields.PARALLEL_MOVES_WEIGHTS.split() if getattr(parallel, name)]
    if is_draft(config, model_config) and config.speculative_config:
        names = fields.at_release(fields.DRAFT_MOVES_WEIGHTS, release)
        moving += [name for name in names if getattr(config.speculative_config, name)]
    refuse_unshareable(f"{name} moves experts while serving" for name in moving)

    off_device = {
        "cpu_offload_gb": offload.uva.cpu_offload_gb,
        "offload_group_size": offload.prefetch.offload_group_size,
    }
    if config.engram_config is not None:
        names = fields.at_release(fields.ENGRAM_OFF_DEVICE, release)
        off_device |= {f"engram {name}": getattr(config.engram_config, name) for name in names}
    refuse_unshareable(f"{name} keeps weights off the device" for name in filter(off_device.get, off_device))


def _settings(config: Any, model_config: Any, prefix: str) -> dict[str, object]:
    parallel, multimodal = config.parallel_config, model_config.multimodal_config
    settings: dict[str, object] = {
        "hf_config": config_digest(model_config.hf_config.to_dict()),
        "runner": model_config.runner_type,
        **_changed(model_config, fields.MODEL),
        **_changed(parallel, fields.PARALLEL_ANY),
        **(_changed(parallel, fields.PARALLEL_MOE) if model_config.is_moe else {}),
        **_changed(config.kernel_config, fields.KERNEL),
        **_changed(config.attention_config, fields.ATTENTION, "attention."),
        **_changed(config.cache_config, fields.CACHE),
        **_changed(multimodal, fields.MULTIMODAL),
        **_changed(config.engram_config, fields.ENGRAM, "engram."),
        **{name.lower(): getattr(envs, name) for name in _set_variables()},
    }
    optional = {
        "convert": model_config.convert_type != "none" and model_config.convert_type,
        "lora": config.lora_config is not None,
        "additional_config": config.additional_config,
        # The built-in worker classes stand for the hardware, which the layout covers.
        "worker_cls": not str(parallel.worker_cls).startswith(("auto", "vllm.")) and parallel.worker_cls,
        "disabled_modalities": multimodal and sorted(k for k, v in multimodal.limit_per_prompt.items() if not v.count),
        "prefix": prefix,
    }
    if _replicates_queries(parallel):
        optional["dcp_q_replicate"] = f"{parallel.decode_context_parallel_size}"
    if is_draft(config, model_config):
        settings |= {"role": "draft", **_changed(config.speculative_config, fields.DRAFT, "draft.")}
    return settings | {name: value for name, value in optional.items() if value}


def _replicates_queries(parallel: Any) -> bool:
    """The one case in which decode context parallelism changes what a rank holds."""
    wanted = envs.VLLM_DCP_Q_REPLICATE if "VLLM_DCP_Q_REPLICATE" in os.environ else parallel.dcp_q_replicate
    return bool(wanted) and parallel.decode_context_parallel_size > 1


def _set_variables() -> list[str]:
    return [name for name in envs.environment_variables if name in os.environ and fields.ENVIRONMENT.fullmatch(name)]


def _changed(section: Any, names: fields.Fields, prefix: str = "") -> dict[str, object]:
    """Leaves out values that equal vLLM's declared default. Its version is in the id, so no meaning is lost."""
    if section is None:
        return {}
    declared = {field.name: field for field in dataclasses.fields(section)}
    values = {name: getattr(section, name) for name in fields.at_release(names, supported_release())}
    return {prefix + name: value for name, value in values.items() if value != _default(declared[name])}


def _default(field: dataclasses.Field[Any]) -> object:
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True)
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
