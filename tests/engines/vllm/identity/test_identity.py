"""Identities from vLLM's real configs."""

import dataclasses
import json
import types
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tests.engines.vllm.preload  # noqa: F401  # isort: skip
from vllm import envs
from vllm.config import ParallelConfig
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map

from modelexpress.engines.vllm.identity import command, fields
from modelexpress.engines.vllm.identity.derive import parallel_topology
from modelexpress.errors import IdentityError, SettingsError
from modelexpress.identity.family import family_of
from modelexpress.identity.source import SourceIdentity
from tests.engines.vllm.checkpoints import make, sealed_and_weightless
from tests.engines.vllm.identity.known_settings import installed_settings
from tests.support.processes import run_command

pytestmark = pytest.mark.vllm

EP = "--enable-expert-parallel"


@pytest.fixture
def identity_of(config_of):
    return lambda model, *flags: command.resolve(config_of(model, *flags))[0]


@pytest.fixture
def id_of(identity_of):
    return lambda model, *flags: identity_of(model, *flags).mx_source_id


@pytest.mark.parametrize(
    ("flags", "size"),
    [(f"-tp 2 -dp 3 -pp 2 {EP}", 6), ("-tp 2 -dp 3", 1), (EP, 1)],
)
def test_expert_parallel_size(identity_of, checkpoint, flags, size):
    assert identity_of(checkpoint("moe"), *flags.split()).expert_parallel_size == size


def test_prefill_context_parallelism_counts_and_decode_context_parallelism_does_not():
    """A CPU build refuses both in a whole config, so this takes the parallel config alone."""
    sizes = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "distributed_executor_backend": "mp"}
    assert parallel_topology(ParallelConfig(**sizes, prefill_context_parallel_size=2), moe=True).ep == 4
    assert parallel_topology(ParallelConfig(**sizes, decode_context_parallel_size=2), moe=True).ep == 2


def test_decode_context_parallelism_changes_the_id_only_when_it_replicates_queries(config_of, checkpoint):
    config = config_of(checkpoint("mla"), "-tp", "2")
    ids = []
    for size, replicate in [(1, False), (2, False), (1, True), (2, True)]:
        config.parallel_config.decode_context_parallel_size, config.parallel_config.dcp_q_replicate = size, replicate
        ids.append(command.resolve(config)[0].mx_source_id)
    assert ids[0] == ids[1] == ids[2] != ids[3]


ROPE = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}).replace(" ", "")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("-tp 2", f"-tp 2 {EP}"),
        ("", "-dp 2"),
        (f"-tp 2 {EP}", f"-tp 2 {EP} --expert-placement-strategy round_robin"),
        ("", f"--hf-overrides {ROPE}"),
        ("", "--runner pooling"),
        ("", "--kv-cache-dtype fp8"),
        (f"-tp 2 {EP}", f"-dp 2 {EP}"),
        (f"-dp 2 {EP}", f"-dp 2 {EP} --all2all-backend deepep_low_latency"),
        ("", "--dtype float32"),
        ("", "--quantization fp8"),
        ("", "--moe-backend triton"),
        ("", "--enable-lora"),
        ("--cpu-offload-gb 1", "--cpu-offload-gb 2"),
        ("--offload-group-size 2", "--offload-group-size 2 --offload-params experts"),
        ("", '--additional-config {"a":1}'),
        ("", "--ignore-patterns *.bin"),
    ],
)
def test_flags_that_change_bytes_change_the_id(id_of, checkpoint, first, second):
    assert id_of(checkpoint("moe"), *first.split()) != id_of(checkpoint("moe"), *second.split())


def test_two_pipeline_partitions_differ(id_of, tmp_path, monkeypatch):
    model, ids = make("moe", tmp_path / "moe", num_hidden_layers=3), set()
    for partition in ("1,2", "2,1"):
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", partition)
        ids.add(id_of(model, "-pp", "2"))
    assert len(ids) == 2


def test_a_checkpoint_edited_in_place_differs(id_of, tmp_path):
    model = make("moe", tmp_path / "moe")
    before = id_of(model)
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(1_000_001)
        file.write(b"\x7f")
    assert id_of(model) != before


@pytest.mark.parametrize(
    "flags",
    [
        "-dp 2",
        "--max-model-len 64 --max-num-seqs 2 --max-num-batched-tokens 64 --no-enable-prefix-caching",
        "--served-model-name other --seed 7 --port 9 --api-key k --gpu-memory-utilization 0.3 --load-format mx",
    ],
)
def test_dense_dp_and_serving_flags_do_not_change_the_id(id_of, checkpoint, flags):
    assert id_of(checkpoint("dense"), *flags.split()) == id_of(checkpoint("dense"))


def test_another_mount_point_and_a_weightless_copy_have_the_same_id(id_of, checkpoint, tmp_path):
    (tmp_path / "mnt").symlink_to(checkpoint("moe").parent)
    assert id_of(tmp_path / "mnt" / "moe") == id_of(checkpoint("moe"))
    full, bare = sealed_and_weightless(checkpoint("moe"), tmp_path)
    assert id_of(full) == id_of(bare)


