"""Derives the source identity from TensorRT-LLM's own."""

from collections.abc import Sequence
from typing import Any

import torch

from modelexpress.engines.identity.builder import Config, Engine, Section
from modelexpress.engines.identity.checkpoint import Checkpoint
from modelexpress.engines.trtllm.request import Request
from modelexpress.errors import IdentityError
from modelexpress.identity.source import Framework, SourceIdentity, short_digest
from modelexpress.identity.topology import shard_text
from modelexpress.identity.values import setting_text

TRTLLM = Engine(
    name="TensorRT-LLM",
    package="tensorrt_llm",
    framework=Framework.TRT_LLM,
    sections=[
        Section(
            "model_config",
            forbids_sharing="moe_load_balancer",
            cause="moe_config.load_balancer moves experts after loading",
            harmless=[None],
        ),
        Section(
            "mapping", forbids_sharing="dwdp_size", cause="dwdp_config moves experts between instances", harmless=[0, 1]
        ),
        # Each of the engine's executors has its own way to sleep, and a read of unmapped memory would crash it.
        Section(
            "llm_args", forbids_sharing="sleep_config", cause="{} lets TensorRT-LLM unmap the weights", harmless=[None]
        ),
        # The engine's fingerprints leave these out.
        Section("mapping", "enable_lm_head_tp_in_adp pp_partition cp_config dwdp_size"),
        # Its fingerprints cover these, but `diff` could not say which one differs.
        Section("mapping", "moe_tp_size moe_cluster_size attn_tp_size attn_cp_size enable_attention_dp gpus_per_node"),
    ],
)
_REQUIRED = (
    *("format_version", "artifact_identity", "transform_abi_id"),
    *("model_fingerprint", "quant_fingerprint", "backend_fingerprint", "parallel_fingerprint"),
)
# All ranks share one id, and the engine's name for a model is a path that differs between hosts.
_LEFT_OUT = ("rank", "shard_fingerprint", "model_name")


@TRTLLM.requiring_fields()
def source_identity(request: Request, shards: Sequence[object], checkpoint: Checkpoint) -> SourceIdentity:
    """`shards` holds the engine's shard fingerprint of each rank."""
    if not request.is_qualified or request.protocol is None:
        raise IdentityError(
            "TensorRT-LLM has not qualified this model and its settings for peer loading; its own log says why"
        )
    settings = TRTLLM.classify(lambda path: Config(getattr(request, path)))
    mapping, theirs = request.mapping, request.engine_identity.to_dict()
    _check(theirs, mapping, shards)
    settings |= {
        **{f"trtllm.{name}": value for name, value in theirs.items() if name not in _LEFT_OUT},
        **{f"storage.{name}": value for name, value in request.native_kwargs.items()},
        "trtllm.shard_fingerprints": short_digest(" ".join(map(str, shards))),
        "transform_protocol_version": request.protocol,
        # `sources` counts a replica's ranks by this name.
        "prefill_context_parallel_size": mapping.cp_size,
    }
    algorithm = request.model_config.quant_config.quant_algo
    return TRTLLM.identity(
        checkpoint,
        sizes=(mapping.tp_size, mapping.pp_size, mapping.moe_ep_size),
        dtype=request.engine_identity.dtype,
        quantization=setting_text("quant_algo", algorithm) if algorithm else "",
        # Transforms depend on it, and the engine's identity does not record it.
        gpu_arch="sm{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "",
        settings=settings,
    )


def describe_shard(mapping: Any) -> str:
    """For example "tp 1/2, ep 1/2"."""
    axes = [
        ("pp", mapping.pp_rank, mapping.pp_size),
        ("tp", mapping.tp_rank, mapping.tp_size),
        ("cp", mapping.cp_rank, mapping.cp_size),
        ("ep", mapping.moe_ep_rank, mapping.moe_ep_size),
    ]
    return shard_text(axes)


def _check(theirs: dict[str, object], mapping: Any, shards: Sequence[object]) -> None:
    for name in _REQUIRED:
        if not theirs.get(name):
            raise TRTLLM.lacking(f"its source identity has no {name}")
    if not all(shards):
        raise TRTLLM.lacking("its source identity has no shard_fingerprint")
    if len(shards) != mapping.world_size:
        raise IdentityError(
            f"TensorRT-LLM's communicator has {len(shards)} ranks, and its mapping {mapping.world_size}"
        )
    if theirs.get("rank") != mapping.rank:
        raise IdentityError(f"TensorRT-LLM's identity is for rank {theirs.get('rank')}, and this is {mapping.rank}")
