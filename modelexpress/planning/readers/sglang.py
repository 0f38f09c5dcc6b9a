"""SGLang's flags, and the shards that they give. Attention and the experts each divide the same tp ranks."""

from collections.abc import Sequence
from itertools import product

from modelexpress.errors import SettingsError
from modelexpress.identity.topology import shard_text
from modelexpress.planning.layout import Plan, Rank
from modelexpress.planning.model import Model, read_model
from modelexpress.planning.options import Options, Vocabulary, divide, whole_number
from modelexpress.planning.sizes import OPTIONS, Sizes
from modelexpress.planning.sources import serve_options

TP, PP, DP, EP = "tp_size", "pp_size", "dp_size", "ep_size"
ATTN_DP, ATTN_CP, MOE_DP = "attn_dp_size", "attn_cp_size", "moe_dp_size"
DP_ATTENTION, _REDUNDANT = "enable_dp_attention", "ep_num_redundant_experts"

VOCABULARY = Vocabulary(
    sizes=[
        f"{TP} tensor_parallel_size",
        f"{PP} pipeline_parallel_size",
        f"{DP} data_parallel_size",
        f"{EP} expert_parallel_size ep",
        f"{ATTN_DP} attention_data_parallel_size",
        f"{ATTN_CP} attention_context_parallel_size",
        f"{MOE_DP} moe_data_parallel_size",
        "dcp_size decode_context_parallel_size",
        *("dwdp_size", "moe_dense_tp_size", "nnodes"),
    ],
    switches=[
        *(DP_ATTENTION, "enable_dp_lm_head", "enable_prefill_cp"),
        *("enable_eplb", "enable_waterfill", "enable_memory_saver"),
    ],
    values=[
        *("moe_a2a_backend", _REDUNDANT, "init_expert_location", "cp_strategy"),
        *("json_model_override_args", "revision", "model_path model", "config", *OPTIONS),
    ],
    foreign={
        "enable_expert_parallel": "Use --ep-size.",
        "prefill_context_parallel_size": "Use --attn-cp-size.",
    },
    abbreviates=True,
)
_SPAN_ALL_OF_TP = (
    *("deepep", "deepep_v2", "mooncake", "nixl", "mori", "pplx", "megamoe", "ascend_fuseep", "ascend_ops"),
    *("flashinfer", "flashinfer_megamoe", "flashinfer_nvlink_one_sided"),
)


def from_command(words: Sequence[str]) -> Plan:
    return resolve(serve_options(VOCABULARY, words, "model_path"))


def resolve(options: Options) -> Plan:
    notes = list(options.notes)
    options.set(TP, options.size(TP))
    flags = options.as_flags(omit=["model_path", "config", *OPTIONS], negatives=False)
    _apply_implied_sizes(options, notes)
    attn_tp, moe_tp = options.divide(TP, ATTN_DP, ATTN_CP), options.divide(TP, EP, MOE_DP)
    _check(options, attn_tp)
    tp, pp, copies, ep, attn_dp, attn_cp, moe_dp = map(options.size, (TP, PP, DP, EP, ATTN_DP, ATTN_CP, MOE_DP))
    model = _model(options, attn_tp)
    experts = _placement(options, model, notes)
    weights = Sizes(model, options)
    ways = _ways(options, model, attn_tp, moe_tp)
    held_bytes = [
        weights.held(layers, ways) for layers in weights.stages(pp, "SGLANG_PP_LAYER_PARTITION", spares_last=False)
    ]

    # An axis is shown only where it says more than tp does.
    sizes = {"pp": pp, "tp": tp}
    if attn_tp != tp:
        sizes |= {"attn_dp": attn_dp, "attn_cp": attn_cp, "attn_tp": attn_tp}
    if moe_tp != tp and (model.experts or model.unknown):
        sizes |= {"moe_dp": moe_dp, "moe_ep": ep, "moe_tp": moe_tp}
    ranks = []
    for copy, stage, t in product(range(copies), range(pp), range(tp)):
        at = {
            "dp": copy * attn_dp + t // (attn_tp * attn_cp),
            "pp": stage,
            "tp": t,
            "attn_dp": t // (attn_tp * attn_cp),
            "attn_cp": t // attn_tp % attn_cp,
            "attn_tp": t % attn_tp,
            "moe_dp": t // (moe_tp * ep),
            "moe_ep": t // moe_tp % ep,
            "moe_tp": t % moe_tp,
        }
        shard = shard_text((axis, at[axis], size) for axis, size in sizes.items())
        held = experts[at["moe_ep"]] if experts else None
        ranks.append(
            Rank(worker_rank=stage * tp + t, shard=shard, coordinates=at, experts=held, bytes=held_bytes[stage])
        )
    return Plan(
        tp=tp,
        pp=pp,
        dp=copies * attn_dp,  # One of the two is 1.
        pcp=attn_cp,
        ep=ep,
        engine="sglang",
        model=model.name,
        ranks=tuple(ranks),
        bytes_basis=weights.basis,
        flags=flags,
        notes=tuple(notes),
    )


def _ways(options: Options, model: Model, attn_tp: int, moe_tp: int) -> dict[str, float]:
    """Among how many ranks each kind of tensor is divided."""
    tp, slots = options.size(TP), model.experts + options.size(_REDUNDANT, 0, least=0)
    return {
        **dict.fromkeys(("attention", "embedding", "encoder"), attn_tp),
        "head": attn_tp if options.switch("enable_dp_lm_head") else tp,
        "mlp": options.size("moe_dense_tp_size", tp) if model.experts else tp,
        "shared": 1 if options.text("moe_a2a_backend") in _SPAN_ALL_OF_TP else tp,
        "experts": options.size(EP) * moe_tp * (model.experts / slots if model.experts else 1),
    }


