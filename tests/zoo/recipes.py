"""The recipe for each architecture that needs one. Most fields here are in real checkpoints' configs, and vLLM reads
them, but Transformers' class has no default for them."""

import torch

from tests.zoo import stand_ins
from tests.zoo.recipe import Recipe


def like(name, **published):
    return RECIPES.get(name, Recipe()) | Recipe(RECIPES.get(name, Recipe()).like or name, published=published)


def config(**changes):
    return Recipe(changes=changes)


def adding(**shapes):
    def add(tensors, config):
        tensors.update({name: (torch.randn(shape) / 10).bfloat16() for name, shape in shapes.items()})

    return Recipe(edit=add)


def transpose_experts(tensors, config):
    tensors.update({name: tensor.mT for name, tensor in tensors.items() if ".experts." in name})


TOWER = Recipe(renames={r"^vision_tower\.": "vision_tower.vision_model."})
AUDIO = Recipe(renames={r"^language_model\.model\.model\.": "language_model.model."})
HEADLESS = Recipe(renames={r"^": "model."}, options={"runner": "pooling"})
HYBRID_MLA = Recipe(options={"mamba_cache_mode": "none", "enable_prefix_caching": False})
SPARSE = Recipe(stand_in=stand_ins.dense_attention)
ROUTED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
GLM = {"head_dim": 64}
LFM = {"block_dim": 320, "conv_dim": 320}
KDA = {"kda_layers": [1, 2], "full_attn_layers": [3, 4], "num_heads": 4, "head_dim": 128, "short_conv_kernel_size": 4}
ABSOLUTE = config(position_embedding_type="absolute")

