"""The identity, from SGLang's own parser and its own resolution of settings."""

import pytest
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig

from modelexpress.engines.sglang import fields, identity
from modelexpress.engines.sglang.storage import Storage
from modelexpress.errors import IdentityError
from modelexpress.identity.difference import differences
from tests.engines.sglang.ranks import IS_1_0, attention_dp, publish

pytestmark = pytest.mark.sglang

TP = ["--tp-size", 4]
ATTENTION_DP = [*TP, *attention_dp(2)]


@pytest.fixture
def identity_of(checkpoint):
    def identity_of(*flags, rank=0):
        runtime_context.reset_context()
        _, config = publish(checkpoint("moe"), flags, rank)
        return identity.source_identity(LoadConfig(), config, Storage(LoadConfig(), config, DeviceConfig("cpu")))

    return identity_of


def test_the_sizes_and_the_rank_are_the_real_ones(identity_of):
    found = identity_of("--tp-size", 2, "--pp-size", 2, "--ep-size", 2, rank=3)
    assert (found.tensor_parallel_size, found.pipeline_parallel_size, found.expert_parallel_size) == (2, 2, 2)
    assert identity.worker_rank() == 3 and identity.describe_shard() == "pp 1/2, tp 1/2, moe_ep 1/2"


@pytest.mark.parametrize(
    ("base", "more", "field"),
    [
        ([], TP, "tensor_parallel_size"),
        ([], ["--pp-size", 2], "pipeline_parallel_size"),
        (TP, ["--ep-size", 2], "expert_parallel_size"),
        (TP, attention_dp(2), "attn_dp_size"),
        (TP, ["--attn-cp-size", 2], "attn_cp_size"),
        (ATTENTION_DP, ["--enable-dp-lm-head"], "enable_dp_lm_head"),
        (ATTENTION_DP, ["--moe-dense-tp-size", 1], "moe_dense_tp_size"),
        ([*TP, "--ep-size", 4], ["--moe-a2a-backend", "deepep"], "moe_a2a_backend"),
        (TP, ["--moe-a2a-backend", "deepep"], "expert_parallel_size"),
        ([], ["--moe-runner-backend", "triton"], "moe_runner_backend"),
        ([], ["--disable-shared-experts-fusion"], "disable_shared_experts_fusion"),
        ([], ["--enforce-shared-experts-fusion"], "enforce_shared_experts_fusion"),
        ([], ["--json-model-override-args", '{"rms_norm_eps": 0.1}'], "hf_config"),
        ([], ["--kv-cache-dtype", "bfloat16"], "kv_cache_dtype"),
        ([], ["--dtype", "float16"], "dtype"),
    ],
)
def test_each_setting_changes_the_id(identity_of, base, more, field):
    changed = differences(identity_of(*base), identity_of(*base, *more))
    assert field in [name.removeprefix("extra_parameters.") for name, _, _ in changed]


def test_a_pipeline_partition_changes_the_id(identity_of, monkeypatch):
    even = identity_of("--pp-size", 2)
    monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", "2,0")
    assert identity_of("--pp-size", 2) != even


@pytest.mark.parametrize("flags", [["--dp-size", 2], ["--port", 1234, "--context-length", 64, "--random-seed", 7]])
def test_whole_replicas_and_serving_flags_do_not(identity_of, flags):
    assert identity_of(*TP, *flags) == identity_of(*TP)


@pytest.mark.parametrize("flags", [["--elastic-ep-backend", "mooncake", "--ep-size", 4], ["--cpu-offload-gb", 1]])
def test_weights_that_move_or_live_off_the_device_have_no_identity(identity_of, flags):
    with pytest.raises(IdentityError, match=flags[0][2:].replace("-", "_") + " moves weights"):
        identity_of(*TP, *flags)


@pytest.mark.parametrize("path", ["parallel", "exec.moe"])
def test_every_field_of_the_parallel_settings_is_classified_once(path):
    names = fields.SGLANG.classified(path)
    assert len(names) == len(set(names)) and identity._defaults(path).keys() <= set(names)


def test_every_named_field_exists_in_the_releases_that_it_is_marked_for():
    for section in fields.SGLANG.sections:
        for entry in f"{section.changes_bytes} {section.forbids_sharing}".split():
            name, _, since = entry.partition("@")
            assert (name in identity._defaults(section.path)) == (IS_1_0 or not since), name


def test_a_new_release_and_a_field_that_cannot_be_read_turn_peers_off(identity_of, monkeypatch):
    with monkeypatch.context() as patch:
        declared = identity._defaults
        patch.setattr(identity, "_defaults", lambda path: declared(path) | {"novel_size": 1})
        with pytest.raises(IdentityError, match="novel_size"):
            identity_of()
    monkeypatch.setattr("sglang.__version__", "1.1.0")
    with pytest.raises(IdentityError, match=r"Use SGLang 1\.0"):
        identity_of()