def _apply_implied_sizes(options: Options, notes: list[str]) -> None:
    """SGLang rewrites some sizes before it starts. Afterwards dp_size counts only whole copies."""
    tp = options.size(TP)
    if options.switch(DP_ATTENTION):
        notes.append("SGLang 1.0 takes --attn-dp-size N in place of --dp-size N --enable-dp-attention.")
        if options.size(ATTN_DP) == 1:
            options.set(ATTN_DP, options.size(DP), options.label(DP))
            options.drop(DP)
    if options.size("dwdp_size") > 1:
        if options.size("dwdp_size") != tp:
            raise SettingsError(f"{options.shown('dwdp_size')} must equal {options.shown(TP)}")
        for name, size in {ATTN_DP: tp, EP: tp, DP: 1, MOE_DP: 1}.items():
            options.set(name, size, f"the {name} that {options.label('dwdp_size')} implies")
    if (backend := options.text("moe_a2a_backend", "none")) not in (known := ["none", "ascend_tp", *_SPAN_ALL_OF_TP]):
        raise SettingsError(f"{options.label('moe_a2a_backend')} must be one of {', '.join(known)}, not {backend!r}")
    spans = {
        "moe_a2a_backend": backend in _SPAN_ALL_OF_TP,
        "enable_waterfill": options.switch("enable_waterfill"),
    }
    if (cause := next(filter(spans.get, spans), None)) and options.size(EP) != tp:
        notes.append(f"{options.label(cause)} makes ep equal to tp, in place of {options.size(EP)}.")
        options.set(EP, tp, f"the ep that {options.label(cause)} implies")
    if options.switch("enable_prefill_cp"):
        notes.append(
            f"With {options.label('enable_prefill_cp')}, SGLang raises pcp and ep by itself for some architectures, "
            "DeepSeek's among them. This plan shows the sizes that were given."
        )


def _check(options: Options, attn_tp: int) -> None:
    whole_number(options.shown(TP, PP, DP), options.product(TP, PP, DP))
    divide(options.product(TP, PP), options.shown(TP, PP), options.size("nnodes"), options.shown("nnodes"))
    divide(attn_tp, _attn_tp_text(options), options.size("dcp_size"), options.shown("dcp_size"))
    if options.size(DP) > 1 and options.size(ATTN_DP) > 1:
        raise SettingsError(f"{options.shown(DP)} and {options.shown(ATTN_DP)} exclude one another. Set one to 1.")
    if options.size(DP) > 1 and options.switch("enable_dp_lm_head"):
        raise SettingsError(f"{options.label('enable_dp_lm_head')} needs {options.label(ATTN_DP)} in place of dp")
    if options.size("moe_dense_tp_size") not in (1, options.size(TP)):
        raise SettingsError(f"{options.shown('moe_dense_tp_size')} must be 1 or {options.shown(TP)}")
    if options.size(MOE_DP) > 1:
        if options.size(PP) > 1:
            raise SettingsError(f"{options.shown(MOE_DP)} and {options.shown(PP)} exclude one another. Set one to 1.")
        if options.size(MOE_DP) != options.size(ATTN_CP):
            raise SettingsError(f"{options.shown(MOE_DP)} must be 1 or {options.shown(ATTN_CP)}")
        if options.size(EP) > 1 and options.product(EP, MOE_DP) != options.size(TP):
            raise SettingsError(f"{options.shown(EP, MOE_DP)} must equal {options.shown(TP)}")


def _attn_tp_text(options: Options) -> str:
    return " / ".join(options.shown(name) for name in (TP, ATTN_DP, ATTN_CP) if name in options)


def _model(options: Options, attn_tp: int) -> Model:
    name = options.text("model_path")
    model = read_model(name, options.text("revision"), options.mapping("json_model_override_args"))
    if model.heads % attn_tp:
        return model.unless(f"{_attn_tp_text(options)} must divide the {model.heads} attention heads of {name}")
    slots = model.experts + options.size(_REDUNDANT, 0, least=0)
    if model.experts and slots % options.size(EP):
        spare = f", with {options.label(_REDUNDANT)}" if slots > model.experts else ""
        return model.unless(f"{options.shown(EP)} must divide the {slots} experts of {name}{spare}")
    return model


def _placement(options: Options, model: Model, notes: list[str]) -> list[tuple[int, ...]]:
    """The experts of each ep rank, if they can be told."""
    if options.switch("enable_eplb"):
        notes.append("EPLB moves experts while serving, so these are only the experts that each rank starts with.")
    if model.unknown:
        notes.append(
            f"Experts are not shown, because {model.unknown}. The ranks are the same for dense and MoE models."
        )
    elif model.experts and options.text("init_expert_location", "trivial") != "trivial":
        notes.append(f"Experts are not shown, because {options.label('init_expert_location')} places them by layer.")
    elif model.experts:
        slots = [slot % model.experts for slot in range(model.experts + options.size(_REDUNDANT, 0, least=0))]
        each = len(slots) // options.size(EP)
        return [tuple(slots[first : first + each]) for first in range(0, len(slots), each)]
    return []
