"""`plan` against vLLM's own parser, config, rank groups and expert maps."""

import json
import re
import types
from itertools import product
from unittest import mock

import pytest
import transformers

import tests.engines.vllm.preload  # noqa: F401  # isort: skip
from vllm.config import ParallelConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe import expert_map_manager
from vllm.transformers_utils.config import get_hf_text_config
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

import modelexpress as mx
from modelexpress.engines.vllm.identity import command
from modelexpress.engines.vllm.identity.derive import parallel_topology
from modelexpress.errors import SettingsError
from modelexpress.identity.topology import Position
from modelexpress.planning.options import Options
from modelexpress.planning.readers.vllm import VOCABULARY
from tests.engines.vllm.checkpoints import EXPERTS

pytestmark = pytest.mark.vllm

AXES = {"tp": "tensor", "pp": "pipeline", "dp": "data", "pcp": "prefill_context"}


@pytest.fixture(scope="module")
def parsers():
    """Those of `vllm` and `vllm serve`, which are slow to build."""
    parser = command._Parser(prog="vllm")
    return parser, command.ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


@pytest.fixture
def parse(parsers):
    return lambda *words: parsers[0].parse_args(["serve", *map(str, words)])


def parallel_config(args):
    """A CPU build refuses pcp in a whole config, so this is the parallel config alone."""
    names = [f"{kind}_parallel_size" for kind in (*AXES.values(), "decode_context")]
    names += ["enable_expert_parallel", "expert_placement_strategy", "all2all_backend"]
    return ParallelConfig(**{name: getattr(args, name) for name in names}, distributed_executor_backend="mp")


def count_experts(config):
    return ModelArchConfigConvertorBase(config, get_hf_text_config(config)).get_num_experts()


def group_ranks(parallel):
    """For each world rank, its rank in each group that vLLM would create."""
    world, found = parallel.world_size_across_dp, {}

    def note(groups, *args, group_name, **kwargs):
        found[group_name] = {rank: index for group in groups for index, rank in enumerate(group)}
        return mock.MagicMock()

    config = mock.MagicMock(parallel_config=parallel, model_config=None, engram_config=None)
    unset = {name: None for name, value in vars(parallel_state).items() if name.isupper() and value is None}
    with (
        mock.patch.multiple(parallel_state, **unset, init_model_parallel_group=note, get_world_group=mock.MagicMock()),
        mock.patch.multiple(
            "torch.distributed", is_initialized=lambda: True, get_world_size=lambda: world, get_rank=lambda: 0
        ),
        mock.patch("vllm.config.get_current_vllm_config", lambda: config),
    ):
        sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.prefill_context_parallel_size
        parallel_state.initialize_model_parallel(*sizes, backend="gloo")
    return [{axis: found[axis][rank] for axis in (*AXES, "ep")} for rank in range(world)]


def expert_shard(parallel, at, expert_groups):
    """The experts that a rank holds, and its slice of each."""
    with mock.patch.multiple(
        moe_config,
        get_dp_group=lambda: types.SimpleNamespace(rank_in_group=at["dp"]),
        get_pcp_group=lambda: types.SimpleNamespace(rank_in_group=at["pcp"]),
        get_tensor_model_parallel_rank=lambda: at["tp"],
    ):
        sizes = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size, parallel.data_parallel_size
        made = moe_config.FusedMoEParallelConfig.make(*sizes, 1, parallel)
    strategy = expert_map_manager.determine_expert_placement_strategy(
        parallel.expert_placement_strategy, made, expert_groups, 0, False
    )
    slots = expert_map_manager.determine_expert_map(made.ep_size, made.ep_rank, EXPERTS, strategy)[1]
    held = range(EXPERTS) if slots is None else [expert for expert, slot in enumerate(slots.tolist()) if slot >= 0]
    return tuple(held), made


