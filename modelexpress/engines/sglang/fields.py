"""SGLang's settings, by what they do to a rank's bytes. Each path names one of its config namespaces."""

import re

from modelexpress.engines.identity.builder import Engine, Section
from modelexpress.identity.source import Framework

_MOVING = "{} moves weights or keeps them off the device"
_SECTIONS = [
    Section(
        "parallel",
        changes_bytes="""
            attn_dp_size attn_cp_size moe_dp_size moe_dense_tp_size enable_dp_lm_head lm_head_vp_size@1.0
            enable_tp_lm_head_all_to_all enable_prefill_cp enable_cp_tp_group_sharing enable_cp_decode_attn_tp
            dcp_size dcp_replicate_q_proj shared_experts_tp_size enable_shared_experts_attn_tp enable_dense_mlp_attn_tp
            enable_layernorm_sp enable_megamoe_for_layernorm_sp enable_attn_tp_input_scattered
            enable_dsa_cache_layer_split
        """,
        cause=_MOVING,
        forbids_sharing="""
            dwdp_size dense_dwdp_size@1.0 shared_experts_dwdp_size@1.0 ep_join_rank_offset elastic_ep_initial_size
        """,
        # The first three are fields of the identity itself. 0.5 resolves enable_dp_attention into attn_dp_size.
        others="""
            tp_size pp_size ep_size dp_size enable_dp_attention max_ep_size
            nccl_port dist_timeout dist_init_addr gated_launch_port nnodes node_rank enable_p2p_check
            pp_max_micro_batch_size pp_async_batch_depth load_balance_method dcp_comm_backend cp_strategy cp_kv_layout
            enable_kv_cache_sharding enable_dp_attention_local_control_broadcast layernorm_sp_min_tokens
            disable_attn_tp_gather
        """,
    ),
    Section(
        "exec.moe",
        changes_bytes="""
            moe_a2a_backend moe_runner_backend flashinfer_mxfp4_moe_precision enable_w4a4_mxfp4_megamoe deepep_mode
            deepep_dispatcher_output_dtype flashinfer_a2a_dispatch_type fuseep_mode moe_ascend_ops_config@1.0
            disable_flashinfer_cutlass_moe_fp4_allgather ep_num_redundant_experts
            disable_shared_experts_fusion enforce_shared_experts_fusion enable_waterfill enable_eplb
        """,
        cause=_MOVING,
        forbids_sharing="""
            elastic_ep_backend enable_elastic_expert_backup ep_join_mode enable_paged_experts kt_weight_path
        """,
        # The first two give the expert map, which is in the identity as it was resolved.
        others="""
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
    Section(
        "model",
        """is_embedding model_impl kv_cache_dtype indexer_kv_cache_dtype@1.0 qsa_indexer_dtype quantization_param_path
        modelopt_quant rl_quant_profile training_free_loop@1.0""",
    ),
    Section(
        "exec.kernel",
        """attention_backend prefill_attention_backend decode_attention_backend fp8_gemm_runner_backend
        fp4_gemm_runner_backend bf16_gemm_backend enable_nvidia_megakernel enable_amd_monokernel
        enable_fused_qk_norm_rope enable_deepseek_v4_fp4_indexer enable_fp4_indexer@1.0 enable_dsa_fp4_indexer@1.0
        enable_dsa_fused_indexer""",
    ),
    Section("exec.features", "enable_fp32_lm_head"),
    Section("exec.deterministic", "enable_deterministic_inference rl_on_policy_target"),
    Section("exec.overlap", "enable_two_batch_overlap enable_single_batch_overlap"),
    Section(
        "exec.offload",
        forbids_sharing="cpu_offload_gb offload_group_size ple_offload_embedding engram_config@1.0",
        cause=_MOVING,
    ),
    Section("lora", "enable_lora"),
    Section("mm", "enable_multimodal disable_multimodal@1.0 mm_enable_dp_encoder"),
    Section("disagg", "encoder_only language_only"),
    Section(
        "spec",
        """speculative_algorithm speculative_moe_runner_backend speculative_moe_a2a_backend speculative_token_map
        speculative_enable_w4a4_mxfp4_megamoe speculative_draft_attention_backend speculative_draft_kv_cache_dtype
        speculative_dspark_lm_head_dtype@1.0""",
        only_for="draft",
    ),
]
SGLANG = Engine(
    name="SGLang",
    package="sglang",
    framework=Framework.SGLANG,
    sections=_SECTIONS,
    releases=[((0, 5, 23), (0, 6)), ((1, 0), (1, 1))],
    releases_text="1.0 or 0.5.23",
    resolves_none_to_false=True,
)

# SGLang has a thousand variables. These words are in the names of those that choose shards, formats or packing.
ENVIRONMENT = re.compile(
    r"SGLANG_\w*(PP_LAYER_PARTITION|QUANT|FP8|FP4|INT[48]|SHUFFLE|PADDING|_(PACKING|SHARD|TILED)|REPLICATION|EXPERT_TP1"
    r"|EXPERT_PLACEMENT|LM_HEAD|SPARSE_HEAD|USE_AITER|DEEPGEMM|WEIGHT_LOADER|FORMAT_WEIGHT"
    r"|INTERLEAVE|MXSCALE|K3_OPT)\w*"
)
