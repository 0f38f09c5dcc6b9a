"""Derives the source identity from SGLang's resolved settings."""

import functools
import os
from typing import Any

import msgspec
from sglang.srt import runtime_context
from sglang.srt.arg_groups.fields import disagg, exec_, lora, mm, model, parallel, spec
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

from modelexpress.engines.identity.builder import Config
from modelexpress.engines.identity.checkpoint import Checkpoint
from modelexpress.engines.sglang import private
from modelexpress.engines.sglang.fields import ENVIRONMENT, SGLANG
from modelexpress.identity.source import SourceIdentity, short_digest
from modelexpress.identity.topology import shard_text
from modelexpress.identity.values import config_digest


@SGLANG.requiring_fields()
def source_identity(load_config: Any, model_config: Any, checkpoint: Checkpoint) -> SourceIdentity:
    settings = SGLANG.classify(read_namespace, draft=model_config.is_draft_model)
    # A draft is built under narrowed sizes, so the replica's own come from its arguments.
    launched = runtime_context.get_server_args()
    return SGLANG.identity(
        checkpoint,
        sizes=(launched.tp_size, launched.pp_size, runtime_context.get_parallel().moe_ep_size),
        dtype=model_config.dtype,
        quantization=model_config.quantization,
        settings=settings | _derived_settings(load_config, model_config),
    )


def worker_rank() -> int:
    """`pp_rank * tp + tp_rank`. Each of the `dp_size` whole replicas is a world of its own."""
    return int(runtime_context.get_parallel().launch_world_rank)


def describe_shard() -> str:
    at = runtime_context.get_parallel()
    axes = ("pp", "tp", "attn_dp", "attn_cp", "moe_dp", "moe_ep")
    return shard_text((axis, getattr(at, f"{axis}_rank"), getattr(at, f"{axis}_size")) for axis in axes)


def _derived_settings(load_config: Any, model_config: Any) -> dict[str, object]:
    # SGLang writes --context-length into the config. Where that sizes a table, the layout gate sees it.
    hf_config = {name: value for name, value in model_config.hf_config.to_dict().items() if name != "context_len"}
    settings: dict[str, object] = {"hf_config": config_digest(hf_config)}
    settings |= {name.lower(): value for name, value in os.environ.items() if ENVIRONMENT.fullmatch(name)}
    if model_config.is_draft_model:
        scoped = runtime_context.get_parallel()
        return settings | {"role": "draft", "draft.index": load_config.draft_model_idx, "draft.tp": scoped.tp_size}
    # The setting may name a file, and the map decides which experts each rank's slots hold.
    if placed := get_global_expert_location_metadata():
        settings["expert_map"] = short_digest(str(placed.physical_to_logical_map_cpu.tolist()))
    return settings


def read_namespace(path: str) -> Config:
    first, *rest = path.split(".")
    defaults = _defaults(path)
    return Config(functools.reduce(getattr, rest, getattr(runtime_context, f"get_{first}")()), defaults, defaults.get)


def _defaults(path: str) -> dict[str, object]:
    for module in (disagg, exec_, lora, mm, model, parallel, spec):
        for group in vars(module).values():
            if isinstance(group, type) and vars(group).get(private.SETTINGS_NAMESPACE.name) == path:
                return {field.name: field.default for field in msgspec.structs.fields(group)}
    raise SGLANG.lacking(f"the namespace {path}")
