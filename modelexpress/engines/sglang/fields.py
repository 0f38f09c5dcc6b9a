"""SGLang's settings, by what they do to a rank's bytes. A name that ends in ! exists only from 1.0."""

import re
from typing import NamedTuple


class Effects(NamedTuple):
    changes_bytes: str
    forbids_sharing: str = ""  # When it is not at its default, weights move or live off the device.
    # Where this is given, the three cover every field, and a field that they lack turns peers off.
    nothing: str | None = None


# By the path of SGLang's config namespace.
NAMESPACES = {
    "parallel": Effects(
        changes_bytes="""
            attn_dp_size attn_cp_size moe_dp_size moe_dense_tp_size enable_dp_lm_head lm_head_vp_size!
            enable_tp_lm_head_all_to_all enable_prefill_cp enable_cp_tp_group_sharing enable_cp_decode_attn_tp
            dcp_size dcp_replicate_q_proj shared_experts_tp_size enable_shared_experts_attn_tp enable_dense_mlp_attn_tp
            enable_layernorm_sp enable_megamoe_for_layernorm_sp enable_attn_tp_input_scattered
            enable_dsa_cache_layer_split
        """,
        forbids_sharing="""
            dwdp_size dense_dwdp_size! shared_experts_dwdp_size! ep_join_rank_offset elastic_ep_initial_size
        """,
        # The first three are fields of the identity itself. 0.5 resolves enable_dp_attention into attn_dp_size.
        nothing="""
            tp_size pp_size ep_size dp_size enable_dp_attention max_ep_size
            nccl_port dist_timeout dist_init_addr gated_launch_port nnodes node_rank enable_p2p_check
            pp_max_micro_batch_size pp_async_batch_depth load_balance_method dcp_comm_backend cp_strategy cp_kv_layout
            enable_kv_cache_sharding enable_dp_attention_local_control_broadcast layernorm_sp_min_tokens
            disable_attn_tp_gather
        """,
    ),
    "exec.moe": Effects(
        changes_bytes="""
            moe_a2a_backend moe_runner_backend flashinfer_mxfp4_moe_precision enable_w4a4_mxfp4_megamoe deepep_mode
            deepep_dispatcher_output_dtype flashinfer_a2a_dispatch_type fuseep_mode moe_ascend_ops_config!
            disable_flashinfer_cutlass_moe_fp4_allgather ep_num_redundant_experts
            disable_shared_experts_fusion enforce_shared_experts_fusion enable_waterfill
        """,
        forbids_sharing="""
            enable_eplb elastic_ep_backend enable_elastic_expert_backup ep_join_mode enable_paged_experts kt_weight_path
        """,
        # The first two give the expert map, which is in the identity as it was resolved.
        nothing="""
            init_expert_location eplb_algorithm
            enable_fused_moe_sum_all_reduce deepep_v2_mode deepep_config ep_dispatch_algorithm mooncake_ib_device
            _moe_runner_backend_explicitly_set eplb_rebalance_num_iterations eplb_rebalance_layers_per_chunk
            eplb_min_rebalancing_utilization_threshold expert_distribution_recorder_mode
            expert_distribution_recorder_buffer_size expert_balancedness_report_mode elastic_ep_scale_timeout
            elastic_ep_retiree_lifecycle elastic_ep_reuse_cuda_graph paged_experts_num_resident
            paged_experts_enable_disk paged_experts_host_memory_gb kt_method kt_cpuinfer kt_threadpool_count
            kt_num_gpu_experts kt_max_deferred_experts_per_token
        """,
    ),
    "model": Effects("""
        is_embedding model_impl kv_cache_dtype indexer_kv_cache_dtype! qsa_indexer_dtype quantization_param_path
        modelopt_quant rl_quant_profile training_free_loop!
    """),
    "exec.kernel": Effects("""
        attention_backend prefill_attention_backend decode_attention_backend fp8_gemm_runner_backend
        fp4_gemm_runner_backend bf16_gemm_backend enable_nvidia_megakernel enable_amd_monokernel
        enable_fused_qk_norm_rope enable_deepseek_v4_fp4_indexer enable_fp4_indexer! enable_dsa_fp4_indexer!
        enable_dsa_fused_indexer
    """),
    "exec.features": Effects("enable_fp32_lm_head"),
    "exec.deterministic": Effects("enable_deterministic_inference rl_on_policy_target"),
    "exec.overlap": Effects("enable_two_batch_overlap enable_single_batch_overlap"),
    "exec.offload": Effects("", "cpu_offload_gb offload_group_size ple_offload_embedding engram_config!"),
    "lora": Effects("enable_lora"),
    "mm": Effects("enable_multimodal disable_multimodal! mm_enable_dp_encoder"),
    "disagg": Effects("encoder_only language_only"),
}
DRAFT = {
    "spec": Effects("""
        speculative_algorithm speculative_moe_runner_backend speculative_moe_a2a_backend speculative_token_map
        speculative_enable_w4a4_mxfp4_megamoe speculative_draft_attention_backend speculative_draft_kv_cache_dtype
        speculative_dspark_lm_head_dtype!
    """)
}

# SGLang has a thousand variables. These words are in the names of those that choose shards, formats or packing.
ENVIRONMENT = re.compile(
    r"SGLANG_\w*(PP_LAYER_PARTITION|QUANT|FP8|FP4|INT[48]|SHUFFLE|PADDING|_PACKING|_SHARD|REPLICATION|EXPERT_TP1"
    r"|EXPERT_PLACEMENT|LM_HEAD|SPARSE_HEAD|USE_AITER|DEEPGEMM|WEIGHT_LOADER|FORMAT_WEIGHT"
    r"|INTERLEAVE|MXSCALE|_TILED|K3_OPT)\w*"
)
