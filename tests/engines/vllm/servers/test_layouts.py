"""A `vllm serve` with no weight files starts from one of another layout."""

import contextlib
import os
import re

import pytest

from modelexpress.cli.verify.answers import ask, served_models
from modelexpress.cli.verify.replica import Replica
from tests.engines.vllm.checkpoints import sealed_and_weightless
from tests.engines.vllm.servers.test_verify import SERVE, SMALL
from tests.support.processes import ROOT

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.sweep]

DP2_EP, TP2_EP = "-dp 2 -ep", "-tp 2 -ep"
STAGES = "--worker-extension-cls tests.engines.vllm.servers.eager_stages.Extension"


@pytest.mark.parametrize(
    ("kind", "source", "target"),
    [
        ("moe", DP2_EP, ""),
        ("moe", "", DP2_EP),
        ("moe", f"-pp 2 {STAGES}", f"{DP2_EP} {STAGES}"),
        ("moe", TP2_EP, DP2_EP),
        ("dense", "", "-tp 2"),
        ("dense", "-tp 2", ""),
        ("mla", TP2_EP, f"{TP2_EP} --expert-placement-strategy round_robin"),
    ],
)
@pytest.mark.timeout(1200)
def test_it_gives_the_logprobs_of_vllms_own_loader(kind, source, target, checkpoint, registry, stack, tmp_path):
    full, bare = sealed_and_weightless(checkpoint(kind), tmp_path)

    def start(name, folder, flags, **settings):
        arguments = [str(folder), *SMALL, "--gpu-memory-utilization", "0.1", *flags.split()]
        environment = {**os.environ, **SERVE, "PYTHONPATH": str(ROOT), **settings}
        return stack.enter_context(contextlib.closing(Replica(arguments, environment, tmp_path / name, "")))

    def ready(server):
        server.wait_until_ready(600, lambda: None)
        return server

    def answers(server):
        return ask(ready(server), served_models(server)[0], range(2 if "-dp" in target else 1))

    # With no registry, our loader only calls vLLM's.
    serving, plain = start("source", full, source), start("plain", full, target, MX_SERVER_ADDRESS="")
    expected = answers(plain)
    plain.close()
    ready(serving)
    assert answers(copy := start("target", bare, target)) == expected and expected.logprobs
    assert set(re.findall(r" origin=(\w+)", copy.log.read_text())) == {"peer"}
