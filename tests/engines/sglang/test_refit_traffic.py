"""Refits of SGLang servers that are busy with requests, or have kept the results of some."""

import contextlib
import functools
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import modelexpress as mx
from tests.engines.sglang.ranks import DP_ATTENTION, PEERS
from tests.engines.sglang.test_refit import refit, update
from tests.engines.vllm.training import publish
from tests.support.processes import wait_until

pytestmark = [pytest.mark.sglang, pytest.mark.refit]


def fail_while(path):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    def postprocess(model, device, original=DefaultModelLoader.postprocess_weights):
        if os.path.exists(path):
            raise MemoryError("out of memory")
        original(model, device)

    DefaultModelLoader.postprocess_weights = staticmethod(postprocess)


def linger_after_each_answer():
    """The update then always reaches the scheduler before it has let go of the request that it has just answered."""
    from sglang.srt.managers.scheduler import Scheduler

    def process(scheduler, batch, result, original=Scheduler.process_batch_result):
        original(scheduler, batch, result)
        for request in batch.reqs:
            if request.finished() or request.rid == "slow":
                print(f"lingering after {request.rid}", flush=True)
                time.sleep(0.3)

    Scheduler.process_batch_result = process


@pytest.mark.parametrize(
    "flags", [pytest.param([], id="one-rank"), pytest.param(DP_ATTENTION, id="dp-attention", marks=pytest.mark.sweep)]
)
def test_an_update_waits_for_the_scheduler_to_fall_idle(flags, checkpoint, trainers, serve):
    server, group = serve(checkpoint("moe"), *PEERS, *flags, before=linger_after_each_answer), trainers(1)
    for version, pause in enumerate(["wait", "abort", "keep"]):
        publish(group, version, checkpoint("moe", 2))
        with kept_busy(server):
            update(group[0], server.url, pause=pause)
        assert server.version == str(version)

    publish(group, 3, checkpoint("moe"))
    with ThreadPoolExecutor() as pool:
        sampling = {"max_new_tokens": 200, "ignore_eos": True}
        pool.submit(server.post, "/generate", input_ids=[5], sampling_params=sampling, rid="slow")
        wait_until(lambda: "lingering after slow" in server.log)
        server.post("/pause_generation", mode="in_place")
        with pytest.raises(mx.RefitError, match="requests are still running"):
            update(group[0], server.url)
        assert server.version == "2"
        server.kill()


@contextlib.contextmanager
def kept_busy(server):
    """Yields two clients, whose results are the answers that they got."""
    done = threading.Event()

    def keep_asking():
        return [server.answers() for _ in itertools.takewhile(lambda _: not done.is_set(), range(1000))]

    with ThreadPoolExecutor() as pool:
        try:
            yield [pool.submit(keep_asking) for _ in range(2)]
        finally:
            done.set()


def test_failures_leave_one_whole_version_or_a_server_that_says_so(checkpoint, trainers, serve, tmp_path):
    server = serve(checkpoint("moe"), *PEERS, before=functools.partial(fail_while, tmp_path / "failing"))
    first, group = server.answers(), trainers(1)
    for lacking, parameter in [("0.mlp.experts.3.up_proj", "w13_weight"), ("1.self_attn.k_proj", "qkv_proj")]:
        publish(group, 1, checkpoint("moe", 2), leave_out=[f"model.layers.{lacking}.weight"])
        with pytest.raises(mx.RefitError, match=f"no server has changed.* does not fill [^ ]*{parameter}"):
            update(group[0], server.url)
    assert (server.version, server.answers()) == ("default", first) and len(mx.MxClient().list_sources().instances) == 2

    (tmp_path / "failing").touch()
    publish(group, 2, checkpoint("moe", 2))
    with kept_busy(server) as clients:
        with pytest.raises(mx.RefitError, match=r"out of memory.*stays paused"):
            update(group[0], server.url)
        assert server.version == "incomplete"
        (tmp_path / "failing").unlink()
        publish(group, 3, checkpoint("moe"))
        update(group[0], server.url)
    tokens = lambda answers: [ids for ids, _ in answers]  # noqa: E731  Logprobs vary with a request's batch.
    assert all(client.result() and all(tokens(each) == tokens(first) for each in client.result()) for client in clients)
    assert (server.version, server.answers()) == ("3", first)


def be_busy_until_the_update():
    """A grammar is not ready before the update arrives. Nor is a write to the host, which on a CPU is a stand-in."""
    from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend as Backend
    from sglang.srt.managers.scheduler import Scheduler

    is_paused, writes = threading.Event(), []

    def pause(scheduler, request, original=Scheduler.pause_generation):
        original(scheduler, request)
        writes.append("in flight")
        is_paused.set()

    def compile_late(backend, pattern, original=Backend.dispatch_regex):
        print("compiling a grammar", flush=True)
        is_paused.wait(120)
        return original(backend, pattern)

    def is_idle(scheduler, *args, original=Scheduler.is_fully_idle, **kwargs):
        return not writes and original(scheduler, *args, **kwargs)

    Scheduler.pause_generation, Scheduler.is_fully_idle, Backend.dispatch_regex = pause, is_idle, compile_late
    Scheduler._process_hicache_events = lambda *args, **kwargs: writes.clear()


def test_work_that_a_paused_scheduler_leaves_undone_does_not_stop_an_update(checkpoint, trainers, serve):
    server, group = serve(checkpoint("dense"), *PEERS, before=be_busy_until_the_update), trainers(1)
    publish(group, 1, checkpoint("dense", 2))
    with ThreadPoolExecutor() as pool:
        request = pool.submit(server.post, "/generate", input_ids=[5], sampling_params={"regex": "abc"})
        wait_until(lambda: "compiling a grammar" in server.log or request.done())
        update(group[0], server.url, pause="keep")
        assert (server.version, request.result()["text"]) == ("1", "abc")


def embed_an_image(rank):
    from sglang.srt.managers import mm_schedule

    mm_schedule.init_mm_embedding_cache(1000)
    mm_schedule.embedding_cache.set(7, mm_schedule.EmbeddingResult(embedding=torch.ones(2, 2)))
    return embedded_images(rank)


def embedded_images(rank):
    from sglang.srt.managers import mm_schedule

    return len(mm_schedule.embedding_cache)


def change_setting(rank, **setting):
    from sglang.srt.runtime_context import get_context

    get_context().override("test", **setting)


def test_results_of_the_old_weights_are_dropped_or_the_update_is_refused(checkpoint, trainers, start):
    replica = start(checkpoint("dense"), peers=False)
    publish(trainers(1), 1, checkpoint("dense", 2))
    assert replica.run(embed_an_image) == [1]
    assert replica.run(refit, "1") == [""] and replica.run(embedded_images) == [0]

    replica.run(functools.partial(change_setting, hicache_storage_backend="file"))
    assert "with --hicache-storage-backend, requests would go on using" in replica.run(refit, "1")[0]


def test_several_tokenizer_workers_are_refused(checkpoint, trainers, start):
    publish(trainers(1), 1, checkpoint("dense", 2))
    replica = start(checkpoint("dense"), "--tokenizer-worker-num", 2, peers=False)
    assert "takes no refits with --tokenizer-worker-num" in replica.run(refit, "1")[0]
