"""Servers that each span two hosts. A host has its own network, processes and shared memory."""

import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.vllm.checkpoints import sealed_and_weightless
from tests.engines.vllm.ranks import PROMPTS
from tests.support.processes import ROOT, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.sweep]

SERVE = (
    "vllm serve {model} --load-format modelexpress --enable-expert-parallel --served-model-name moe "
    "--skip-tokenizer-init --enforce-eager --max-model-len 128 --kv-cache-memory-bytes 8M --gpu-memory-utilization 0.1"
)
NODES = "-tp 2 --nnodes 2 --master-addr {head}"
DP = "-dp 2 --data-parallel-size-local 1 --data-parallel-address {head} --data-parallel-rpc-port 13345"
RAY = "python -m ray.scripts.scripts start --num-gpus 1 --num-cpus 1 --object-store-memory 100000000"
# What runs on the first host and on the second. Under Ray, only the server has our settings.
LAUNCHES = {
    "tp": (f"{{settings}} {SERVE} {NODES}", f"{{settings}} {SERVE} {NODES} --node-rank 1 --headless"),
    "dp": (
        f"{{settings}} {SERVE} {DP} --api-server-count 1",
        f"{{settings}} {SERVE} {DP} --data-parallel-start-rank 1 --headless",
    ),
    "ray": (
        f"{RAY} --head --node-ip-address {{head}} --include-dashboard false --disable-usage-stats; "
        f"{{settings}} {SERVE} -tp 2 --distributed-executor-backend tests.engines.vllm.servers.ray_on_cpu.Executor",
        f"{RAY} --address {{head}}:6379 --node-ip-address $VLLM_HOST_IP --block",
    ),
}


@pytest.fixture
def run_on(stack, tmp_path):
    environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", "RAY_DEDUP_LOGS": "0"}
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    environment["PYTHONPATH"] = f"{ROOT}:{ROOT / '.build/ray'}"
    del environment["VLLM_CPU_KVCACHE_SPACE"], environment["UCX_NET_DEVICES"]

    def run_on(namespace, address, script):
        apart = ["ip", "netns", "exec", namespace, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        own = {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": "eth0", "RAY_TMPDIR": "/dev/shm"}
        with (tmp_path / namespace).open("w") as log:
            command = [*apart, "bash", "-ec", f"mount -t tmpfs tmpfs /dev/shm; {script}"]
            process = subprocess.Popen(command, env=environment | own, stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    return run_on


def answers(namespace):
    options = {"temperature": 0, "max_tokens": 6, "logprobs": 5, "return_tokens_as_token_ids": True}
    body = json.dumps({"model": "moe", "prompt": PROMPTS[1], **options})
    ask = ["curl", "-sS", "--noproxy", "*", "127.0.0.1:8000/v1/completions", "-H", "Content-Type: application/json"]
    answer = subprocess.run(["ip", "netns", "exec", namespace, *ask, "-d", body], capture_output=True, timeout=120)
    return json.loads(answer.stdout)["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_replica_on_two_hosts_loads_from_one_on_two_others(launch, checkpoint, network, run_on, tmp_path):
    token = f"MX_AUTH_TOKEN={secrets.token_hex(32)}"
    settings = f"{token} MX_SERVER_ADDRESS={network.hub_address}:8001"
    run_on(network.hub, network.hub_address, f"{token} modelexpress serve --host 0.0.0.0")

    def start(model):
        """Returns each rank's origin and experts, and the replica's answers."""
        hosts = [network.host(), network.host()]
        (first, head), _ = hosts
        processes = [
            run_on(*host, script.format(model=model, head=head, settings=settings))
            for host, script in zip(hosts, LAUNCHES[launch], strict=True)
        ]

        def log():
            return "".join((tmp_path / namespace).read_text() for namespace, _ in hosts)

        wait_until(lambda: "startup complete" in log() or any(p.poll() is not None for p in processes), 540)
        assert "startup complete" in log(), log()[-6000:]
        return sorted(set(re.findall(r"loaded: origin=(\w+) .* experts=(\S+)", log()))), answers(first)

    (read, expected), (pulled, found) = map(start, sealed_and_weightless(checkpoint("moe"), tmp_path))
    assert read == [("storage", "0-3"), ("storage", "4-7")] and pulled == [("peer", "0-3"), ("peer", "4-7")]
    assert found == expected and len(set(expected)) > 1
