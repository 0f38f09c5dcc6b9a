"""Failed updates over HTTP and vLLM's own executor, where a worker's error must not be left for a later call to find.

The tests share one server. Each starts by updating it, which also shows that it has recovered from the last.
"""

import contextlib
import os
import signal
import types

import pytest
import torch
import transformers

import modelexpress as mx
from examples.refit import run, train
from modelexpress.cli.verify.replica import Replica
from modelexpress.engines.vllm.refit import driver
from tests.engines.vllm.training import publish
from tests.support.processes import ROOT, RegistryProcess

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.refit, pytest.mark.xdist_group("servers")]


@pytest.fixture(scope="module")
def started(checkpoint, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        stack.callback((registry := RegistryProcess()).kill)
        sabotage = "--worker-extension-cls=tests.engines.vllm.training.Sabotage"
        settings = {"MX_SERVER_ADDRESS": registry.address, "MX_STALL_TIMEOUT": "3", "VLLM_SERVER_DEV_MODE": "1"}
        environment, log = {**os.environ, **settings, "PYTHONPATH": str(ROOT)}, tmp_path_factory.mktemp("vllm") / "log"
        replica = Replica([str(checkpoint("moe")), "-tp=2", sabotage, *run.FLAGS], environment, log, "")
        run.ready(stack.enter_context(contextlib.closing(replica)))
        yield types.SimpleNamespace(replica=replica, registry=registry.address, answers=train.answers(replica.url))


class Server:
    def __init__(self, started):
        self.url, self.request, self._first_answers = started.replica.url, started.replica.request, started.answers

    def state(self):
        return self.request("/weight_info")["weight_version"], self.request("/is_paused")["is_paused"]

    def answers_as_its_checkpoint(self):
        return train.answers(self.url) == self._first_answers


@pytest.fixture
def trainer(started, monkeypatch):
    monkeypatch.setenv("MX_SERVER_ADDRESS", started.registry)
    with mx.Trainer("run") as trainer:
        yield trainer


@pytest.fixture
def server(started, trainer, checkpoint):
    """It is at version 1, which has the weights of its checkpoint."""
    server = Server(started)
    publish([trainer], 1, checkpoint("moe"))
    mx.update_vllm(trainer, server.url)
    assert server.state() == ("1", False) and server.answers_as_its_checkpoint()
    return server


def test_a_version_that_lacks_a_tensor_changes_nothing(server, trainer, checkpoint):
    publish([trainer], 2, checkpoint("moe", 2), leave_out=["model.norm.weight"])
    with pytest.raises(mx.RefitError, match=r"no server has changed its weights.*does not fill model.norm.weight"):
        mx.update_vllm(trainer, server.url)
    assert server.state() == ("1", False) and server.answers_as_its_checkpoint()


def test_an_update_to_an_unknown_version_changes_nothing(server):
    server.request("/start_weight_update", {})
    with pytest.raises(mx.ModelExpressError, match="version 9 of run is not available"):
        server.request("/update_weights", {"update_info": {"version_id": 9}})
    assert server.state() == ("1", False) and server.answers_as_its_checkpoint()


def test_a_server_that_cannot_pull_once_it_is_paused_goes_on_at_its_old_version(server):
    with pytest.raises(mx.RefitError, match="version 9 of run is not available") as failure:
        driver._Server(server.url, "", 60).install("9", "wait")
    assert "stays paused" not in str(failure.value)
    assert server.state() == ("1", False) and server.answers_as_its_checkpoint()


def test_a_wrapped_model_with_other_tensors_and_a_clients_address(server, trainer, checkpoint):
    """Transformers fuses the experts, so these are other tensors than the last version's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("moe", 2))
    trainer.publish(2, torch.compile(model).state_dict())
    mx.update_vllm(trainer, [f"{server.url}/v1"])
    assert server.state() == ("2", False) and not server.answers_as_its_checkpoint()


def test_one_bad_url_changes_no_server(server, trainer, checkpoint):
    publish([trainer], 2, checkpoint("moe", 2))
    with pytest.raises(mx.RefitError, match=r"no server has changed its weights.*no such route; give the address"):
        mx.update_vllm(trainer, [server.url, f"{server.url}/elsewhere"])
    assert server.state() == ("1", False) and server.answers_as_its_checkpoint()


def test_a_failed_install_stays_paused_until_the_next_update(server, trainer, checkpoint):
    publish([trainer], 2, checkpoint("moe"))
    server.request("/collective_rpc", {"method": "fail_the_next_install_on_rank_0"})
    with pytest.raises(mx.RefitError, match=r"install of version 2 of run failed.*out of memory.*stays paused"):
        mx.update_vllm(trainer, server.url)
    assert server.state() == ("incomplete", True)
    mx.update_vllm(trainer, server.url)
    assert server.state() == ("2", False) and server.answers_as_its_checkpoint()


def test_a_sleeping_server_installs_once_its_weights_are_awake(server, trainer, checkpoint):
    """On a CPU the memory stays, but the engine and its workers go through the same states."""
    server.request("/sleep?level=1", {})
    publish([trainer], 2, checkpoint("moe", 2))
    with pytest.raises(mx.RefitError, match="weights are asleep"):
        mx.update_vllm(trainer, server.url)
    assert server.state() == ("1", True)
    server.request("/wake_up?tags=weights", {})
    mx.update_vllm(trainer, server.url)
    assert server.state() == ("2", True)
    server.request("/wake_up?tags=kv_cache", {})
    assert server.state() == ("2", False) and not server.answers_as_its_checkpoint()


class DyingDriver:
    """It is killed once the weights have changed, before it can finish the update."""

    def __init__(self, url, version):
        self.server, self.version = driver._Server(url, "", 60), version

    def install(self):
        post = self.server.post
        self.server.post = lambda route, **body: (
            os.kill(os.getpid(), signal.SIGKILL) if route == "finish_weight_update" else post(route, **body)
        )
        self.server.install(self.version, "wait")


def test_a_restarted_trainer_repairs_what_a_dead_driver_left(server, trainer, checkpoint, spawn):
    publish([trainer], 2, checkpoint("moe", 2))
    dying = spawn(DyingDriver, server.url, "2")
    dying.begin("install").process.join(60)
    assert dying.process.exitcode == -signal.SIGKILL and server.state() == ("incomplete", True)
    trainer.close()
    with mx.Trainer("run", 0, 2) as first, mx.Trainer("run", 1, 2) as second:
        publish([first, second], 3, checkpoint("moe"))
        mx.update_vllm(first, server.url)
    assert server.state() == ("3", False) and server.answers_as_its_checkpoint()


def test_a_reload_from_another_path_is_not_reported_as_the_version(server, checkpoint):
    other = {"weights_path": str(checkpoint("moe", 2))}
    server.request("/collective_rpc", {"method": "reload_weights", "kwargs": other})
    assert server.state() == ("default", False)


def test_a_deep_sleep_is_not_reported_as_the_version(server):
    server.request("/sleep?level=2", {})
    server.request("/wake_up", {})
    assert server.state() == ("incomplete", False)