def test_a_hub_id_its_branch_its_commit_and_its_snapshot_are_one_model(identity_of):
    from huggingface_hub import snapshot_download

    name = "distilbert/distilgpt2"
    snapshot = snapshot_download(name, allow_patterns=["*.json"])
    commit = snapshot.rpartition("/")[2]
    identity = identity_of(name)
    assert (identity.model_name, identity.revision) == (name, commit)
    assert identity == identity_of(name, "--revision", "main") == identity_of(name, "--revision", commit)
    assert identity == identity_of(snapshot)


def test_the_revision_is_that_of_the_location_that_is_read(identity_of, checkpoint, monkeypatch):
    other = identity_of(checkpoint("dense", 2)).revision
    assert identity_of(checkpoint("dense")).revision != other
    monkeypatch.setenv("MX_MODEL_URI", str(checkpoint("dense", 2)))
    assert identity_of(checkpoint("dense")).revision == other
    monkeypatch.setenv("MX_MODEL_REVISION", "step-9")
    assert identity_of(checkpoint("dense")).revision == "step-9"
    monkeypatch.setenv("MX_STORAGE_FORMAT", "safetensors")
    with pytest.raises(SettingsError, match="would not read"):
        identity_of(checkpoint("dense"))


def test_a_misspelt_storage_format_lists_the_real_ones(identity_of, checkpoint, monkeypatch):
    monkeypatch.setenv("MX_STORAGE_FORMAT", "safetensor")
    with pytest.raises(SettingsError, match=r"name one of .*safetensors"):
        identity_of(checkpoint("dense"))


@pytest.mark.parametrize(("name", "cause"), [("dummy", "never shared"), ("tensorizer", "Set MX_MODEL_REVISION")])
def test_loaders_that_do_not_read_the_checkpoint(identity_of, checkpoint, monkeypatch, name, cause):
    monkeypatch.setenv("MX_STORAGE_FORMAT", name)
    with pytest.raises(IdentityError, match=cause):
        identity_of(checkpoint("dense"))


def test_weights_that_are_reloaded_while_serving_have_no_identity(config_of, checkpoint):
    """Set after validation, since a CPU build refuses these flags."""
    config = config_of(checkpoint("moe"))
    config.parallel_config.enable_fault_tolerance = True
    with pytest.raises(IdentityError, match=r"enable_fault_tolerance .* not shared"):
        command.resolve(config)


def test_settings_that_move_experts_change_the_id_and_not_the_family(config_of, checkpoint):
    config = config_of(checkpoint("moe"))
    parallel, identities = config.parallel_config, [command.resolve(config)[0]]
    for section, name in [
        (parallel, "enable_eplb"),
        (parallel.eplb_config, "num_redundant_experts"),
        (parallel, "enable_elastic_ep"),
    ]:
        setattr(section, name, 2)
        identities.append(command.resolve(config)[0])
    assert len(set(identities)) == 4 and len(set(map(family_of, identities))) == 1


def test_every_field_of_the_parallel_config_is_classified_once():
    classified = fields.VLLM.classified("parallel_config")
    assert len(classified) == len(set(classified))
    assert {field.name for field in dataclasses.fields(ParallelConfig)} - set(classified) == set()


def test_a_missing_field_and_an_old_release_are_errors(config_of, checkpoint, monkeypatch):
    config = config_of(checkpoint("moe"))
    with monkeypatch.context() as patch, pytest.raises(IdentityError, match=r"lacks a field.*enable_expert_parallel"):
        patch.delattr(config.parallel_config, "enable_expert_parallel")
        patch.delattr(ParallelConfig, "enable_expert_parallel")
        command.resolve(config)
    monkeypatch.setattr("vllm.__version__", "0.31.0")
    with pytest.raises(IdentityError, match=r"Use vLLM 0\.32 to 0\.35"):
        command.resolve(config)


def test_a_missing_config_is_an_error(config_of, checkpoint):
    config = config_of(checkpoint("moe"))
    del config.kernel_config
    with pytest.raises(IdentityError, match=r"lacks a field.*kernel_config"):
        command.resolve(config)


def test_every_setting_of_this_release_is_known():
    for path, names in installed_settings().items():
        assert names <= set(fields.VLLM.known[path]), path


@dataclasses.dataclass
class Novel:
    novel_size: int = 1
    novel_port: int = 0


@pytest.mark.parametrize("section", ["parallel_config", "kernel_config", "model_config", ""])
@pytest.mark.parametrize(
    ("values", "splits"),
    [
        ({"novel_size": 2}, True),
        ({"novel_port": 2}, False),
        ({"novel_size": Novel(2, 0)}, True),
        ({"novel_size": object()}, True),
    ],
)
def test_a_new_field_goes_into_the_id_unless_it_is_per_process(
    config_of, checkpoint, monkeypatch, section, values, splits
):
    config = config_of(checkpoint("moe"))
    owner, usual = getattr(config, section, config), command.resolve(config)[0]
    for field in dataclasses.fields(Novel):
        monkeypatch.setitem(type(owner).__dataclass_fields__, field.name, field)
        vars(owner)[field.name] = field.default
    assert command.resolve(config)[0] == usual
    vars(owner).update(values)
    assert (command.resolve(config)[0] != usual) == splits


