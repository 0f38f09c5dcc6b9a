"""Every private name of vLLM's that we use, and why. `hooks.py` lists the public methods that we wrap."""

from modelexpress.engines.patching import PrivateName

_LOADERS = "vllm.model_executor.model_loader"
_MODELS = "vllm.model_executor.models"
_OFFLOADER = "vllm.model_executor.offloader"
_LAYERWISE = f"{_LOADERS}.reload.layerwise"

# We list the load formats when MX_STORAGE_FORMAT names none of them.
LOADERS_BY_FORMAT = PrivateName(_LOADERS, "_LOAD_FORMAT_TO_MODEL_LOADER")
# vLLM's wrapper around our loader does not forward `get_all_weights`, which a reload from disk needs.
WRAPPED_LOADER = PrivateName(f"{_LOADERS}.modelexpress_loader", "_loader")
# Rotary tables are cached for the process, so a failed pull could spoil those of the next model.
ROTARY_CACHE = PrivateName("vllm.model_executor.layers.rotary_embedding", "_ROPE_DICT")
# vLLM ties a head that equals the embeddings, and a target must tie as its source did.
FIND_UNTIED_HEAD = PrivateName(f"{_LOADERS}.weight_tying", "_get_untied_lm_head")
# vLLM limits the time of a start only if it has several API servers.
API_SERVERS = PrivateName("vllm.config.parallel", "_api_process_count")
# The two model runners lend a draft different tensors. Later releases have only the second.
USES_V2_RUNNER = PrivateName("vllm.config.vllm", "use_v2_model_runner", until=(0, 33))
# Offloading has no hook. A rebuild resets what the offloader has counted, and a pull fills the memory that it holds.
GET_OFFLOADER = PrivateName(_OFFLOADER, "get_offloader")
OFFLOADED_LAYERS = PrivateName(f"{_OFFLOADER}.prefetch", "module_offloaders")
UPDATE_OFFLOADED_LAYER = PrivateName(f"{_OFFLOADER}.prefetch", "sync_cpu_storage")
# Discovery leaves these out: scratch space that serving limits size, and the machinery of loading and dispatch.
NOT_WEIGHTS = (
    PrivateName("vllm.models.deepseek_v4.cpu.model", "_mtp_hidden_buffer"),
    PrivateName(f"{_MODELS}.transformers.base", "_intermediate_hidden_states_buffer", since=(0, 35)),
    PrivateName(f"{_MODELS}.granite4_vision", "_ds_buffers"),
    PrivateName("vllm.v1.attention.backends.flashinfer", "_multi_ctas_kv_counter_buffer", since=(0, 33)),
    PrivateName("vllm.v1.attention.backends.flashinfer", "_nvfp4_fp8_out"),
    PrivateName("vllm.model_executor.layers.minimax_rms_norm.lamport_workspace", "_flag_buf"),
    PrivateName("vllm.model_executor.custom_op", "_forward_method"),
    PrivateName("vllm.model_executor.parameter", "_weight_loader"),
    PrivateName(f"{_LOADERS}.utils", "_ckpt_modules", since=(0, 35)),
)

# vLLM configures some models from the headers of weight files, which a target may have only as a peer's copy.
READ_HEADERS = PrivateName("vllm.transformers_utils.config", "_read_safetensors_metadata_in_dir")

# We drop a peer's compiled graph if it holds another GPU's index.
LOAD_COMPILED_GRAPH = PrivateName("vllm.compilation.decorators", "_try_load_aot_compiled_fn")

# This is the first method of the engine to run after its workers have loaded, so a joined version is reported there.
AFTER_WORKERS_LOAD = PrivateName("vllm.v1.engine.core", "_initialize_kv_caches")
# A driver that dies leaves its update open, and vLLM would refuse all later ones.
UPDATE_IS_OPEN = PrivateName("vllm.v1.worker.gpu_worker", "_weight_update_active")
# vLLM counts a replica as not ready after any failed update, even one that changed nothing.
FAILED_UPDATES = PrivateName("vllm.v1.worker.gpu_worker", "_incomplete_weight_updates", since=(0, 35))
# With this flag set, `load_weights` would start a real reload while we only plan.
TORCHAO_RELOADS = PrivateName(_LAYERWISE, "_do_torchao_reload", until=(0, 34))
# An earlier reload leaves its wrapper on each parameter's loader, and planning needs the loader itself.
UNWRAP_LOADER = PrivateName(_LAYERWISE, "_get_original_loader")
# Some models write to a parameter without its loader, so we must finish that layer ourselves.
FINISH_LAYER = PrivateName(_LAYERWISE, "_layerwise_process")
# After a failed install, this gives a layer its real tensors back, so that it can be reloaded again.
RESTORE_LAYER = PrivateName(_LAYERWISE, "_place_kernel_tensors")
# On a CPU, vLLM packs the experts only at the first load.
SET_UP_EXPERTS = PrivateName("vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method", "_setup_kernel")
# A refit must leave these as they are.
KV_SCALES = tuple(PrivateName("vllm.v1.attention.backend", f"_{name}_scale_float") for name in "qkv")
# This option of KV offloading names stores that no pause empties.
SECONDARY_TIERS = PrivateName("vllm.v1.kv_offload.tiering.spec", "secondary_tiers")
# With this setting, a model decodes through objects that hold copies of its weights.
MONOKERNEL = PrivateName("vllm.config.kernel", "monokernel", since=(0, 33))
# Layers keep these copies of their weights through a reload, so a refit fills them again.
COMBINED_GATES = PrivateName("vllm.model_executor.layers.fused_moe.runner.moe_runner", "_combined_gate_weight")
INDEXER_IN_FLOAT32 = PrivateName("vllm.models.glm5next.common.attention", "_wp_fp32", until=(0, 34))
MERGED_CONVOLUTIONS = PrivateName("vllm.models.glm5next.common.kda", "_merged_conv_weight", until=(0, 33))
MAMBA_D_IN_BFLOAT16 = PrivateName("vllm.model_executor.layers.mamba.mamba_mixer2", "D_bf16_cache", since=(0, 35))
