"""What the commands say about families: whether all their experts are on offer, and how much two layouts share."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from modelexpress import limits
from modelexpress.cli.fleet.listing import Json
from modelexpress.identity.difference import differences
from modelexpress.identity.family import family_of
from modelexpress.identity.source import SourceIdentity
from modelexpress.identity.topology import expected_ranks, size_of
from modelexpress.text import plain, ranges

_RESHARDED = "from peers where post-processing leaves them as the checkpoint has them, and else from storage."


def describe_families(sources: Sequence[Json]) -> list[Json]:
    families = defaultdict(list)
    for source in sources:
        if source["family_id"] and source["identity"]:
            families[source["family_id"]].append(source)
    return [_describe(family_id, layouts) for family_id, layouts in families.items()]


def _describe(family_id: str, layouts: Sequence[Json]) -> Json:
    """Where experts move, the registry knows only that a whole replica has them all."""
    count, is_whole, may_have_more = 0, False, False
    stages: defaultdict[int, defaultdict[int, set[int]]] = defaultdict(lambda: defaultdict(set))  # By pp size.
    for layout in layouts:
        identity, replicas = SourceIdentity(**layout["identity"]), defaultdict(set)
        pp, width = identity.pipeline_parallel_size or 1, identity.tensor_parallel_size or 1
        for rank, worker in ((shard["rank"], worker) for shard in layout["shards"] for worker in shard["workers"]):
            total, held = _experts(worker["experts"])
            count, may_have_more = max(count, total), may_have_more or worker["experts_move"]
            replicas[worker["replica"] if worker["experts_move"] else None].add(rank)
            if not worker["experts_move"] and _expert_split(identity) == 1:
                stages[pp][rank // (width * size_of(identity, "prefill_context_parallel_size")) % pp] |= held
        # An elastic replica may have moved experts to ranks that joined it, and we cannot count those.
        if "enable_elastic_ep" not in identity.extra_parameters:
            is_whole |= any(name != "" and ranks >= set(expected_ranks(identity)) for name, ranks in replicas.items())
    covered = set[int]().union(*(set.intersection(*by.values()) for pp, by in stages.items() if len(by) == pp))
    missing = [] if is_whole else [expert for expert in range(count) if expert not in covered]
    return {
        "family_id": family_id,
        "model_name": layouts[0]["model_name"],
        "layouts": [layout["mx_source_id"] for layout in layouts],
        "experts": count,
        "covered": None if missing and may_have_more else not missing,
        "missing_experts": missing,
    }


def _experts(label: str) -> tuple[int, set[int]]:
    """Any client may have written the label."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        fields = json.loads(label)
        count = min(int(fields["count"]), limits.EXPERTS)
        runs = [run.split("-") for run in fields["held"].split(",") if run != "none"]
        return count, {expert for run in runs for expert in range(count)[int(run[0]) : int(run[-1]) + 1]}
    return 0, set()


def family_lines(families: Sequence[Json]) -> Iterator[str]:
    for family in families:
        missing, count = ranges(family["missing_experts"]), family["experts"]
        experts = {
            True: f"  all {count} experts are covered" if count else "",
            False: f"  no source for expert {missing}",
            None: f"  no replica is whole, so expert {missing} may have no source",
        }[family["covered"]]
        yield plain(f"family {family['family_id']}  {family['model_name']}  {', '.join(family['layouts'])}{experts}")


def sharing(left: SourceIdentity, right: SourceIdentity) -> tuple[str, str]:
    """How much a replica of one can pull from a replica of the other, as a word and as a sentence."""
    ours, theirs = family_of(left), family_of(right)
    if left == right:
        return "exact", ""
    if not ours or not theirs:
        return "none", "They cannot share: only vLLM's and SGLang's weights share between layouts."
    if ours != theirs:
        names = ", ".join(item.field.removeprefix("extra_parameters.") for item in differences(ours, theirs))
        return "none", plain(f"They cannot share: they are of different families, because of {names}.")
    same_rest, same_experts = _other_split(left) == _other_split(right), _expert_split(left) == _expert_split(right)
    if same_rest and same_experts:
        word, how = "all", "All weights are shared as they are, if both use the same kernels and hardware."
    elif same_rest:
        word, how = "others", f"All but the experts are shared as they are. The experts are resharded {_RESHARDED}"
    elif same_experts and _expert_split(left):
        word, how = "experts", f"The experts are shared as they are. The other weights are resharded {_RESHARDED}"
    else:
        word, how = "slices", f"The weights are resharded {_RESHARDED}"
    return word, f"They are of one family, {ours.mx_source_id}. {how}"


def _other_split(identity: SourceIdentity) -> object:
    """Equal if ranks hold the same slices of what is not an expert."""
    names = ("attn_dp_size", "attn_cp_size", "moe_dense_tp_size", "enable_dp_lm_head", "shared_experts_tp_size")
    return identity.tensor_parallel_size, [identity.extra_parameters.get(name) for name in names]


def _expert_split(identity: SourceIdentity) -> int | None:
    """Into how many slices each expert is cut. None for a dense model."""
    extras, tp, ep = identity.extra_parameters, identity.tensor_parallel_size, identity.expert_parallel_size or 1
    if "expert_map" in extras:  # All of an SGLang stage's ranks are within its tp.
        return tp // ep // size_of(identity, "moe_dp_size")
    if "data_parallel_size" in extras:
        return tp * size_of(identity, "data_parallel_size") * size_of(identity, "prefill_context_parallel_size") // ep
    return None
