"""vime and Ray are not installed. Stand-ins play the parts of them that the updater calls, and the routes of a vLLM
server. The training ranks are processes in a real gloo group, and the servers really pull."""

import json
import socket
import sys
import threading
from argparse import Namespace
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import modelexpress as mx
from modelexpress.engines.refit import driver
from modelexpress.frameworks import slime_refit, vime_refit
from modelexpress.threads import DaemonExecutor
from tests.refit.parties import Rollout, moe
from tests.support.processes import Ranks, RemoteError
from tests.test_docs import blocks

pytestmark = pytest.mark.refit


def small(seed, changed=0.0):
    return moe(seed, changed, hidden=64)


class Exporter:
    def __init__(self, args, model, model_name, quantization_config):
        pass

    def get_hf_weight_chunks(self, megatron_local_weights):
        assert not torch.is_grad_enabled()
        for pair in megatron_local_weights.items():
            dist.barrier()  # The real one gathers each chunk from all ranks.
            yield [pair]


def ray_get(references, *, timeout):
    return [reference() for reference in references]


def engine_at(url):
    def answer():
        if url == "dead":
            raise RuntimeError("the actor died")
        return url

    return SimpleNamespace(get_url=SimpleNamespace(remote=lambda: answer))


class Actor:
    def __init__(self, rank, store, **options):
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=20), 2, rank)
        group = dist.new_group(backend="gloo")
        sys.modules["ray"] = SimpleNamespace(get=ray_get)
        sys.modules["vime.utils.distributed_utils"] = SimpleNamespace(get_gloo_group=lambda: group)
        exporter = "vime.backends.megatron_utils.update_weight.hf_weight_iterator_direct"
        sys.modules[exporter] = SimpleNamespace(HfWeightIteratorDirect=Exporter)
        actor = sys.modules["vime.backends.megatron_utils.actor"] = SimpleNamespace(create_weight_updater=None)
        vime_refit.install(args := Namespace(colocate=False, modelexpress=options, update_weight_start_version=6))
        self.updater = actor.create_weight_updater(
            args, [], lambda: self.weights, model_name="qwen3", quantization_config=None
        )

    def connect(self, *urls):
        layout = dict.fromkeys(["engine_gpu_counts", "engine_gpu_offsets", "engine_parallel_configs"])
        self.updater.connect_rollout_engines([engine_at(url) for url in urls], object(), **layout)

    def disconnect(self):
        self.updater.disconnect_rollout_engines()

    def update(self, seed, changed=0.0, broken_rank=None):
        self.weights = small(seed, changed)
        if dist.get_rank() == broken_rank:
            self.weights["embed"] = self.weights["embed"].to("meta")
        try:
            self.updater.update_weights()
        except mx.RefitError as error:
            return str(error)
        return self.updater.weight_version

    def metrics(self):
        return self.updater.pop_metrics()


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"weight_version": self.server.version}).encode())

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.calls.append(self.path[1:])
        if self.path == "/init_weight_transfer_engine":
            server.info = body["init_info"]
            server.rollout = server.rollout or server.new_rollout(run=server.info["run"])
            server.pulled = server.rollout.pull(server.info["version_id"])
        elif self.path == "/update_weights":
            with server.rollout.receiver.tensors() as tensors:
                Rollout.load(server.rollout, tensors)
        elif self.path == "/finish_weight_update":
            server.version = body["weight_version"]
        elif self.path == "/update_weight_version":
            server.version = body["new_version"]
        self.send_response(500 if self.path.startswith(server.broken) else 200)
        self.end_headers()


@pytest.fixture
def engine(rollout, stack):
    def engine():
        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Routes))
        server.calls, server.rollout, server.new_rollout = [], None, rollout
        server.version, server.broken = "default", ()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    return engine


@pytest.fixture
def actors(registry, spawn, tmp_path):
    def actors(second=(), **options):
        group = Ranks()
        group.ranks = [spawn(Actor, n, tmp_path / "store", **options, **dict(second if n else ())) for n in range(2)]
        return group

    return actors


def test_engines_are_updated_and_may_be_replaced(actors, engine):
    group, first, second = actors().wait(), engine(), engine()
    group.connect(first.url, None)
    assert group.update(1) == [7, 7] and first.version == "7" and first.rollout.holds(small(1))
    steps = "init_weight_transfer_engine pause?mode=keep update_weight_version start_weight_update update_weights"
    steps += " finish_weight_update wake_up?tags=scheduling"
    assert first.calls == steps.split()
    assert all(metrics["perf/mx_publish_time"] > 0 for metrics in group.metrics()) and group.metrics() == [{}, {}]

    group.disconnect()
    assert group.update(2) == [8, 8]
    group.connect(second.url)
    assert group.update(3) == [9, 9] and second.rollout.holds(small(3)) and first.calls == steps.split()