def test_a_new_variable_goes_into_the_id_and_a_secret_does_not(config_of, checkpoint, monkeypatch):
    config = config_of(checkpoint("moe"))
    for name in ("VLLM_NOVEL_PACKING", "VLLM_NOVEL_API_KEY"):
        monkeypatch.setitem(envs.environment_variables, name, lambda: "on")
        monkeypatch.setenv(name, "on")
    extras = command.resolve(config)[0].extra_parameters
    assert [name for name in extras if "NOVEL" in name] == ["environment.VLLM_NOVEL_PACKING"]


def test_a_new_release_warns_once_and_goes_on(config_of, checkpoint, monkeypatch):
    config, warnings = config_of(checkpoint("moe")), []
    monkeypatch.setattr("modelexpress.engines.identity.builder.log.warning", lambda *parts: warnings.append(parts[1]))
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    assert {command.resolve(config)[0].backend_framework_version for _ in range(2)} == {"0.99.0"}
    assert warnings == ["vLLM 0.99.0 is newer than we have tested."]


def shard_by_vllms_account(parallel, at, moe, experts):
    """The layers, the attention slice, and the experts and their slice, from vLLM's own functions."""
    dense = (at.pp, parallel.pipeline_parallel_size, at.tp, parallel.tensor_parallel_size)
    if not moe:
        return dense
    with mock.patch.multiple(
        moe_config,
        get_dp_group=lambda: types.SimpleNamespace(rank_in_group=at.dp),
        get_pcp_group=lambda: types.SimpleNamespace(rank_in_group=at.pcp),
        get_tensor_model_parallel_rank=lambda: at.tp,
    ):
        sizes = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size, parallel.data_parallel_size
        made = moe_config.FusedMoEParallelConfig.make(*sizes, 1, parallel)
    expert_map = determine_expert_map(made.ep_size, made.ep_rank, experts, parallel.expert_placement_strategy)[1]
    assert made.ep_size == parallel_topology(parallel, moe=True).ep
    return dense, made.tp_rank, made.tp_size, None if expert_map is None else expert_map.tolist()


SIZES = [f"{axis}_parallel_size" for axis in ("tensor", "pipeline", "data", "prefill_context")]
layouts = st.fixed_dictionaries(
    {
        **dict.fromkeys(SIZES, st.integers(1, 3)),
        "enable_expert_parallel": st.booleans(),
        "expert_placement_strategy": st.sampled_from(["linear", "round_robin"]),
    }
)
ONE = {**dict.fromkeys(SIZES, 1), "enable_expert_parallel": False, "expert_placement_strategy": "linear"}


@pytest.mark.parametrize("kind", ["moe", "dense"])
def test_equal_id_and_rank_imply_equal_shards(config_of, checkpoint, kind):
    config = config_of(checkpoint(kind))
    shards = {}

    @given(layouts, st.sampled_from([*SIZES, "enable_expert_parallel", "expert_placement_strategy"]))
    @example({**ONE, "tensor_parallel_size": 2, "enable_expert_parallel": True}, "enable_expert_parallel")
    @example({**ONE, "data_parallel_size": 2}, "data_parallel_size")
    def check(layout, reset):
        # A collision is likeliest between layouts that differ in one setting.
        for settings in (layout, {**layout, reset: ONE[reset]}):
            vars(config.parallel_config).update(settings)
            identity, topology = command.resolve(config)
            for at in topology.positions():
                shard = shard_by_vllms_account(config.parallel_config, at, kind == "moe", experts=29)
                assert shards.setdefault((identity.mx_source_id, topology.worker_rank(at)), shard) == shard

    check()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-tp 0", "--tensor-parallel-size must be 1 or more, not 0"),
        ("--data-parallel-size=-2", "--data-parallel-size must be 1 or more, not -2"),
        ("--prefill-context-parallel-size 0", "--prefill-context-parallel-size must be"),
        ("-tp 3", "divisible"),
        ("--no-such-flag", "unrecognized arguments"),
        ("--load-format dummy", "MX_STORAGE_FORMAT"),
    ],
)
def test_bad_flags_are_explained(config_of, checkpoint, flags, cause):
    with pytest.raises(SettingsError, match=cause):
        config_of(checkpoint("moe"), *flags.split())


@pytest.mark.generates
def test_the_command_prints_json_and_reports_a_damaged_seal(id_of, checkpoint, tmp_path):
    full, _ = sealed_and_weightless(checkpoint("dense"), tmp_path)
    printed = json.loads(run_command("identity", "--json", full, "-tp", "2", "-dp", "2").stdout)
    assert printed["mx_source_id"] == SourceIdentity(**printed["identity"]).mx_source_id == id_of(full, "-tp", "2")
    assert [shard["worker_rank"] for shard in printed["shards"]] == [0, 1, 0, 1]

    (full / "modelexpress.seal.json").write_text("{")
    result = run_command("identity", full)
    assert result.returncode == 1 and "is damaged" in result.stderr and "Traceback" not in result.stderr