ROUND_ROBIN = "-ep --expert-placement-strategy round_robin"


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("dense", ""),
        ("moe", ""),
        ("moe", "-ep"),
        ("moe", ROUND_ROBIN),
        ("mla", ROUND_ROBIN),
        ("mla", f"{ROUND_ROBIN} --all2all-backend deepep_low_latency"),
    ],
)
def test_every_small_layout(parse, checkpoint, kind, extra):
    model = checkpoint(kind)
    config = transformers.AutoConfig.from_pretrained(model)
    is_moe, expert_groups = count_experts(config) > 0, getattr(config, "n_group", None)
    for sizes in product([1, 2, 4], [1, 2], [1, 2, 3], [1, 2]):
        flags = [*(f"-{axis}={size}" for axis, size in zip(AXES, sizes, strict=True)), *extra.split()]
        plan, parallel = mx.plan("vllm", [str(model), *flags]), parallel_config(parse(model, *flags))
        assert [getattr(plan, axis) for axis in AXES] == [
            getattr(parallel, f"{k}_parallel_size") for k in AXES.values()
        ]
        if any("fails to deal" in note for note in plan.notes):
            with pytest.raises(RuntimeError, match="bound"):
                expert_shard(parallel, group_ranks(parallel)[-1], expert_groups)
            continue
        published, holdings = parallel_topology(parallel, moe=is_moe), []
        for rank, at in zip(plan.ranks, group_ranks(parallel), strict=True):
            assert rank.coordinates == at | ({} if parallel.enable_expert_parallel else {"ep": 0}), flags
            assert rank.worker_rank == published.worker_rank(Position(**{axis: at[axis] for axis in AXES}))
            holding = (at["pp"], at["tp"], None)
            if is_moe:
                experts, made = expert_shard(parallel, at, expert_groups)
                assert (rank.experts, plan.ep) == (experts, made.ep_size), flags
                holding = (at["pp"], at["tp"], (made.ep_rank, made.tp_rank))
            else:
                assert rank.experts is None
            holdings.append(holding)
        worker_ranks = [rank.worker_rank for rank in plan.ranks]
        assert len(set(holdings)) == len(set(worker_ranks)) == len(set(zip(holdings, worker_ranks, strict=True))), flags


@pytest.mark.parametrize(
    "flags",
    [
        "--tensor_parallel_size 2 --data_parallel_size=2 --enable_expert_parallel",
        "--tensor-parallel 2 --pipeline-parallel 2 --enable-expert-par",
        "-tp 4 -tp 2 -dp 2 -dpl 1 --data-parallel-rpc-port 9 -ep --no-enable-expert-parallel",
        "--config {config}",
        "-tp 4 --config {config} --no-enable-expert-parallel",
        '--trust-remote-code -O3 -cc.mode=0 --served-model-name a b -tp 2 -ep --hf-overrides {{"num_experts":4}}',
    ],
)
def test_spellings_and_the_resulting_flags_give_the_shards_that_workers_publish(checkpoint, config_of, flags, tmp_path):
    model, file = checkpoint("moe"), tmp_path / "serve.yaml"
    file.write_text("tensor-parallel-size: 2\ndata_parallel_size: '2'\nenable-expert-parallel: true\nport: 9\n")
    words = flags.format(config=file).split()
    plan = mx.plan("vllm", ["vllm", "serve", str(model), *words])
    for given in (words, plan.flags):
        config = config_of(model, *given)
        topology = command.resolve(config)[1]
        assert (plan.tp, plan.pp, plan.dp, plan.ep) == (topology.tp, topology.pp, topology.dp, topology.ep)
        assert [rank.shard for rank in plan.ranks] == list(map(topology.describe, topology.positions()))
        assert {e for rank in plan.ranks for e in rank.experts} == set(range(config.model_config.get_num_experts()))


def test_each_real_flag_is_read_as_itself_or_ignored(parsers, parse):
    names, read = set(VOCABULARY.names().values()), set()
    for action in parsers[1]._actions:
        for flag in action.option_strings:
            options = Options(VOCABULARY)
            options.read_flags([flag, "1"])
            taken = {name for name in names if name in options}
            assert (taken, options.notes) == (names & {action.dest}, []), flag
            if taken and action.nargs == 0:
                assert options.switch(action.dest) == getattr(parse("model", flag), action.dest), flag
            read |= taken
    assert read == names


def accepts(attempt):
    try:
        attempt()
    except ValueError:
        return False
    return True


def test_decode_context_parallelism_is_refused_where_vllm_refuses_it(parse, checkpoint):
    verdicts = set()
    for tp, pcp, dcp in product([1, 2, 4], [1, 2], [1, 2, 3, 4]):
        words = [str(checkpoint("mla")), f"-tp={tp}", f"-pcp={pcp}", f"-dcp={dcp}"]
        verdicts.add(ours := accepts(lambda words=words: mx.plan("vllm", words)))
        assert ours == accepts(lambda words=words: parallel_config(parse(*words))), words
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("moe", "-tp 3"), ("dense", "-tp 2 -ep"), ("moe", "-dp 2 -dpl 3"), ("dense", "-tp 2 --nnodes 3")],
)
def test_both_refuse(checkpoint, config_of, kind, flags):
    with pytest.raises(SettingsError):
        config_of(checkpoint(kind), *flags.split())
    with pytest.raises(SettingsError, match=re.findall("-[a-z-]+", flags)[-1]):
        mx.plan("vllm", [str(checkpoint(kind)), *flags.split()])


@pytest.mark.parametrize("family", ["Mixtral", "GptOss", "Llama4", "Qwen3VLMoe", "GraniteMoe", "Gemma3"])
def test_the_number_of_experts_in_other_families(family, tmp_path):
    config = getattr(transformers, f"{family}Config")()
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    assert mx.plan("vllm", [str(tmp_path)]).ranks[0].experts == (tuple(range(count_experts(config))) or None)
