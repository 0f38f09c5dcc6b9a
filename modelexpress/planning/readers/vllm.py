"""vLLM's flags, and the shards that they give."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from modelexpress.errors import SettingsError
from modelexpress.identity.topology import Topology
from modelexpress.planning.layout import Plan, Rank
from modelexpress.planning.model import Model, read_model
from modelexpress.planning.options import Options, Vocabulary, divide, whole_number
from modelexpress.planning.sizes import OPTIONS, Sizes
from modelexpress.planning.sources import serve_options

TP, PP, DP = "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"
PCP, DCP, EP = "prefill_context_parallel_size", "decode_context_parallel_size", "enable_expert_parallel"

VOCABULARY = Vocabulary(
    sizes=[f"{TP} tp", f"{PP} pp", f"{DP} dp", f"{PCP} pcp", f"{DCP} dcp", "nnodes n"],
    switches=[f"{EP} ep", "enable_eplb", "enable_sleep_mode", "enforce_eager", "async_scheduling"],
    values=[
        *("expert_placement_strategy", "all2all_backend", "eplb_config", "distributed_executor_backend"),
        *("data_parallel_size_local dpl", "hf_overrides", "hf_config_path", "revision", "model", "config"),
        *("dtype", "quantization q"),
    ],
    foreign={
        "tp_size": "Use --tensor-parallel-size.",
        "pp_size": "Use --pipeline-parallel-size.",
        "dp_size": "Use --data-parallel-size.",
        "pcp_size": "Use --prefill-context-parallel-size.",
        **dict.fromkeys(
            ("ep_size", "expert_parallel_size", "moe_dp_size", "moe_data_parallel_size"),
            "Use --enable-expert-parallel, which makes ep equal to tp * dp * pcp.",
        ),
    },
    abbreviates=True,
)
# The other all-to-all kernels cannot route to experts that were dealt out in turn.
_ROUND_ROBIN_BACKENDS = ("deepep_low_latency", "nixl_ep", "mooncake_ep")


def from_command(words: Sequence[str]) -> Plan:
    options = serve_options(VOCABULARY, words, "model")
    pasted = [word.partition("=")[2] for word in words if word.startswith("VLLM_DP_SIZE=")]
    size = pasted[-1] if pasted else os.environ.get("VLLM_DP_SIZE")
    if size is None or options.size(DP) > 1:
        return resolve(options)
    options.set(DP, size, "VLLM_DP_SIZE")
    return resolve(options, dp_in_environment=True)


def resolve(options: Options, *, dp_in_environment: bool = False) -> Plan:
    """With `dp_in_environment`, each dp rank is an engine of its own, which reads the VLLM_DP_* variables."""
    _check(options)
    tp, pp, dp, pcp = map(options.size, (TP, PP, DP, PCP))
    separate = dp_in_environment and dp > 1
    model = _model(options, separate)
    moe = options.switch(EP) or separate if model.unknown else model.experts > 0
    topology = Topology(tp=tp, pp=pp, dp=dp, pcp=pcp, moe=moe, expert_parallel=options.switch(EP))

    notes = list(options.notes)
    if model.unknown:
        assumed = "an MoE model, as these settings need one" if moe else "a dense model"
        caveat = " An MoE model's dp and pcp ranks would not be interchangeable." if not moe and dp * pcp > 1 else ""
        notes.append(f"Experts are not shown, because {model.unknown}. Assumed {assumed}.{caveat}")
    elif moe and topology.ep == 1 and tp * dp * pcp > 1:
        notes.append(f"Expert parallelism is off, so each rank holds 1/{tp * dp * pcp} of every expert.")
    experts_of = functools.cache(_placement(options, model, topology, notes))
    sizes = Sizes(model, options)
    stages = sizes.stages(pp, "VLLM_PP_LAYER_PARTITION", spares_last=True)
    ways = dict.fromkeys(("attention", "mlp", "shared", "embedding", "head", "encoder"), tp)
    if topology.ep > 1 and dp > 1:
        del ways["shared"]  # vLLM then divides the tokens among the tp ranks, and gives each the whole shared expert.

    @functools.cache
    def bytes_of(stage: int, experts: int) -> int | None:
        by_expert = model.experts / experts if experts else math.inf
        return sizes.held(stages[stage], {**ways, "experts": by_expert if topology.ep > 1 else tp * dp * pcp})

    ranks = []
    for at in topology.positions():
        ep_rank = ((at.dp * pcp + at.pcp) * tp + at.tp) % topology.ep
        rank = Rank(
            worker_rank=topology.worker_rank(at),
            shard=topology.describe(at),
            coordinates={**at._asdict(), "ep": ep_rank},
            experts=experts_of(ep_rank) if model.experts else None,
            bytes=bytes_of(at.pp, len(experts_of(ep_rank)) if model.experts else 0),
        )
        ranks.append(replace(rank, environment={"VLLM_DP_RANK": str(at.dp)}) if separate else rank)
    options.set(TP, tp)
    return Plan(
        tp=tp,
        pp=pp,
        dp=dp,
        pcp=pcp,
        ep=topology.ep,
        engine="vllm",
        model=model.name,
        ranks=tuple(ranks),
        bytes_basis=sizes.basis,
        flags=options.as_flags(
            omit=["model", "config", *OPTIONS, *([DP] if dp_in_environment else [])], negatives=True
        ),
        environment={"VLLM_DP_SIZE": str(dp)} if separate else {},
        notes=tuple(notes),
    )


def _check(options: Options) -> None:
    world = options.shown(TP, PP, DP, PCP)
    divide(
        whole_number(world, options.product(TP, PP, DP, PCP)), world, options.size("nnodes"), options.shown("nnodes")
    )
    if options.size("data_parallel_size_local", least=0) > options.size(DP):
        raise SettingsError(f"{options.shown('data_parallel_size_local')} must not exceed {options.shown(DP)}")
    if options.size(PCP) == 1:
        options.divide(TP, DCP)
    elif options.size(DCP) not in (1, options.size(PCP), options.product(TP, PCP)):
        raise SettingsError(f"{options.shown(DCP)} must be 1, {options.shown(PCP)} or {options.shown(TP, PCP)}")
    if options.switch("enable_eplb") and not (options.switch(EP) and options.product(TP, DP, PCP) > 1):
        raise SettingsError(f"{options.label('enable_eplb')} needs {options.label(EP)}, over two ranks or more")


def _model(options: Options, separate_engines: bool) -> Model:
    name = options.text("hf_config_path") or options.text("model")
    model = read_model(name, options.text("revision"), options.mapping("hf_overrides"))
    if model.heads % options.size(TP):
        return model.unless(f"{options.shown(TP)} must divide the {model.heads} attention heads of {name}")
    if not model.unknown and not model.experts and (options.switch(EP) or separate_engines):
        return model.unless(
            f"{options.label(EP if options.switch(EP) else DP)} needs an MoE model, and {name} is dense"
        )
    return model


def _placement(
    options: Options, model: Model, topology: Topology, notes: list[str]
) -> Callable[[int], tuple[int, ...]]:
    """The experts of each ep rank."""
    strategy, balanced = options.text("expert_placement_strategy", "linear"), options.switch("enable_eplb")
    if strategy not in ("linear", "round_robin"):
        label = options.label("expert_placement_strategy")
        raise SettingsError(f"{label} must be linear or round_robin, not {strategy!r}")
    label = f"num_redundant_experts of {options.label('eplb_config')}"
    redundant = whole_number(label, options.mapping("eplb_config").get("num_redundant_experts", 0), least=0)
    if redundant and not balanced:
        raise SettingsError(f"{label} needs {options.label('enable_eplb')}")
    if balanced:
        notes.append("EPLB moves experts while serving, so these are only the experts that each rank starts with.")

    if strategy == "round_robin" and model.experts and topology.ep > 1:
        routable = topology.dp * topology.pcp == 1 or options.text("all2all_backend") in _ROUND_ROBIN_BACKENDS
        if model.expert_groups > 1 and routable and not balanced:
            if topology.ep > model.experts + 1:
                notes.append(f"vLLM fails to deal {model.experts} experts out to {topology.ep} ranks. Use linear.")
            return lambda rank: tuple(range(rank, model.experts, topology.ep))
        notes.append(
            "vLLM will place the experts linearly. round_robin needs a model with several expert groups, no EPLB and, "
            f"with dp or pcp above 1, one of these all-to-all back ends: {', '.join(_ROUND_ROBIN_BACKENDS)}."
        )

    def first_slot(rank: int) -> int:
        each, spare = divmod(model.experts + redundant, topology.ep)
        return rank * each + min(rank, spare)

    return lambda rank: tuple(slot % model.experts for slot in range(first_slot(rank), first_slot(rank + 1)))
