"""Shrinks any Transformers config to a few million parameters, keeping each kind of layer that it has."""

import copy
import re

VOCABULARY, HEADS, EXPERTS = 512, 4, 8
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "encoder_layers", "decoder_layers")
_WIDTHS = ("hidden_size", "n_embd", "d_model", "embed_dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "encoder_attention_heads")
_PART = re.compile(r"(?!per_layer)\w*config")
# The most that a size may be, by its name.
_CAPS = {
    r"(?!type_)(\w+_)?vocab_size\w*": VOCABULARY,
    r"\w*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|ff_dim|mlp_dim|n_inner)\w*": 256,
    r"\w*(num_(local_|routed_)?experts|n_routed_experts)|zero_expert_num": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|experts_per_token|n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"q_lora_rank|o_lora_rank": 128,
    r"num_kv_shared_layers": 0,
    r"decoder_attention_heads|index_n_heads|linear_num_\w*heads": HEADS,
}


def shrink(config_class, changes):
    """`changes` are set last. A nested dict changes the config of that name."""
    given = {name: value for name, value in changes.items() if isinstance(value, dict) and "model_type" in value}
    defaults = config_class(**copy.deepcopy(given)).to_dict()
    settings, widths = copy.deepcopy(defaults), {}
    _shrink(settings, widths)
    _follow(settings, widths, token_ids={})
    return config_class(**_merged(_without_bookkeeping(settings), copy.deepcopy(changes)))


def _without_bookkeeping(settings):
    kept = {name: value for name, value in settings.items() if name not in ("_name_or_path", "output_attentions")}
    return {name: _without_bookkeeping(value) if value in _parts(settings) else value for name, value in kept.items()}


def _parts(settings):
    return [value for name, value in settings.items() if isinstance(value, dict) and _PART.fullmatch(name)]


def _size(settings, names):
    return next((settings[name] for name in names if type(settings.get(name)) is int), 0)


def _shrink(settings, widths):
    for part in _parts(settings):
        _shrink(part, widths)
    _keep_each_kind_of_layer(settings)
    width, heads = _size(settings, _WIDTHS), _size(settings, _HEADS)
    if width and heads > HEADS:
        # Heads keep their size, on which rotary tables and kernels depend.
        widths[width] = 256 if width % heads or settings.get("kv_lora_rank") or settings.get("head_dim") else 0
        widths[width] = widths[width] or width // heads * HEADS
        for name in settings.keys() & _HEADS:
            settings[name] = HEADS
        for name in settings.keys() & {"num_key_value_heads", "num_kv_heads"}:
            settings[name] = settings[name] and (HEADS if settings[name] == heads else min(settings[name], 2))
        for name in settings.keys() & {"mamba_n_heads"}:
            settings[name], settings["mamba_d_head"] = 8, settings.get("mamba_d_ssm") and settings["mamba_d_ssm"] // 8
            settings["mamba_d_head"] = settings["mamba_d_head"] or "auto"
        for name in settings.keys() & _WIDTHS:
            settings[name] = widths[width] if settings[name] == width else settings[name]
    elif width > 1024:
        widths.setdefault(width, 256)
    for name, value in settings.items():
        for pattern, most in _CAPS.items():
            if re.fullmatch(pattern, name) and type(value) is int:
                settings[name] = min(value, most)
    if "first_k_dense_replace" in settings and settings.get("mlp_layer_types"):
        settings["first_k_dense_replace"] = settings["mlp_layer_types"].count("dense")


def _keep_each_kind_of_layer(settings):
    if (depth := _size(settings, _DEPTHS)) <= 2:
        return
    by_layer = [name for name, value in settings.items() if isinstance(value, list) and len(value) == depth]
    first_of_kind = {repr([settings[name][n] for name in by_layer]): n for n in reversed(range(depth))}
    kept = sorted({0, 1, *sorted(first_of_kind.values())[:4]})
    for name in by_layer:
        settings[name] = [settings[name][n] for n in kept]
    if special := settings.get("per_layer_config"):
        settings["per_layer_config"] = {kept.index(int(n)): value for n, value in special.items() if int(n) in kept}
    for name in settings.keys() & _DEPTHS:
        settings[name] = settings[name] and len(kept)


def _follow(settings, widths, token_ids):
    """Sizes that repeat a width, and the ids of special tokens, follow the sizes that have shrunk."""
    for part in _parts(settings):
        _follow(part, widths, token_ids)
    for name, value in settings.items():
        if type(value) is int and re.search(r"(hidden_size|_dim|d_model|embed\w*_size)$", name) and "head" not in name:
            settings[name] = widths.get(value, value) if value not in widths.values() else value
        elif re.search(r"(token_(id|index)|_id)$", name) and isinstance(value, int | list):
            ids = [n if n < 8 else token_ids.setdefault(n, 400 + len(token_ids)) for n in _as_list(value)]
            settings[name] = ids if isinstance(value, list) else ids[0]


def _as_list(value):
    return value if isinstance(value, list) else [value]


def _merged(settings, changes):
    for name, value in changes.items():
        is_part = isinstance(value, dict) and isinstance(settings.get(name), dict) and _PART.fullmatch(name)
        settings[name] = _merged(settings[name], value) if is_part else value
    return settings
