"""Models as trainers wrap them, and addresses as people have them."""

import httpx
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

import modelexpress as mx
from modelexpress.engines.refit.driver import addresses
from modelexpress.errors import SettingsError

pytestmark = pytest.mark.refit


def model():
    torch.manual_seed(0)
    return nn.ModuleDict({"first": nn.Linear(4, 4), "my_module": nn.Sequential(nn.Linear(4, 4))})


def inside(wrap, module):
    module["my_module"][0] = wrap(module["my_module"][0])
    return module


def compiled(module):
    return torch.compile(module, backend="eager")


def with_value_head(module):
    """Its attributes are named as in TRL's."""
    return nn.ModuleDict({"pretrained_model": module, "v_head": nn.ModuleDict({"summary": nn.Linear(4, 1)})})


def sharded(module):
    return fsdp.FullyShardedDataParallel(module, device_id=torch.device("cpu"))


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
def test_every_wrapper_gives_the_checkpoints_names(group, trainers, rollout):
    (trainer,), reader = trainers(1), rollout(lambda name, tensor: tensor)
    wrapped = [
        compiled(model()),
        DistributedDataParallel(model()),
        compiled(DistributedDataParallel(inside(checkpoint_wrapper, model()))),
        DistributedDataParallel(compiled(inside(compiled, model()))),
        nn.DataParallel(model()),
        AveragedModel(model()),
        DistributedDataParallel(with_value_head(model())),
    ]
    given = [form for each in wrapped for form in (each, each.state_dict(), each.named_parameters())]
    for version, weights in enumerate([*given, sharded(model())]):
        trainer.publish(version, weights)
        reader.update(version)
        assert reader.holds(model().state_dict()) and reader.plans == 1, version


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (lambda: dict(sharded(model()).named_parameters()), "FSDP's flat buffer"),
        (lambda: {"module.first.weight": torch.empty(0)}, "ZeRO-3"),
        (lambda: inside(parametrizations.orthogonal, model()), "computed from"),
        (lambda: inside(lambda layer: prune.identity(layer, "weight"), model()), "computed from"),
        (lambda: {"first.lora_A.default.weight": torch.ones(2, 4)}, "merge_and_unload"),
        (lambda: {"first.lora_A": torch.ones(2, 4)}, "Merge the adapters"),
        (lambda: {"first.lora_b.weight": torch.ones(2, 4)}, "Merge the adapters"),
        (lambda: {"first.lora_right_weight": torch.ones(2, 4)}, "Merge the adapters"),
    ],
)
def test_tensors_that_are_not_the_weights_are_named_and_cost_no_version(weights, cause, group, trainers):
    (trainer,) = trainers(1)
    trainer.publish(1, model())
    with pytest.raises(mx.RefitError, match=cause):
        trainer.publish(2, weights())
    assert trainer.version == "1"


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_codes_are_not_taken_for_weights(dtype, trainers, rollout):
    trainers(1)[0].publish(1, {"first.weight": torch.ones(4, 4).to(dtype)})
    reader = rollout(lambda name, tensor: tensor)
    reader.model["first.weight"] = torch.zeros(4, 4)
    with pytest.raises(mx.RefitError, match="with no scale"):
        reader.update(1)


def test_integers_that_were_cast_with_the_weights_are_refused(trainers, rollout):
    trainers(1)[0].publish(1, {"d2t": torch.tensor([30001]).bfloat16()})
    reader = rollout(lambda name, tensor: tensor)
    reader.model["d2t"] = torch.zeros(1, dtype=torch.int64)
    with pytest.raises(mx.RefitError, match=r"d2t is torch\.bfloat16, which rounds"):
        reader.update(1)


def test_a_checkpoint_may_have_such_names_itself(trainers, rollout):
    (trainer,), reader = trainers(1), rollout(lambda name, tensor: tensor)
    own = {"proj.base_layer.weight": torch.ones(2), "proj.lora_A.vision.weight": torch.ones(2)}
    trainer.publish(1, own)
    reader.update(1)
    trainer.publish(2, odd := {"module.weight": torch.ones(2)}, unwrap=False)
    reader.update(2)
    assert reader.holds(own | odd)


@pytest.mark.parametrize(
    "given",
    [
        "http://host:8000/v1",
        [" http://host:8000/v1/\n", "HTTP://host:8000"],
        ("http://host:8000/v1/chat/completions",),
        "host:8000/v1, host",
        {"http://host:8000/generate"},
        httpx.URL("http://host:8000/v1/"),
        [httpx.URL("http://host:8000/v1/embeddings")],
    ],
)
def test_an_address_is_taken_as_a_client_has_it(given):
    assert addresses(given, 8000) == ["http://host:8000"]


def test_a_prefix_stays_and_what_is_no_address_is_refused():
    assert addresses("https://gateway/a/v1", 8000) == ["https://gateway/a"]
    for bad in ([], "", None, [None], "org/model", "ftp://host", "http://user:key@host"):
        with pytest.raises(SettingsError):
            addresses(bad, 8000)
