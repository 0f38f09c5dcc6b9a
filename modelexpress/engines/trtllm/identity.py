"""Derives the source identity from TensorRT-LLM's own. Fields are read directly: a missing one is an error."""

from collections.abc import Sequence
from typing import Any

import torch

from modelexpress.engines.identity import engine_identity, refuse_unshareable
from modelexpress.engines.trtllm.request import Request
from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint.revision import model_name, revision_of
from modelexpress.identity.source import Framework, SourceIdentity, short_digest
from modelexpress.identity.values import setting_text

# The engine's fingerprints leave these out.
_OMITTED = ("enable_lm_head_tp_in_adp", "pp_partition", "cp_config", "dwdp_size")
# The engine's fingerprints cover these, but `diff` could not say which one differs.
_READABLE = ("moe_tp_size", "moe_cluster_size", "attn_tp_size", "attn_cp_size", "enable_attention_dp", "gpus_per_node")
_REQUIRED = (
    *("format_version", "artifact_identity", "transform_abi_id"),
    *("model_fingerprint", "quant_fingerprint", "backend_fingerprint", "parallel_fingerprint"),
)
# All ranks share one id, and the engine's name for a model is a path that differs between hosts.
_LEFT_OUT = ("rank", "shard_fingerprint", "model_name")


def source_identity(request: Request, shards: Sequence[object], revision_override: str) -> SourceIdentity:
    """`shards` holds the engine's shard fingerprint of each rank."""
    import tensorrt_llm

    try:
        _refuse_unshareable(request)
        mapping, theirs = request.mapping, request.engine_identity.to_dict()
        _check(theirs, mapping, shards)
        settings = {
            **{f"trtllm.{name}": value for name, value in theirs.items() if name not in _LEFT_OUT},
            **{f"storage.{name}": value for name, value in request.native_kwargs.items()},
            **{name: getattr(mapping, name) for name in _OMITTED + _READABLE},
            "trtllm.shard_fingerprints": short_digest(" ".join(map(str, shards))),
            "transform_protocol_version": request.protocol,
            # Under the name by which `sources` counts a replica's ranks.
            "prefill_context_parallel_size": mapping.cp_size,
        }
        algorithm = request.model_config.quant_config.quant_algo
        folder = request.checkpoint_dir
        return engine_identity(
            Framework.TRT_LLM,
            tensorrt_llm.__version__,
            checkpoint=(model_name(folder), revision_of(folder, override=revision_override)),
            sizes=(mapping.tp_size, mapping.pp_size, mapping.moe_ep_size),
            dtype=request.engine_identity.dtype,
            quantization=setting_text("quant_algo", algorithm) if algorithm else "",
            # Transforms depend on it, and the engine's identity does not record it.
            gpu_arch="sm{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "",
            settings=settings,
        )
    except AttributeError as error:
        raise lacking(error) from None


def lacking(what: object) -> IdentityError:
    return IdentityError(
        f"this TensorRT-LLM lacks something that peer loading needs: {what}. See docs/trtllm.md for the versions."
    )


def describe_shard(mapping: Any) -> str:
    """For example "tp 1/2, ep 1/2"."""
    axes = [
        ("pp", mapping.pp_rank, mapping.pp_size),
        ("tp", mapping.tp_rank, mapping.tp_size),
        ("cp", mapping.cp_rank, mapping.cp_size),
        ("ep", mapping.moe_ep_rank, mapping.moe_ep_size),
    ]
    return ", ".join(f"{axis} {rank}/{size}" for axis, rank, size in axes if size > 1) or "whole model"


def _refuse_unshareable(request: Request) -> None:
    if not request.is_qualified or request.protocol is None:
        raise IdentityError(
            "TensorRT-LLM has not qualified this model and its settings for peer loading; its own log says why"
        )
    moving = {
        "moe_config.load_balancer moves experts after loading": request.model_config.moe_load_balancer is not None,
        "dwdp_config moves experts between instances": request.mapping.dwdp_size > 1,
        # Each of the engine's executors has its own way to sleep, and a read of unmapped memory would crash it.
        "sleep_config lets TensorRT-LLM unmap the weights": request.llm_args.sleep_config is not None,
    }
    refuse_unshareable(filter(moving.get, moving))


def _check(theirs: dict[str, object], mapping: Any, shards: Sequence[object]) -> None:
    for name in _REQUIRED:
        if not theirs.get(name):
            raise lacking(f"its source identity has no {name}")
    if not all(shards):
        raise lacking("its source identity has no shard_fingerprint")
    if len(shards) != mapping.world_size:
        raise IdentityError(
            f"TensorRT-LLM's communicator has {len(shards)} ranks, and its mapping {mapping.world_size}"
        )
    if theirs.get("rank") != mapping.rank:
        raise IdentityError(f"TensorRT-LLM's identity is for rank {theirs.get('rank')}, and this is {mapping.rank}")
