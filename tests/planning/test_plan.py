"""`plan`, with no engine. tests/engines/vllm and tests/engines/sglang compare it with the real ones."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
import types
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import modelexpress as mx
from modelexpress.cli.app import app
from modelexpress.errors import SettingsError
from tests.support.processes import ROOT

DATA = "tests/data/plan"
MOE, DENSE, GROUPS, SERVE = (f"{DATA}/{name}" for name in ("moe", "dense", "groups.yaml", "serve.yaml"))
RECIPE = f"nemo-rl --config {DATA}/nemo/recipes/two-nodes.yaml"
GENERATION = "policy.generation"
TP, PP, EP = (f"{GENERATION}.vllm_cfg.{kind}_parallel_size" for kind in ("tensor", "pipeline", "expert"))
ASYNC, COLOCATED = f"{GENERATION}.vllm_cfg.async_engine", f"{GENERATION}.colocated"
SGLANG = f"{GENERATION}.backend=sglang {GENERATION}.sglang_cfg"
ENGINE = "--rollout-num-gpus-per-engine"


@pytest.fixture(autouse=True)
def _in_the_checkout_with_no_hub(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("VLLM_DP_SIZE", raising=False)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)


def plan(command):
    launcher, *arguments = shlex.split(command)
    return mx.plan(launcher, arguments)


def sizes(result):
    return result.tp, result.pp, result.dp, result.pcp, result.ep


def notes(command):
    return " ".join(plan(command).notes)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *((launcher, (1, 1, 1, 1, 1)) for launcher in ("vllm", "sglang", "nemo-rl", "vime", "slime")),
        ("vllm -tp 2 -pp 3 -dp 4 -pcp 2 -dcp 2 -ep", (2, 3, 4, 2, 16)),
        ("vllm -tp 2 -dp 4", (2, 1, 4, 1, 1)),
        (f"vllm --config {SERVE} --disable-expert-parallel", (2, 1, 2, 1, 1)),
        (f"vllm -tp 4 --config {SERVE}", (4, 1, 2, 1, 8)),
        ("vllm VLLM_DP_SIZE=4 vllm serve -tp 2 -ep", (2, 1, 4, 1, 8)),
        ("vllm VLLM_DP_SIZE=4 vllm serve -dp 2", (1, 1, 2, 1, 1)),
        ("vllm srun -n 3 vllm serve m -tp 2 --served-model-name serve", (2, 1, 1, 1, 1)),
        ("vllm docker run -dp 80:80 vllm/vllm-openai:latest m -tp 2", (2, 1, 1, 1, 1)),
        ("vllm 'vllm serve m \\\n  -tp 2 \\\r\n# -tp 8\n -pp 2'", (2, 2, 1, 1, 1)),
        ("vllm m '-tp 2' '--data-parallel-size 3'", (2, 1, 3, 1, 1)),
        ("vllm bash -c 'vllm serve m -tp 2'", (2, 1, 1, 1, 1)),
        ("sglang python -m sglang.launch_server --tp 8 --dp 4 --enable-dp-attention --ep 2", (8, 1, 4, 1, 2)),
        ("sglang --tp-size 8 --attn-dp-size 2 --attn-cp-size 2 --pp-size 3", (8, 3, 2, 2, 1)),
        ("vllm 'vllm serve m -tp 2  # was: -tp 8'", (2, 1, 1, 1, 1)),
        ("vllm 'vllm serve m --api-key a#b -tp 2 && vllm bench serve -tp 4'", (2, 1, 1, 1, 1)),
        ("vllm 'cd x; vllm serve m -tp 2; echo -tp 4'", (2, 1, 1, 1, 1)),
        ("sglang --tensor-parallel-size 4 --moe-a2a-backend deepep", (4, 1, 1, 1, 4)),
        ("sglang --tp 4 --enable-waterfill", (4, 1, 1, 1, 4)),
        ("sglang --tp 4 --dwdp-size 4", (4, 1, 4, 1, 4)),
        (RECIPE, (4, 1, 2, 1, 8)),
        (f"{RECIPE} {TP}=2 {EP}=16 cluster.num_nodes=4", (2, 1, 8, 1, 16)),
        (f"{RECIPE} cluster.gpus_per_node=2", (2, 1, 2, 1, 4)),
        (f"{RECIPE} ~{EP}", (4, 1, 1, 1, 1)),
        (f"{RECIPE} ++{EP}=4 {PP}=2 {ASYNC}=True", (4, 2, 1, 1, 4)),
        (f"{RECIPE} '{TP}=${{div:8,4}}'", (2, 1, 2, 1, 4)),
        (f"{RECIPE} cluster={{num_nodes:4}} logger.tags=[a,b logger.day=2026-01-02", (4, 1, 4, 1, 16)),
        (
            "nemo-rl generation.vllm_cfg.tensor_parallel_size=2 generation.vllm_cfg.expert_parallel_size=16",
            (2, 1, 8, 1, 16),
        ),
        (f"nemo-rl 'COMMAND=uv run examples/run_grpo.py {TP}=2' sbatch --nodes=2 ray.sub", (2, 1, 1, 1, 1)),
        (f"nemo-rl {SGLANG}.tp_size=4 {GENERATION}.sglang_cfg.ep_size=2", (4, 1, 1, 1, 2)),
        (f"vime {ENGINE} 16 --vllm-pp 2 --vllm-pcp 2 --vllm-data-parallel-size 2 --vllm-ep", (2, 2, 2, 2, 8)),
        (
            f"vime ray job submit -- python train.py --tensor-model-parallel-size 2 --seed -1 {ENGINE}=4",
            (4, 1, 1, 1, 1),
        ),
        (f"slime {ENGINE} 8 --sglang-dp-size 4 --sglang-enable-dp-attention --sglang-ep-size 8", (8, 1, 4, 1, 8)),
        (f"slime {ENGINE} 8 --sglang-pp-size 2 --sglang-attn-dp-size 4", (4, 2, 4, 1, 1)),
    ],
)
def test_sizes(command, expected):
    assert sizes(plan(command)) == expected


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("trtllm", "trtllm vllm slime"),
        ("vllm -tp 0", "-tp"),
        ("vllm --data-parallel-size -2", "--data-parallel-size -2"),
        ("vllm -pp 1.5", "-pp 1.5"),
        ("vllm -tp $TP", "-tp $TP"),
        ("vllm -tp -ep", "-tp value"),
        ("vllm -tp 60000 -pp 60000", "-tp -pp"),
        ("vllm --tp-size 2", "--tp-size --tensor-parallel-size"),
        ("vllm -tp 2 --enable-eplb", "--enable-eplb --enable-expert-parallel"),
        ("vllm --eplb-config.num_redundant_experts 2", "--eplb-config --enable-eplb"),
        ("vllm --expert-placement-strategy random", "--expert-placement-strategy"),
        ("vllm --hf-overrides [", "--hf-overrides JSON"),
        ("vllm --config nowhere.yaml", "--config nowhere.yaml"),
        ('vllm "vllm serve \'m"', "quotes"),
        (f"vllm {DENSE} -ep", "-ep dense"),
        (f"vllm {MOE} -tp 3", "-tp heads"),
        ("sglang --tp 4 --attn-dp-size 3", "--tp --attn-dp-size"),
        ("sglang --tp 4 --dp 3 --enable-dp-attention", "--tp --dp"),
        ("sglang --tp 4 --ep 8", "--tp --ep"),
        ("sglang --tp 4 --dp 2 --attn-dp-size 2", "--dp --attn-dp-size"),
        ("sglang --tp 4 --dp 2 --enable-dp-lm-head", "--enable-dp-lm-head --attn-dp-size"),
        ("sglang --tp 4 --moe-dp-size 2", "--moe-dp-size --attn-cp-size"),
        ("sglang --tp 4 --moe-dp-size 2 --attn-cp-size 2 --pp-size 2", "--moe-dp-size --pp-size"),
        ("sglang --tp 8 --moe-dp-size 2 --attn-cp-size 2 --ep 2", "--moe-dp-size --ep --tp"),
        ("sglang --tp 4 --moe-dense-tp-size 2", "--moe-dense-tp-size --tp"),
        ("sglang --tp 4 --attn-dp-size 2 --dcp-size 4", "--dcp-size --attn-dp-size"),
        ("sglang --tp 4 --dwdp-size 2", "--dwdp-size --tp"),
        ("sglang --tp 4 --nnodes 3", "--nnodes --tp"),
        ("sglang --enable-expert-parallel", "--ep-size"),
        (f"sglang --model {MOE} --tp 3 --attn-dp-size 3 --ep 3", "--ep experts"),
        (f"{RECIPE} {EP}=6", f"{EP} {TP}"),
        (f"{RECIPE} {EP}=2", f"{EP} {TP}"),
        (f"{RECIPE} {EP}=0", EP),
        (f"{RECIPE} {EP}=true", EP),
        (f"{RECIPE} {EP}=16", f"{EP} cluster.num_nodes cluster.gpus_per_node"),
        (f"{RECIPE} {PP}=2", f"{PP} {ASYNC}"),
        (f"{RECIPE} {ASYNC}=maybe", ASYNC),
        (f"{RECIPE} {TP}=???", TP),
        (f"{RECIPE} {TP}=${{nowhere}}", f"{TP} nowhere"),
        (f"{RECIPE} {TP}=${{{EP}}}", TP),
        (f"{RECIPE} {TP}=${{div:1,0}}", TP),
        (f"{RECIPE} {GENERATION}.vllm_cfg=4", "vllm_cfg"),
        (f"{RECIPE} {GENERATION}.vllm_cfg=null", "vllm_cfg empty"),
        (f"{RECIPE} {GENERATION}.backend=megatron", "backend megatron"),
        (f"{RECIPE} +{GENERATION}.vllm_kwargs.data_parallel_size=2", "vllm_kwargs.data_parallel_size vllm_cfg"),
        (f"{RECIPE} generation.vllm_cfg.tensor_parallel_size=2", "policy.generation"),
        (f"{RECIPE} +{COLOCATED}.enabled=false", f"{COLOCATED}.resources.gpus_per_node"),
        (f"{RECIPE} +{COLOCATED}={{enabled:false,resources:{{num_nodes:2,gpus_per_node:4}}}}", "training"),
        (f"nemo-rl --config {SERVE}", "generation"),
        (f"nemo-rl {SGLANG}.sglang_server_config.num_gpus_per_engine=2", "tp_size num_gpus_per_engine"),
        (f"vime {ENGINE} 0", ENGINE),
        (f"vime {ENGINE} 4 --vllm-data-parallel-size 3", f"{ENGINE} --vllm-data-parallel-size"),
        (f"vime {ENGINE} 4 --vllm-pipeline-parallel-size 0", "--vllm-pipeline-parallel-size"),
        (f"vime {ENGINE} 4 --vllm-tensor-parallel-size 2", f"{ENGINE} --vllm-tensor-parallel-size"),
        (f"vime {ENGINE} 4 --rollout-num-gpus 6", f"{ENGINE} --rollout-num-gpus"),
        (f"vime {ENGINE} 4 --rollout-num-gpus 8 --prefill-num-servers 2", "--prefill-num-servers decoding"),
        ("vime --vllm-ep-size 4", "--vllm-ep-size --vllm-enable-expert-parallel"),
        (f"vime --vllm-config {GROUPS} --prefill-num-servers 1", "--vllm-config --prefill-num-servers"),
        (f"vime --vllm-config {GROUPS} --rollout-external", "--vllm-config --rollout-external"),
        ("vime --prefill-num-servers 1 --rollout-external-engine-addrs a:1 b:1", "--prefill-num-servers -addrs"),
        (f"vime --vllm-config {GROUPS} --rollout-num-gpus 8", "16 --rollout-num-gpus"),
        (f"vime --vllm-config {GROUPS} --vllm-pp 4", "server_groups[0].num_gpus_per_engine --vllm-pp"),
        (f"slime {ENGINE} 8 --sglang-dp-size 2", "--sglang-dp-size --sglang-enable-dp-attention"),
        (f"slime {ENGINE} 8 --sglang-pp-size 3", f"{ENGINE} --sglang-pp-size"),
        (f"slime {ENGINE} 8 --sglang-ep-size 3", f"{ENGINE} --sglang-ep-size"),
        (f"slime --sglang-config {GROUPS}", "`sglang`"),
        ("sglang --tp-size 4 --moe-a2a-backend bogus", "--moe-a2a-backend deepep"),
    ],
)
def test_errors_name_the_options(command, named):
    with pytest.raises(SettingsError) as error:
        plan(command)
    assert [name for name in named.split() if name not in str(error.value)] == []


@pytest.mark.parametrize(
    ("command", "note"),
    [
        ("vllm -dp 2", "no model was named. Assumed a dense model"),
        ("vllm org/model -dp 2 -ep", "huggingface_hub .* Assumed an MoE model"),
        (f"vllm {DATA}", "has no config.json"),
        (f"vllm {MOE} -tp 2 -dp 2", "1/4 of every expert"),
        ("vllm --tensor-paralel-size 2", "--tensor-paralel-size was ignored"),
        (f"sglang --model-path {MOE} --init-expert-location map.json", "not shown, because --init-expert-location"),
        (f"{RECIPE} cluster.nodes=4", "cluster.nodes is not in the config"),
        (f"{RECIPE} {EP}=null", "expert_parallel_size is empty"),
        (f"{RECIPE} {ASYNC}=true", "async_engine=false"),
        (f"nemo-rl {PP}=2", "async_engine=true"),
        ("vime --rollout-external", "External engines"),
        (f"vime {ENGINE} 12", "not a whole number of nodes"),
    ],
)
def test_what_was_assumed_or_ignored_is_said(command, note):
    assert re.search(note, notes(command))


def test_only_a_dense_models_dp_ranks_are_interchangeable_in_vllm_and_whole_copies_in_sglang():
    assert plan(f"vllm {DENSE} -tp 2 -dp 2").interchangeable == [[0, 2], [1, 3]]
    assert plan(f"vllm {MOE} -tp 2 -dp 2").interchangeable == []
    assert plan(f"sglang --model {MOE} --tp 2 --dp 2").interchangeable == [[0, 2], [1, 3]]
    old, new = (
        plan(f"sglang --model {MOE} --tp 4 {dp}") for dp in ("--dp 2 --enable-dp-attention", "--attn-dp-size 2")
    )
    assert old.ranks == new.ranks and new.interchangeable == []


def test_sglang_nests_tp_innermost():
    rank = plan(f"sglang --model {MOE} --tp 8 --pp-size 2 --attn-dp-size 2 --attn-cp-size 2 --ep 4").ranks[13]
    attention, experts = {"attn_dp": 1, "attn_cp": 0, "attn_tp": 1}, {"moe_dp": 0, "moe_ep": 2, "moe_tp": 1}
    assert rank.coordinates == {"dp": 1, "pp": 1, "tp": 5, **attention, **experts}
    assert (rank.worker_rank, rank.experts) == (13, (8, 9, 10, 11))


def test_redundant_experts_repeat_the_first_ones():
    vllm = plan(f"""vllm {MOE} -tp 2 -ep --enable-eplb --eplb-config '{{"num_redundant_experts": 2}}'""")
    sglang = plan(f"sglang --model {MOE} --tp 2 --ep 2 --ep-num-redundant-experts 2")
    assert vllm.ranks[1].experts == sglang.ranks[1].experts == (*range(9, 16), 0, 1)


@given(tp=st.sampled_from([1, 2, 4]), pp=st.integers(1, 3), dp=st.integers(1, 5))
@pytest.mark.slow
def test_three_launchers_of_one_layout_agree_and_each_stage_holds_each_expert_once(tp, pp, dp):
    direct = plan(f"vllm {MOE} -tp {tp} -pp {pp} -dp {dp} -ep")
    vime = plan(f"vime --hf-checkpoint {MOE} {ENGINE} {tp * pp * dp} --vllm-pp {pp} --vllm-dp {dp} --vllm-ep")
    nemo = plan(f"nemo-rl policy.model_name={MOE} {TP}={tp} {PP}={pp} {EP}={tp * dp}")
    again = mx.plan("vllm", [*(f"{k}={v}" for k, v in nemo.environment.items()), "vllm", "serve", MOE, *nemo.flags])
    for other in (vime, nemo, again):
        assert [(r.worker_rank, r.shard, r.experts) for r in other.ranks] == [
            (r.worker_rank, r.shard, r.experts) for r in direct.ranks
        ]
    held = Counter((rank.coordinates["pp"], expert) for rank in direct.ranks for expert in rank.experts)
    assert held == {(stage, expert): 1 for stage in range(pp) for expert in range(16)}


def test_nemo_rl_passes_dp_in_the_environment_and_not_as_a_flag():
    result = plan(f"{RECIPE} {EP}=16 cluster.num_nodes=8")
    assert (result.environment, result.replicas) == ({"VLLM_DP_SIZE": "4"}, 2)
    leaders = [(rank.environment["VLLM_DP_RANK"], rank.environment["VLLM_DP_RANK_LOCAL"]) for rank in result.ranks[::4]]
    assert leaders == [("0", "0"), ("1", "1"), ("2", "0"), ("3", "1")]
    assert "--enable-expert-parallel" in result.flags and "--data-parallel-size" not in result.flags
    lone = plan(f"{RECIPE} {TP}=1 {EP}=2")
    assert lone.ranks[1].environment == {"VLLM_DP_RANK": "1", "VLLM_DP_RANK_LOCAL": "0"} and "uni" in lone.flags
    assert plan(f"{RECIPE} {EP}=4").environment == {}


@pytest.mark.parametrize(
    ("command", "replicas"),
    [
        (f"{RECIPE} {TP}=1 {EP}=1", 8),
        (f"{RECIPE} {TP}=1 {EP}=1 +env.reward_model.resources.num_nodes=1", 4),
        (f"{RECIPE} {TP}=2 {EP}=1 +{COLOCATED}={{enabled:false,resources:{{num_nodes:1,gpus_per_node:4}}}}", 2),
        (f"nemo-rl {TP}=2", None),
        (f"vime {ENGINE} 4 --colocate --actor-num-nodes 3", 6),
        (f"slime {ENGINE} 4 --colocate --rollout-num-gpus 4", 1),
        (f"slime {ENGINE} 4", None),
    ],
)
def test_replicas(command, replicas):
    assert plan(command).replicas == replicas


def test_later_parents_win_a_marked_section_replaces_and_a_cycle_is_refused(tmp_path):
    for name, cfg in {"a": "tensor_parallel_size: 2, expert_parallel_size: 8", "b": "tensor_parallel_size: 4"}.items():
        (tmp_path / name).write_text(f"generation: {{vllm_cfg: {{{cfg}}}}}")
    child = tmp_path / "child.yaml"
    child.write_text("defaults: [a, b]")
    assert sizes(plan(f"nemo-rl --config={child}")) == (4, 1, 2, 1, 8)
    child.write_text("defaults: a\ngeneration: {_override_: true, vllm_cfg: {tensor_parallel_size: 4}}")
    assert sizes(plan(f"nemo-rl --config={child}")) == (4, 1, 1, 1, 1)
    (tmp_path / "a").write_text("defaults: child.yaml")
    with pytest.raises(SettingsError, match="inherits from itself"):
        plan(f"nemo-rl --config={child}")


def test_each_engine_group_has_its_own_tp():
    result = plan(f"vime --vllm-config {GROUPS} --rollout-num-gpus 16 --vllm-pp 2")
    found = [(group.name, sizes(group), group.replicas) for group in result.groups]
    assert found == [("policy prefill", (1, 2, 1, 1, 1), 2), ("policy decode", (1, 2, 2, 1, 2), 2)]
    assert result.ranks == result.groups[0].ranks
    split = plan(f"slime {ENGINE} 2 --rollout-num-gpus 8 --prefill-num-servers 1")
    assert [(group.name, group.replicas) for group in split.groups] == [("prefill", 1), ("decode", 3)]


EAGER, SYNCHRONOUS = "--enforce-eager", "--no-async-scheduling"


@pytest.mark.parametrize(
    ("flags", "suggested"),
    [
        ("--colocate", (EAGER, SYNCHRONOUS)),
        ("--offload", (EAGER, SYNCHRONOUS)),
        ("--vllm-enable-sleep-mode", (EAGER, SYNCHRONOUS)),
        ("--offload-rollout --no-vllm-enforce-eager", (SYNCHRONOUS,)),
        ("--offload-rollout --vllm-async-scheduling", (EAGER,)),
        ("", ()),
        ("--colocate --no-offload-rollout", ()),
        ("--colocate --debug-rollout-only", ()),
        ("--colocate --vllm-data-parallel-size 1", ()),
    ],
)
def test_vime_suggests_caution_for_dp_with_sleep(flags, suggested):
    result = plan(f"vime {ENGINE} 4 --vllm-data-parallel-size 2 {flags}")
    assert result.suggested_flags == suggested and not {*suggested} & {*result.flags}


SAVED = {
    "crlf and a bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "quoted": lambda text: re.sub(r": (\d+|true|false)\b", r': "\1"', text).encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(save, tmp_path, monkeypatch):
    commands = [RECIPE, f"vllm --config {SERVE}", f"vime --hf-checkpoint {MOE} --vllm-config {GROUPS}"]
    expected = list(map(plan, commands))
    for file in shutil.copytree(ROOT / DATA, tmp_path / DATA).rglob("*.*"):
        file.write_bytes(save(file.read_text()))
    monkeypatch.chdir(tmp_path)
    assert list(map(plan, commands)) == expected


@pytest.mark.parametrize("command", ["vllm --config", "nemo-rl --config", "vime --vllm-config"])
@pytest.mark.parametrize("content", [b"a: [", b"- a", b"a:1", b"7", b"a: \xe9\n", b"a:\n\tb: 1"])
def test_a_damaged_file_is_named(command, content, tmp_path):
    (tmp_path / "damaged.yaml").write_bytes(content)
    with pytest.raises(SettingsError, match=r"damaged\.yaml"):
        plan(f"{command} {tmp_path}/damaged.yaml")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("data_parallel_size", "dp_size", r"dp_size in vllm\[0\].server_groups\[2\].overrides"),
        ("data_parallel_size: 2", "tensor_parallel_size: 2", r"tensor_parallel_size .* must equal"),
        ("num_gpus: 8", "num_gpus: 6", r"\[2\].num_gpus .* multiple"),
        ("num_gpus: 8", "gpus: 8", "'gpus'"),
        ("decode", "Decoder", "worker_type"),
    ],
)
def test_a_wrong_group_is_named(old, new, named, tmp_path):
    (tmp_path / "groups.yaml").write_text(Path(GROUPS).read_text().replace(old, new))
    with pytest.raises(SettingsError, match=named):
        plan(f"vime --vllm-config {tmp_path}/groups.yaml")


def test_the_hub_adds_experts_and_never_fails_or_holds_up_a_plan(monkeypatch):
    hub = types.SimpleNamespace(try_to_load_from_cache=lambda *args, **kwargs: None)
    hub.hf_hub_download = lambda name, file, revision: f"{DATA}/{revision}/{file}"
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert plan("vllm org/model --revision moe -tp 2 -ep").ranks[1].experts == tuple(range(8, 16))
    assert "would not start: -ep needs an MoE model" in notes("vllm org/model --revision dense -tp 2 -ep")
    hub.hf_hub_download = lambda *args, **kwargs: 1 / 0
    assert "could not get its config.json" in notes("vllm org/model")

    released = threading.Event()
    hub.hf_hub_download = lambda *args, **kwargs: released.wait(10) and f"{DENSE}/config.json"
    hub.try_to_load_from_cache = lambda *args, **kwargs: f"{MOE}/config.json"
    monkeypatch.setattr("modelexpress.planning.model._HUB_SECONDS", 0.01)
    assert plan("vllm org/model").ranks[0].experts == tuple(range(16))
    released.set()


def run(command):
    result = CliRunner().invoke(app, ["plan", *shlex.split(command)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("command", ["--json vllm {}", "vllm --json {}", "vllm {} --json", "vllm -- {} --json"])
def test_json(command):
    printed = json.loads(run(command.format(f"{MOE} -tp 2 -dp=2 -ep")))
    assert [printed[axis] for axis in ("tp", "pp", "dp", "pcp", "ep")] == [2, 1, 2, 1, 4]
    assert printed["ranks"][3]["experts"] == [12, 13, 14, 15] and printed["interchangeable"] == []


def test_the_manuals_examples_print_what_it_shows():
    examples = re.findall(
        r"```console\n\$ modelexpress plan (.*?[^\\])\n(.*?)```", Path("docs/plan.md").read_text(), re.S
    )
    assert len(examples) >= 4
    for command, output in examples:
        assert run(command.replace("\\\n", " ")) == output


@pytest.mark.slow
def test_optimised_python_still_refuses_and_no_engine_is_imported():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'vllm', 'sglang', 'transformers', 'numpy']));"
        "from modelexpress.cli.app import main; main()"
    )
    command = [sys.executable, "-O", "-c", script, "plan", "vime", ENGINE, "4", "--vllm-dp", "3"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert (
        result.stderr.startswith(f"modelexpress: {ENGINE} (4) must be a multiple of")
        and "Traceback" not in result.stderr
    )


def test_a_switch_does_not_swallow_the_model():
    assert plan(f"vllm serve --trust-remote-code {MOE} -tp 2 -ep").ranks[0].experts


def test_an_override_under_the_other_prefix_is_refused(tmp_path):
    (tmp_path / "eval.yaml").write_text("generation: {vllm_cfg: {tensor_parallel_size: 4}}")
    with pytest.raises(SettingsError, match="Override the one"):
        plan(f"nemo-rl --config {tmp_path}/eval.yaml {TP}=2")