def test_options(actors, engine):
    group, server = actors(run="grpo", deltas=True, optional="visual").wait(), engine()
    group.connect(server.url)
    group.update(1)
    group.update(2, 0.01)
    assert (
        server.info.pop("forms")
        and server.info.pop("token")
        and server.info == {"run": "grpo", "version_id": "8", "optional": "visual"}
    )
    assert server.pulled.delta_bytes > 0 and server.rollout.holds(small(2, 0.01))


def test_a_failure_on_one_rank_reaches_all_and_the_next_update_works(actors, engine):
    group, server = actors().wait(), engine()
    group.connect(server.url, "dead")
    assert group.update(1) == ["training rank 0: unexpected RuntimeError: the actor died"] * 2
    group.connect(server.url)
    assert all(error.startswith("training rank 1: embed is not a dense") for error in group.update(2, 0, 1))
    assert not server.calls
    assert group.update(3) == [9, 9] and server.rollout.holds(small(3))


def test_a_server_whose_pause_fails_is_resumed(engine, trainers):
    (trainer,), server = trainers(1), engine()
    trainer.publish(1, small(1))
    server.broken = "/pause"
    with pytest.raises(mx.RefitError, match=r"pause\?mode=wait: 500 *$"):
        mx.update_vllm(trainer, server.url)
    assert server.calls[-1].startswith("wake_up") and server.version == "default"
    server.broken = "/pause", "/wake_up"
    with pytest.raises(mx.RefitError, match="it stays paused"):
        mx.update_vllm(trainer, server.url)


def test_the_refit_manuals_python_example(engine, monkeypatch):
    """It runs as written, on one rank. The two servers that it names are stand-ins on loopback."""
    (example,), model, update = blocks("docs/refit.md", "python"), torch.nn.Linear(8, 8), mx.update_vllm
    servers = {f"http://rollout-{n}:8000": engine() for n in range(2)}
    monkeypatch.setattr(mx, "update_vllm", lambda trainer, urls: update(trainer, [servers[url].url for url in urls]))
    one_rank = SimpleNamespace(barrier=lambda: None)
    names = {"mx": mx, "torch": torch, "dist": one_rank, "model": model, "steps": 3}
    exec(example, {**names, "train_one_step": lambda: model.weight.data.add_(1)})
    trained = model.state_dict()
    assert all(server.version == "2" and server.rollout.holds(trained) for server in servers.values())


def test_a_bad_setting_on_one_rank_stops_all(actors):
    for rank in actors(second={"transport": "pigeon"}).ranks:
        with pytest.raises(RemoteError, match="training rank 1: transport='pigeon' is invalid"):
            rank.finish()


def test_slimes_hook_replaces_the_class_that_its_actor_names(monkeypatch):
    actor = SimpleNamespace(UpdateWeightFromDistributed=None, UpdateWeightFromTensor=None)
    monkeypatch.setitem(sys.modules, "slime.backends.megatron_utils.actor", actor)
    with pytest.raises(mx.ModelExpressError, match="Leave out --colocate"):
        slime_refit.install(Namespace(colocate=True))
    slime_refit.install(Namespace(colocate=False))
    assert callable(actor.UpdateWeightFromDistributed) and actor.UpdateWeightFromTensor is None


@pytest.mark.parametrize(("option", "value"), [("update_weight_transport", "disk"), ("megatron_to_hf_mode", "bridge")])
def test_a_flag_that_would_go_round_the_updater_or_rename_its_weights_is_refused(option, value):
    with pytest.raises(mx.ModelExpressError, match=f"Leave out --{option.replace('_', '-')}"):
        vime_refit.install(Namespace(colocate=False, **{option: value}))


def test_a_server_that_shuts_down_with_our_request_unanswered_is_not_waited_for(trainers, stack, monkeypatch):
    monkeypatch.setattr(driver, "_LOOK_SECONDS", 0.05)
    (trainer,), listener = trainers(1), stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    trainer.publish(1, small(1))
    job = DaemonExecutor().submit(mx.update_vllm, trainer, f"127.0.0.1:{listener.getsockname()[1]}")
    stack.enter_context(listener.accept()[0])
    listener.close()
    assert "the server has shut down" in str(job.exception(30))
