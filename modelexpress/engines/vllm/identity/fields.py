"""vLLM's settings, by what they do to a rank's bytes."""

import json
import re
from pathlib import Path

from modelexpress.engines.identity.builder import Engine, Section
from modelexpress.identity.source import Framework

# The names of all settings of the releases below.
# `python -m tests.engines.vllm.identity.known_settings` adds a release's.
KNOWN_FILE = Path(__file__).with_name("known.json")
MOVES_EXPERTS = "enable_eplb enable_elastic_ep enable_fault_tolerance"
# `derive.py` reads these itself.
_SHARDING = """
    tensor_parallel_size pipeline_parallel_size data_parallel_size prefill_context_parallel_size
    enable_expert_parallel rank data_parallel_rank decode_context_parallel_size dcp_q_replicate worker_cls
"""
_NO_EFFECT = """
    eplb_config fault_tolerance_config elastic_ep_max_dp_size
    world_size is_moe_model _all2all_backend_auto_one_sided enable_ep_weight_filter
    data_parallel_size_local data_parallel_rank_local data_parallel_index data_parallel_master_ip
    data_parallel_master_port data_parallel_rpc_port data_parallel_backend data_parallel_external_lb
    data_parallel_hybrid_lb data_parallel_coordinator_startup_timeout_seconds dp_sync_interval
    max_parallel_loading_workers disable_custom_all_reduce enable_shm_tensor_arena
    dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule disable_nccl_for_dp_synchronization
    ray_workers_use_nsight ray_runtime_env placement_group distributed_executor_backend master_addr master_port
    numa_bind numa_bind_nodes numa_bind_cpus _numa_bind_auto assigned_physical_gpu_ids
    distributed_timeout_seconds cpu_distributed_timeout_seconds _data_parallel_master_port_list
    _coord_store_port dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
    _allow_auto_resolve_cp_interleave_size _api_process_count _api_process_rank node_rank nnodes
"""


def _forbidding(path: str, names: str, cause: str, only_for: str = "") -> Section:
    return Section(path, forbids_sharing=names, cause=cause, harmless=(None, False), only_for=only_for)


_RELOADING, _OUTSIDE = "{} reloads experts while serving", "engram {} keeps weights off the device"
_SECTIONS = [
    Section("parallel_config", others=_SHARDING + _NO_EFFECT),
    _forbidding("parallel_config", "enable_fault_tolerance", _RELOADING),
    Section("parallel_config", "enable_eplb enable_elastic_ep", only_for="moe"),
    _forbidding("engram_config", "cpu_offload dp_shared_memory disk_offload@0.34", _OUTSIDE),
    Section("offload_config", "offload_backend"),
    Section("offload_config.uva", "cpu_offload_gb cpu_offload_params"),
    Section("offload_config.prefetch", "offload_group_size offload_num_in_group offload_params"),
    Section("parallel_config", "expert_placement_strategy all2all_backend mori_ep_v2@0.34", only_for="moe"),
    # These are not known to change bytes, but they select paths in model code.
    Section(
        "parallel_config", "enable_hc_sp enable_dbo ubatch_size enable_batch_sharded_sampling worker_extension_cls"
    ),
    Section(
        "model_config",
        "model_impl model_class_overrides code_revision quantization_config word_embeddings_untied_by_checkpoint",
    ),
    Section(
        "model_config.multimodal_config",
        "language_model_only mm_encoder_only mm_encoder_tp_mode mm_encoder_attn_dtype mm_encoder_fp8_scale_path",
    ),
    Section(
        "kernel_config",
        """moe_backend linear_backend linear_backend_per_quant monokernel@0.33 rdna_hybrid_w4a16_prefill_dequant@0.34
        b12x_moe_uncompressed_scales@0.35""",
    ),
    Section("attention_config", "backend backend_per_kind indexer_kv_dtype", prefix="attention."),
    Section("cache_config", "cache_dtype kv_cache_dtype_skip_layers"),
    Section("engram_config", "embedding_across_dp", prefix="engram."),
    Section(
        "speculative_config",
        """method draft_tensor_parallel_size quantization moe_backend attention_backend kv_cache_dtype
        draft_lm_head_quantization@0.33 draft_decode_context_parallel_size@0.34 subfolder@0.35
        draft_enable_eplb@0.35""",
        only_for="draft",
        prefix="draft.",
    ),
]
VLLM = Engine(
    name="vLLM",
    package="vllm",
    framework=Framework.VLLM,
    sections=_SECTIONS,
    releases=[((0, 32), (0, 36))],
    releases_text="0.32 to 0.35",
    known={path: names.split() for path, names in json.loads(KNOWN_FILE.read_text()).items()},
)

ENVIRONMENT = re.compile(
    r"""VLLM_(
        PP_LAYER_PARTITION | DCP_Q_REPLICATE | REPLICATE_EMBED | \w+_SHARD_SP_SHARED_EXPERT
      | MLA_DISABLE | BATCH_INVARIANT | DISABLED_KERNELS | USE_DEEP_GEMM\w* | MOE_USE_DEEP_GEMM
      | USE_FLASHINFER_MOE\w+ | B12X_MOE_FP4_FORCE_A16 | HUMMING_\w+ | MXFP\d_EMULATION_DEQUANT_AT_LOAD
      | DEEPEPLL_NVFP4_DISPATCH | DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION | USE_HW_AGNOSTIC
      | FP8_MOE_REQUANT\w* | FLASHINFER_CUTEDSL_MOE_LOCALIZE_\w+ | MORI_EP_V2
      | ROCM_USE_AITER\w* | ROCM_(FP8|MOE)_PADDING | ROCM_MUSE_MOE_ONLINE_QUANT
      | CPU_INT4_W4A8 | ZENTORCH_WEIGHT_PREPACK | XPU_INC_WNA16_BACKEND | WEIGHT_OFFLOADING_\w+
    )""",
    re.VERBOSE,
)
