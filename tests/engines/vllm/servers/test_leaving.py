"""A real `vllm serve`, with its default of no time to shut down, stops while a replica pulls from it."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest

from modelexpress.cli.verify.replica import Replica
from tests.engines.leaving import READER, stop_in_mid_pull
from tests.engines.vllm.checkpoints import make
from tests.support.processes import MODELEXPRESS, ROOT, run_command, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.xdist_group("servers")]

SMALL = ["--enforce-eager", "--max-model-len=128", "--kv-cache-memory-bytes=8M", "--gpu-memory-utilization=0.1"]
TP2, DP2 = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}
SWEEP = pytest.mark.sweep


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has 20 MB, so a rank has enough pieces to be in the middle of."""
    return make("moe", tmp_path_factory.mktemp("checkpoint") / "moe", moe_intermediate_size=768)


@pytest.fixture
def serve(model, registry, stack, tmp_path):
    def serve(options, **settings):
        environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", "PYTHONPATH": str(ROOT), **settings}
        del environment["VLLM_CPU_KVCACHE_SPACE"]
        flags = [f"--{name}={value}" for name, value in options.items()]
        server = Replica([str(model), *SMALL, *flags], environment, tmp_path / "log", "")
        return stack.enter_context(contextlib.closing(server))

    return serve


@pytest.fixture
def slow_source(serve):
    def slow_source(options, **settings):
        """A pull takes 12 s, and vLLM itself kills a worker within 9 s on every path."""
        rate = 800_000 if options else 1_600_000
        server = serve(options, MX_MAX_UPLOAD_RATE=str(rate), MX_DRAIN_TIMEOUT="120", **settings)
        server.wait_until_ready(400, lambda: None)
        return server

    return slow_source


def test_no_other_process_gets_the_port_of_a_server_that_is_starting(serve):
    port = int(serve({}).url.rpartition(":")[2])
    with socket.socket() as other, pytest.raises(OSError, match="already in use"):
        other.bind(("127.0.0.1", port))


@pytest.mark.parametrize(
    ("options", "send"),
    [
        ({}, os.kill),
        pytest.param(TP2, os.kill, marks=SWEEP),
        pytest.param(TP2, os.killpg, marks=SWEEP),
        pytest.param(DP2, os.kill, marks=SWEEP),
    ],
    ids=["one rank", "tp2", "tp2, the whole process group", "dp2"],
)
def test_sigterm_unlists_a_server_and_lets_its_reader_finish(options, send, model, slow_source, start):
    source = slow_source(options, MX_DRAIN_TIMOUT="1")
    reader = start(model, wait=False, env=READER, **options)
    stop_in_mid_pull(reader, lambda: send(source.process.pid, signal.SIGTERM))
    assert source.process.wait(60) == 0
    log = source.log.read_text()
    assert "stopping: taking no new readers" in log and "readers did not finish" not in log
    assert any("WARNING" in line and "MX_DRAIN_TIMOUT is not a setting" in line for line in log.splitlines())


def test_drain_lets_the_reader_finish_and_the_server_goes_on_answering(model, slow_source, start, stack):
    source, draining = slow_source(TP2), []

    def drain():
        command = [*MODELEXPRESS, "drain", "--timeout=120", f"--pid={source.process.pid}"]
        draining.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))

    stop_in_mid_pull(start(model, wait=False, env=READER, **TP2), drain)
    assert draining[0].communicate(timeout=30)[0] == "drained 2 worker(s)\n"
    # A second name for the one server shows that `verify` speaks the real API.
    result = run_command("verify", source.url, "--against", source.url.replace("127.0.0.1", "localhost"))
    assert result.returncode == 0 and "PASSED: 64 tokens" in result.stdout, result.stdout + result.stderr


@SWEEP
def test_the_log_names_the_limit_before_it_ends_a_start_with_several_api_servers(model, serve, start):
    start(model, env={"MX_MAX_UPLOAD_RATE": "100kB/s"})
    server = serve({"api-server-count": 2}, VLLM_ENGINE_READY_TIMEOUT_S="90")
    wait_until(lambda: "Timed out waiting for engine core" in server.log.read_text(), 300)
    assert "Raise VLLM_ENGINE_READY_TIMEOUT_S" in server.log.read_text().partition("Timed out waiting")[0]
