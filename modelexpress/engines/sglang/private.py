"""Every private name of SGLang's that we use, and why. `hooks.py` lists the public methods that we wrap."""

from modelexpress.engines.patching import PrivateName

# Rotary modules are cached for the process, so we back them up before a pull that could fail.
ROTARY_CACHE = PrivateName("sglang.srt.layers.rotary_embedding.factory", "_ROPE_DICT")
# SGLang hands us a model that is already built, and its public loaders would build another.
READ_CHECKPOINT = PrivateName("sglang.srt.model_loader.loader", "_get_all_weights")
# This says which namespace a group of settings belongs to, and so where its defaults are declared.
SETTINGS_NAMESPACE = PrivateName("sglang.srt.arg_groups.fields.parallel", "_NS_PATH")
# The layout names the experts that a layer holds, and only these two say which slots are its own.
_EXPERT_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer"
EXPERT_RANK = PrivateName(_EXPERT_LAYER, "_expert_storage_rank")
LOCAL_EXPERTS = PrivateName(_EXPERT_LAYER, "_num_local_routed")
# Discovery leaves these out, since they are the machinery of loading and dispatch.
NOT_WEIGHTS = (
    PrivateName("sglang.kernels.fused_op", "_forward_method"),
    PrivateName("sglang.srt.layers.layernorm", "_weight_loader"),
    PrivateName("sglang.srt.models.deepseek_common.deepseek_weight_loader", "_pending_weight_halves", since=(1, 0)),
    PrivateName("sglang.srt.models.sdar_moe", "_cached_params_dict"),
    PrivateName("sglang.srt.models.deepseek_v2", "_routed_experts_weights_of_layer"),
)
# Its settings may be changed only before they are resolved, and it asks for that several times.
IS_RESOLVED = PrivateName("sglang.srt.server_args", "_resolution_finished")
# A refit plans under the settings that its install will have.
OWN_SETTINGS = PrivateName("sglang.srt.model_executor.model_runner", "weight_update_scope", since=(1, 0))
# A refit needs an idle scheduler, and a paused one no longer takes these steps by itself.
FINISH_HOST_WRITES = PrivateName("sglang.srt.managers.scheduler", "_process_hicache_events")
ENQUEUE = PrivateName("sglang.srt.managers.scheduler", "_add_request_to_queue")
# A refit must leave these as they are.
KV_SCALES = tuple(PrivateName("sglang.srt.layers.radix_attention", f"{name}_scale_float") for name in "kv")
# Layers keep these copies of their weights through an update, so a refit fills them again or is refused.
_MODELS, _HYPER_CONNECTION = "sglang.srt.models", "sglang.srt.layers.hyperconnection"
ROUTER_SCALE_IS_FUSED = PrivateName(f"{_MODELS}.gemma4_causal", "_scale_fused")
Q_NORM_IN_FLOAT32 = PrivateName(f"{_MODELS}.hunyuan_v3", "_hpc_q_norm_w_fp32")
K_NORM_IN_FLOAT32 = PrivateName(f"{_MODELS}.hunyuan_v3", "_hpc_k_norm_w_fp32")
NORMS_IN_BFLOAT16 = PrivateName(f"{_MODELS}.inkling_common.attn", "_qk_gamma_bf16")
CONVOLUTION_AS_A_MATRIX = PrivateName(f"{_MODELS}.glm4v", "_downsample_linear_weight", since=(1, 0))
SCALED_POSITIONS = PrivateName(f"{_MODELS}.kimi_vl_moonvit", "_interpolated_pos_emb_cache")
GATHERED_QUERIES = PrivateName("sglang.srt.model_executor.model_runner", "w_kc_qrep")
SPLIT_ROUTER = PrivateName(f"{_MODELS}.muse_spark", "_split2_hi")
PADDED_MIXER = PrivateName(_HYPER_CONNECTION, "_mix_up_weight_padded")
PACKED_MIXER = PrivateName(_HYPER_CONNECTION, "_fused_hc_weights", since=(1, 0))
MIXER_FOR_AITER = PrivateName(_HYPER_CONNECTION, "_mix_flydsl_weights", since=(1, 0))
