"""The trainer's interface of NVIDIA's package, called as its users call it."""

import ast
import dataclasses
import inspect

import pytest
import torch

import modelexpress_rl as rl
from modelexpress_rl.train.engines.megatron import MegatronTensorSpec
from tests.support.processes import ROOT

pytestmark = pytest.mark.refit


@pytest.fixture
def clients(registry, stack):
    def clients(**config):
        trainer = rl.ModelExpressTrainerClient.initialize(rl.ModelExpressTrainerConfig(model_name="run", **config))
        control = rl.ModelExpressControlClient.connect(server_url=trainer.server_url)
        return stack.enter_context(trainer), stack.enter_context(control)

    return clients


def everything(name, tensor):
    return tensor


def test_a_bound_state_dict_becomes_ready_and_reaches_a_rollout(clients, rollout):
    trainer, control = clients(engine_context=rl.FSDPTrainerContext())
    weights, reader = (
        {"matrix": torch.randn(4, 4), "bias": torch.randn(4), "mlp.gate.weight": torch.randn(4, 4)},
        rollout(everything),
    )
    request = {"model_name": "run", "payload_format": rl.WeightPayloadFormat.FULL_TENSOR}
    request["expected_source_slots"] = [trainer.bind_tensors(weights)]
    for step in "12":
        version = control.create_weight_version(idempotency_key=step, **request)
        assert control.create_weight_version(idempotency_key=step, **request) == version
        assert control.get_weight_version(version.version_id).state is rl.WeightVersionState.STAGING
        weights["matrix"] += 1
        trainer.publish_version(version=version.ref)
        assert control.get_weight_version(version.version_id).state is rl.WeightVersionState.READY
        reader.update(version.version_id)
        assert reader.holds({**weights, "matrix": weights["matrix"].bfloat16()})
        trainer.release_version(version=control.delete_weight_version(version.version_id).ref)


@pytest.mark.parametrize(
    "heads", [{"num_heads": 4, "num_kv_heads": 2}, {"num_heads_local": 2, "num_kv_heads_local": 1}]
)
def test_fused_megatron_shards_become_the_checkpoints_tensors(heads, clients, rollout):
    whole = {name: torch.randn(rows, 3) for name, rows in {"q": 8, "k": 4, "v": 4, "gate": 6, "up": 6, "o": 2}.items()}
    specs = []
    for rank in range(2):
        for names, extras in [(("q", "k", "v"), {"head_dim": 2, **heads}), (("gate", "up"), {}), (("o",), {})]:
            shard = torch.cat([whole[name].chunk(2)[rank] for name in names])
            place = (2 * len(shard), 3), "SHARD", 0, (rank * len(shard), (rank + 1) * len(shard))
            specs.append(
                MegatronTensorSpec("", shard, "", names, *place, {"gated_mlp_order": "gate_then_up", **extras})
            )
    trainer, _ = clients(engine_context=rl.MegatronTrainerContext())
    trainer.stage_shard(version=rl.WeightVersionRef("1"), tensors=specs).publish()
    (reader := rollout(everything)).update(1)
    assert reader.holds(whole)


def definitions(path):
    return {node.name: node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)}


def test_we_take_every_field_and_keyword_that_its_trainer_classes_do():
    theirs = {}
    for path in ("control", "version", "object_storage", "train/client", "train/context", "train/adapter"):
        theirs |= definitions(ROOT / f".build/upstream/modelexpress_rl/{path}.py")
    for name in rl.__all__:
        ours = getattr(rl, name)
        for node in theirs[name].body:
            if isinstance(node, ast.AnnAssign):
                assert node.target.id in [field.name for field in dataclasses.fields(ours)], name
            elif isinstance(node, ast.Assign):
                assert hasattr(ours, node.targets[0].id), name
            elif (
                isinstance(node, ast.FunctionDef) and node.name[0] != "_" and node.name not in ("ref", "source_slot_id")
            ):
                taken = inspect.signature(getattr(ours, node.name)).parameters
                assert {each.arg for each in [*node.args.args[1:], *node.args.kwonlyargs]} <= set(taken), node.name
