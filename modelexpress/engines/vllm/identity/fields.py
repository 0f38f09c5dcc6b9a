"""Which of vLLM's settings change a rank's bytes. A setting that starts at a release is listed under it."""

import re

Fields = dict[tuple[int, int], str]

# ParallelConfig is classified in full. A field that is in none of these turns peers off and fails a test.
PARALLEL_TOPOLOGY = """
    tensor_parallel_size pipeline_parallel_size data_parallel_size prefill_context_parallel_size
    enable_expert_parallel rank data_parallel_rank decode_context_parallel_size dcp_q_replicate
"""
PARALLEL_MOVES_WEIGHTS = "enable_eplb enable_elastic_ep enable_fault_tolerance"
PARALLEL_MOE: Fields = {(0, 32): "expert_placement_strategy all2all_backend", (0, 34): "mori_ep_v2"}
# Not known to change bytes, but they select paths in model code.
PARALLEL_ANY: Fields = {
    (0, 32): "enable_hc_sp enable_dbo ubatch_size enable_batch_sharded_sampling worker_extension_cls"
}
PARALLEL_WORKER = "worker_cls"
# These matter only together with a setting that moves weights.
PARALLEL_NEVER_SHARED = "eplb_config fault_tolerance_config elastic_ep_max_dp_size"
PARALLEL_NO_EFFECT = """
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

MODEL: Fields = {
    (0, 32): "model_impl model_class_overrides code_revision quantization_config word_embeddings_untied_by_checkpoint"
}
KERNEL: Fields = {
    (0, 32): "moe_backend linear_backend linear_backend_per_quant",
    (0, 33): "monokernel",
    (0, 34): "rdna_hybrid_w4a16_prefill_dequant",
    (0, 35): "b12x_moe_uncompressed_scales",
}
ATTENTION: Fields = {(0, 32): "backend backend_per_kind indexer_kv_dtype"}
CACHE: Fields = {(0, 32): "cache_dtype kv_cache_dtype_skip_layers"}
MULTIMODAL: Fields = {
    (0, 32): "language_model_only mm_encoder_only mm_encoder_tp_mode mm_encoder_attn_dtype mm_encoder_fp8_scale_path"
}
ENGRAM: Fields = {(0, 32): "embedding_across_dp"}
ENGRAM_OFF_DEVICE: Fields = {(0, 32): "cpu_offload dp_shared_memory", (0, 34): "disk_offload"}
DRAFT: Fields = {
    (0, 32): "method draft_tensor_parallel_size quantization moe_backend attention_backend kv_cache_dtype",
    (0, 33): "draft_lm_head_quantization",
    (0, 34): "draft_decode_context_parallel_size",
    (0, 35): "subfolder",
}
DRAFT_MOVES_WEIGHTS: Fields = {(0, 35): "draft_enable_eplb"}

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


def at_release(fields: Fields, release: tuple[int, int]) -> list[str]:
    return [name for since, names in fields.items() if since <= release for name in names.split()]


def classified_parallel_fields() -> list[str]:
    groups = [PARALLEL_TOPOLOGY, PARALLEL_MOVES_WEIGHTS, PARALLEL_WORKER, PARALLEL_NEVER_SHARED, PARALLEL_NO_EFFECT]
    return " ".join([*groups, *PARALLEL_MOE.values(), *PARALLEL_ANY.values()]).split()
