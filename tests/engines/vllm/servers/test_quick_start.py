"""The README's quick start, as it stands, with a network namespace for each host."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.xdist_group("servers")]

SMALL = "--enforce-eager --max-model-len 128 --kv-cache-memory-bytes 8M --gpu-memory-utilization 0.1"
PUBLISH = """
import modelexpress as mx, modelexpress.p2p_pb2
mx.MxClient().publish_metadata(mx.SourceIdentity(model_name="moe"), mx.p2p_pb2.WorkerMetadata(), "stranger")
"""


def test_the_quick_start_on_two_hosts_and_a_third_without_the_token(checkpoint, network, stack, tmp_path):
    once, on_the_registry, on_a_replica = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[
        :3
    ]
    environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    del environment["VLLM_CPU_KVCACHE_SPACE"], environment["UCX_NET_DEVICES"]

    def type_in(namespace, script):
        """Only the placeholders are filled in, and the package is installed already."""
        script = re.sub("^pip install.*", "", script, flags=re.MULTILINE)
        script = script.replace("registry-host", network.hub_address).replace("MODEL", f"{checkpoint('moe')} {SMALL}")
        (home := tmp_path / namespace).mkdir(exist_ok=True)
        # With a process namespace of its own, a host cannot read another's memory.
        apart = ["ip", "netns", "exec", namespace, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                [*apart, "bash", "-ec", script], cwd=home, env=environment, stdout=log, stderr=log
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    def log_of(namespace):
        return (tmp_path / namespace / "log").read_text()

    def loads(namespace, process):
        wait_until(lambda: log_of(namespace).count("loaded: origin=") == 2 or process.poll() is not None, 280)
        return re.findall("loaded: origin=(.*)", log_of(namespace))

    assert type_in(network.hub, once).wait(60) == 0
    type_in(network.hub, on_the_registry)
    wait_until(lambda: "listening" in log_of(network.hub), 60)
    for origin in ("storage", "peer"):
        namespace, _ = network.host()
        shutil.copytree(tmp_path / network.hub, tmp_path / namespace)
        lines = loads(namespace, type_in(namespace, on_a_replica))
        assert [line.split()[0] for line in lines] == [origin] * 2, log_of(namespace)

    stranger, _ = network.host()
    without_token = re.sub("^export MX_AUTH.*", "", on_a_replica, flags=re.MULTILINE)
    lines = loads(stranger, type_in(stranger, without_token))
    assert len(lines) == 2 and all(re.match("storage .*the token is missing or wrong", line) for line in lines)
    stranger, _ = network.host()
    publish = f"MX_SERVER_ADDRESS=registry-host:8001 python -c '{PUBLISH}'"
    assert type_in(stranger, publish).wait(60) == 1 and "the token is missing or wrong" in log_of(stranger)