RECIPES = {
    "AfmoeForCausalLM": config(score_func="sigmoid", route_norm=True, n_group=1, topk_group=1),
    "AXK1ForCausalLM": config(**ROUTED) | adding(**{"model.layers.0.post_mlp_layernorm.weight": [256]}),
    "DeepseekV3ForCausalLM": config(**ROUTED),
    "DeepseekV32ForCausalLM": config(**ROUTED) | SPARSE,
    "DeepseekV4ForCausalLM": Recipe(
        changes={"o_groups": 2},
        published={
            "mlp_layer_types": ...,
            "layer_types": ...,
            "compress_ratios": [128, 128, 4, 128],
            "num_hash_layers": 2,
            "topk_method": "noaux_tc",
        },
        renames={r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm", r"^model\.": "", "embed_tokens": "embed"},
    ),
    "FalconForCausalLM": config(ffn_hidden_size=1024),
    "Glm4MoeForCausalLM": config(**GLM),
    "Glm4MoeLiteForCausalLM": config(first_k_dense_replace=1, **ROUTED),
    "GlmMoeDsaForCausalLM": config(**ROUTED) | SPARSE,
    "HYV3ForCausalLM": config(expert_hidden_dim=256, first_k_dense_replace=1, route_norm=True, qk_norm=True),
    "HunYuanDenseV1ForCausalLM": config(head_dim=128),
    "HunYuanMoEV1ForCausalLM": config(head_dim=128),
    "KimiLinearForCausalLM": config(
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 2 + ["full_attention"] * 2,
        mlp_layer_types=["dense"] + ["sparse"] * 3,
    )
    | HYBRID_MLA
    | Recipe(
        published={"mla_use_nope": True, "linear_attn_config": KDA, "first_k_dense_replace": 1},
        renames={r"layers\.0\.block_sparse_moe": "layers.0.mlp"},
        stand_in=stand_ins.no_fused_all_reduce,
    ),
    "Lfm2ForCausalLM": config(**LFM),
    "Lfm2MoeForCausalLM": config(layer_types=["conv", "full_attention"]),
    "LongcatFlashForCausalLM": config(mla_scale_q_lora=True, mla_scale_kv_lora=True, zero_expert_type="identity")
    | Recipe(renames={r".*experts\.([89]|1\d)\..*": ""}),
    "Mamba2ForCausalLM": config(hidden_size=256, num_heads=8, head_dim=64),
    "MiniMaxM2ForCausalLM": config(rotary_dim=64, scoring_func="sigmoid", use_routing_bias=True),
    "NemotronForCausalLM": config(num_key_value_heads=4),
    "NemotronHForCausalLM": config(layers_block_type=["linear_attention", "full_attention", "mlp"], mamba_num_heads=8),
    "Zamba2ForCausalLM": config(attention_hidden_size=640, attention_head_dim=160),
    "XLMRobertaModel": ABSOLUTE,
    "XLMRobertaForSequenceClassification": ABSOLUTE,
    **dict.fromkeys(["Gemma2Model", "LlamaModel", "MistralModel", "Qwen2Model"], HEADLESS),
    **{
        f"{name}ForConditionalGeneration": TOWER
        for name in ["Llava", "LlavaNext", "LlavaNextVideo", "LlavaOnevision", "Gemma3", "PaliGemma"]
    },
    "Cohere2VisionForConditionalGeneration": Recipe(renames={r"^(model\.)?vision_tower\.": r"\g<0>vision_model."}),
    "ColPaliForRetrieval": Recipe(renames={r"vision_tower\.": r"\g<0>vision_model."}),
    **{
        f"{name}ForConditionalGeneration": AUDIO
        for name in ["AudioFlamingo3", "GlmAsr", "GraniteSpeech", "GraniteSpeechPlus", "Qwen2Audio"]
    },
    "Glm4vMoeForConditionalGeneration": config(text_config={"head_dim": 128, "use_qk_norm": False}),
    "Glm5NextForConditionalGeneration": HYBRID_MLA | SPARSE,
    "Gemma4ForConditionalGeneration": config(vision_config={"model_type": "gemma4_vision"}),
    "Lfm2VlForConditionalGeneration": config(text_config=LFM, vision_config={"vision_use_head": False})
    | Recipe(renames={r"vision_tower\.": r"\g<0>vision_model."}),
    "Qwen2_5OmniForConditionalGeneration": config(enable_audio_output=False),
    "Qwen3OmniMoeForConditionalGeneration": config(
        enable_audio_output=False,
        thinker_config={
            "vision_config": {"image_size": 768, "apply_vit_abs_pos_embed": True},
            "text_config": {"tie_word_embeddings": False},
        },
    ),
    "Qwen3VLMoeForConditionalGeneration": config(text_config={"norm_topk_prob": True}) | Recipe(edit=transpose_experts),
}

# These have no class in Transformers, and their checkpoints are laid out as another model's.
RECIPES |= {
    **dict.fromkeys(
        ["InternLM3ForCausalLM", "IQuestCoderForCausalLM", "LLaMAForCausalLM", "TeleChat3ForCausalLM"],
        like("LlamaForCausalLM"),
    ),
    "DeepseekV3BidirectionalModel": like("DeepseekV3ForCausalLM"),
    "ExaoneMoEForCausalLM": like("ExaoneMoeForCausalLM"),
    "PhiMoEForCausalLM": like("PhimoeForCausalLM"),
    "MiMoForCausalLM": like("Qwen2ForCausalLM"),
    "MiniCPMForCausalLM": like("LlamaForCausalLM", scale_emb=12, scale_depth=1.4, dim_model_base=256),
    "PanguEmbeddedForCausalLM": like("LlamaForCausalLM"),
    "NemotronHPuzzleForCausalLM": like("NemotronHForCausalLM"),
    "LlamaBidirectionalModel": like("LlamaModel", pooling="avg"),
    "LlamaBidirectionalForSequenceClassification": Recipe(
        "LlamaForSequenceClassification", published={"pooling": "avg"}
    ),
    "Qwen2_5OmniModel": like("Qwen2_5OmniForConditionalGeneration"),
    "LightOnOCRForConditionalGeneration": like(
        "LightOnOcrForConditionalGeneration",
        vision_feature_layer=-1,
        projector_hidden_act="gelu",
        multimodal_projector_bias=False,
    ),
    "OpenCUAForConditionalGeneration": like("Qwen2_5_VLForConditionalGeneration"),
    "Qwen2ForRewardModel": like("Qwen2ForCausalLM")
    | adding(**{"score.0.weight": [512, 512], "score.0.bias": [512], "score.2.weight": [1, 512], "score.2.bias": [1]}),
    "Qwen2ForProcessRewardModel": like("Qwen2ForCausalLM")
    | adding(**{"score.0.weight": [512, 512], "score.0.bias": [512], "score.2.weight": [2, 512], "score.2.bias": [2]}),
    "HF_ColBERT": like("BertModel") | Recipe(renames={"^": "bert."}) | adding(**{"linear.weight": [128, 256]}),
    "ColBERTModernBertModel": like("ModernBertModel") | adding(**{"linear.weight": [128, 256]}),
}

# vLLM runs these models' Transformers code, under the name on the left.
RECIPES |= {
    name: like(model, architectures=[model]) | Recipe(options={"model_impl": "transformers"})
    for name, model in {
        "TransformersForCausalLM": "LlamaForCausalLM",
        "TransformersMoEForCausalLM": "Qwen3MoeForCausalLM",
        "TransformersEmbeddingModel": "Qwen3Model",
        "TransformersMoEEmbeddingModel": "Qwen3MoeModel",
        "TransformersForSequenceClassification": "BertForSequenceClassification",
        "TransformersMultiModalForCausalLM": "Qwen2_5_VLForConditionalGeneration",
        "TransformersMultiModalMoEForCausalLM": "Qwen3VLMoeForConditionalGeneration",
    }.items()
}
