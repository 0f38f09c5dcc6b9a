"""Recipes for draft models, each beside a main model."""

import torch

from tests.zoo.recipe import Recipe
from tests.zoo.recipes import like


def random(*shape):
    return (torch.randn(shape) / 10).bfloat16()


def speculating(method, tokens=1):
    return Recipe(options={"speculative_config": {"method": method, "num_speculative_tokens": tokens}})


def mtp(main):
    """The model is made with one layer more, and that becomes the draft, with its own embeddings and head."""

    def edit(tensors, config):
        width, layer = config["hidden_size"], "model.layers.2"
        config.update(num_hidden_layers=2, num_nextn_predict_layers=1)
        config.update({name: value[:2] for name, value in config.items() if name.endswith("layer_types")})
        tensors.update({f"{layer}.{name}.weight": 1 + random(width) for name in ("enorm", "hnorm", "shared_head.norm")})
        tensors[f"{layer}.eh_proj.weight"] = random(width, 2 * width)
        tensors[f"{layer}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{layer}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    changes = {"num_hidden_layers": 3} | ({"mlp_layer_types": ["dense", "sparse", "sparse"]} if "Lite" in main else {})
    return like(main, architectures=[main]) | speculating("mtp") | Recipe(changes=changes, edit=edit)


def qwen_mtp(main):
    def edit(tensors, config):
        width, last = config["hidden_size"], f"model.layers.{config['layer_types'].index('full_attention')}."
        config.update(num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
        tensors.update({n.replace(last, "mtp.layers.0."): t.clone() for n, t in tensors.items() if n.startswith(last)})
        norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
        tensors.update({f"mtp.{name}.weight": random(width) for name in norms})
        tensors["mtp.fc.weight"] = random(width, 2 * width)

    return like(main, architectures=[main]) | speculating("mtp") | Recipe(edit=edit)


def first_layer(tensors):
    return {name.removeprefix("model."): t.clone() for name, t in tensors.items() if name.startswith("model.layers.0.")}


def eagle(tensors, config):
    width, draft = config["hidden_size"], first_layer(tensors)
    del draft["layers.0.input_layernorm.weight"]
    return draft | {"fc.weight": random(width, 2 * width)}, config | {"num_hidden_layers": 1}


def eagle3(name):
    """It has a smaller vocabulary and a head of its own, and borrows the embeddings."""

    def draft(tensors, config):
        width, draft = config["hidden_size"], first_layer(tensors)
        draft |= {
            n: random(len(t), 2 * width)
            for n, t in draft.items()
            if n.endswith(tuple(f"{x}_proj.weight" for x in "qkv"))
        }
        draft |= {"fc.weight": random(width, 3 * width), "lm_head.weight": random(256, width), "d2t": torch.arange(256)}
        draft |= {"norm.weight": 1 + random(width), "layers.0.hidden_norm.weight": 1 + random(width)}
        layers = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}
        return draft, one_layer(config, name) | {"draft_vocab_size": 256} | layers

    return draft


def one_layer(config, name):
    kinds = {"layer_types": config["layer_types"][:1]} if "layer_types" in config else {}
    return config | {"architectures": [name], "num_hidden_layers": 1} | kinds


def dflash(tensors, config):
    width, draft = config["hidden_size"], first_layer(tensors)
    draft |= {"fc.weight": random(width, 2 * width), "norm.weight": 1 + random(width)}
    draft["hidden_norm.weight"] = 1 + random(width)
    own = {"dflash_config": {"mask_token_id": 300, "target_layer_ids": [0, 1]}, "block_size": 4, "num_target_layers": 2}
    return draft, one_layer(config, "DFlashDraftModel") | own


def medusa(tensors, config):
    """Its token map is a tensor that exists only once it has been read."""
    width = config["hidden_size"]
    draft = {"blocks.0.layers.0.weight": random(width, width), "lm_heads.0.weight": random(512, width)}
    sizes = {
        "hidden_size": width,
        "vocab_size": 512,
        "truncated_vocab_size": 256,
        "original_lm_head": True,
        "num_heads": 1,
        "num_hidden_layers": 1,
    }
    return draft | {"token_map": torch.randperm(512)[:256]}, {
        "model_type": "medusa",
        "architectures": ["MedusaModel"],
    } | sizes


def beside(main, method, draft):
    return like(main, architectures=[main]) | speculating(method) | Recipe(draft=draft)


LLAMA_EAGLE3 = "Eagle3LlamaForCausalLM LlamaForCausalLMEagle3"
LLAMA_EAGLE3 += " Eagle3MiniMaxM2ForCausalLM Eagle3Qwen2_5vlForCausalLM Eagle3Qwen3vlForCausalLM"
DRAFTS = {
    "DeepSeekMTPModel": mtp("DeepseekV3ForCausalLM"),
    "Glm4MoeMTPModel": mtp("Glm4MoeForCausalLM"),
    "Glm4MoeLiteMTPModel": mtp("Glm4MoeLiteForCausalLM"),
    "Qwen3NextMTP": qwen_mtp("Qwen3NextForCausalLM"),
    "EagleLlamaForCausalLM": beside("LlamaForCausalLM", "eagle", eagle),
    **{name: beside("LlamaForCausalLM", "eagle3", eagle3(name)) for name in LLAMA_EAGLE3.split()},
    "Eagle3Qwen3ForCausalLM": beside("Qwen3ForCausalLM", "eagle3", eagle3("Eagle3Qwen3ForCausalLM")),
    "DFlashDraftModel": beside("Qwen3ForCausalLM", "dflash", dflash),
    "MedusaModel": beside("LlamaForCausalLM", "medusa", medusa)
    | Recipe(options={"model_loader_extra_config": {"enable_weights_track": False}}),
}
