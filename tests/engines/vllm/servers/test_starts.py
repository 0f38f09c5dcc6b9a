"""The starts that have no running peer, or no Hub: a restart, a scale from zero, and only a model's name."""

import contextlib
import functools
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from modelexpress.cli.verify.replica import Replica
from tests.engines.vllm.checkpoints import sealed_and_weightless
from tests.engines.vllm.compiling import Compiling, host
from tests.engines.vllm.load.test_generation import TP2_EP, origins
from tests.engines.vllm.servers.test_verify import SERVE, SMALL
from tests.support.hub import REPO, serving
from tests.support.processes import finish_all, free_port, wait_until
from tests.support.workers import held

pytestmark = [pytest.mark.vllm, pytest.mark.generates]


def use_cache(folder):
    """The Hub's client has read its settings before the fork."""
    from huggingface_hub import constants

    constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"] = str(folder)
    constants.HF_HUB_OFFLINE = True


def test_a_replica_and_its_holder_are_both_killed_and_only_the_name_is_left(checkpoint, start, start_holder, tmp_path):
    """vLLM learns from the weight files' headers that this model's head is not tied, though its config says so."""
    with serving(checkpoint("falsely-tied")) as download:
        download(cache_dir=tmp_path / "first")
    holder, first = start_holder(REPO), start(REPO, before=functools.partial(use_cache, tmp_path / "first"))
    expected = first.answers()
    wait_until(lambda: len(held()) == 2)
    first.kill(), holder.kill(), shutil.rmtree(tmp_path / "first")
    start_holder(REPO)
    second = start(REPO, before=functools.partial(use_cache, tmp_path / "second"))
    assert "origin=peer" in (line := second.load_lines()[0][0]) and "transport=file" in line
    assert second.answers() == expected


@pytest.mark.sweep
def test_a_holder_serves_each_rank_and_another_layout(checkpoint, start, start_holder, tmp_path):
    full, bare = sealed_and_weightless(checkpoint("moe"), tmp_path)
    start_holder(full)
    dp2_ep = {"data_parallel_size": 2, "enable_expert_parallel": True}
    source = start(full, **dp2_ep)
    expected = source.answers()
    wait_until(lambda: len(held()) == 2)
    source.kill()
    target = start(bare, **dp2_ep)
    assert (origins(target), target.answers()) == ([["peer"]] * 2, expected)
    target.kill()
    for layout in ({}, TP2_EP):
        other = start(bare, **layout)
        assert all("transport=file" in lines[0] for lines in other.load_lines())
        assert other.answers() == start(full, load_format="auto", **layout).answers()
        other.kill()


@pytest.mark.sweep
@pytest.mark.compile_cache
@pytest.mark.timeout(1800)
def test_four_cold_replicas_read_storage_once_and_compile_once(checkpoint, registry, start, tmp_path):
    fleet = [start(checkpoint("dense"), Compiling, wait=False, env=host(tmp_path / str(n))) for n in range(4)]
    accounts = finish_all([replica.ranks[0].begin("account") for replica in fleet], 1700)
    assert sorted(origins(replica)[0][0] for replica in fleet) == ["peer", "peer", "peer", "storage"]
    assert sorted((account["compiled"], bool(account["compiler runs"])) for account in accounts) == [
        *[(0, False)] * 3,
        (1, True),
    ]
    assert all(replica.answers() == fleet[0].answers() for replica in fleet)


def make_adapter(model, folder):
    hidden = json.loads((model / "config.json").read_text())["hidden_size"]
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 64, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    inner = json.loads((model / "config.json").read_text())["intermediate_size"]
    layer, generator = "base_model.model.model.layers.0.mlp.down_proj", torch.Generator().manual_seed(1)
    shapes = {"lora_A": (8, inner), "lora_B": (hidden, 8)}
    tensors = {f"{layer}.{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.sweep
@pytest.mark.xdist_group("servers")
def test_a_server_that_cannot_reach_the_hub_gets_its_files_and_an_adapter_from_a_peer(
    checkpoint, registry, stack, tmp_path
):
    with serving(checkpoint("dense")) as download:
        download(cache_dir=tmp_path / "source")

    def serve(name, *flags, **variables):
        variables |= {"HF_HUB_CACHE": str(tmp_path / name), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
        environment = {**os.environ, **SERVE, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", **variables}
        server = Replica([REPO, *SMALL, "--enable-lora", *flags], environment, tmp_path / f"{name}.log", "")
        stack.enter_context(contextlib.closing(server)).wait_until_ready(280, lambda: None)
        return server

    def logprobs(server, model):
        body = {"model": model, "prompt": "hello", "max_tokens": 6, "temperature": 0, "logprobs": 1}
        return server.request("/v1/completions", body | {"cache_salt": model.replace("/", "-")})["choices"][0][
            "logprobs"
        ]

    adapter = make_adapter(checkpoint("dense"), tmp_path / "adapter")
    source = serve("source", "--lora-modules", f"sql={adapter}", HF_HUB_OFFLINE="1")
    expected = [logprobs(source, model) for model in (REPO, "sql")]
    shutil.rmtree(adapter)
    target = serve("target", MX_REQUIRE_PEERS="1")
    assert [logprobs(target, model) for model in (REPO, "sql")] == expected
    assert expected[0] != expected[1]
    with pytest.raises(Exception, match="`unknown` does not exist"):
        logprobs(target, "unknown")
