"""Nothing is written or served after a close, and a source outlives the memory that it shares."""

import ctypes
import functools
import gc
import logging
import mmap
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import trustme

import modelexpress as mx
from modelexpress.model.watch import MemoryWatch
from modelexpress.p2p_pb2 import SOURCE_STATUS_READY
from modelexpress.registry.client.connection import Connection
from tests.support.hooks import at_the_first_piece
from tests.support.processes import wait_until
from tests.support.servers import certificates
from tests.support.workers import IDENTITY, Worker, random_weights, same


def ready():
    return [ref.worker_id for ref in mx.MxClient().list_sources(None, SOURCE_STATUS_READY).instances]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "nixl"])
@pytest.mark.parametrize("closer", ["another thread", "a signal handler"])
def test_nothing_is_written_or_served_once_close_returns(
    registry, spawn, new_peer, monkeypatch, stack, transport, closer
):
    spawn(Worker, 32, transport=transport, max_upload_rate="40MB/s").share(1)
    sources, peer, weights, begun = ready(), new_peer(transport=transport), random_weights(0, 32), threading.Event()

    def close(*_):
        peer.close()
        for tensor in weights.values():
            tensor.zero_()
        time.sleep(0.3)  # Nothing signals that no late write comes. A longer pause only makes this stricter.

    load = functools.partial(peer.load, IDENTITY, 0, weights, fallback=lambda: weights["large"].fill_(7))
    if closer == "a signal handler":
        stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, close))
        at_the_first_piece(lambda: os.kill(os.getpid(), signal.SIGUSR1), monkeypatch.setattr)
    else:
        at_the_first_piece(begun.set, monkeypatch.setattr)
        load = stack.enter_context(ThreadPoolExecutor()).submit(load).result
        assert begun.wait(60)
        close()
    with pytest.raises(mx.LoadError, match="closed"):
        load()
    assert same(weights, random_weights(0, 32)) and ready() == sources


def test_closing_ends_a_wait_for_storage_and_shares_nothing_after_a_fallback(registry, new_peer, caplog):
    caplog.set_level(logging.INFO)
    owner, waiter, reading, go_on = new_peer(), new_peer(), threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        stored = pool.submit(owner.load, IDENTITY, 0, random_weights(1), lambda: (reading.set(), go_on.wait(30)))
        assert reading.wait(20)
        waiting = pool.submit(waiter.load, IDENTITY, 0, random_weights(0), pytest.fail)
        wait_until(lambda: "waiting for" in caplog.text)
        waiter.close()
        owner.close()
        assert "closed" in str(waiting.exception(5)) and not stored.done()
        go_on.set()
    assert stored.result().origin == "storage" and not ready()


def share_from_a_file(worker, path):
    data = random_weights(1, worker.megabytes)["large"]
    path.write_bytes(data.numpy())
    with open(path, "r+b") as file:
        worker.path, worker.mapping = path, mmap.mmap(file.fileno(), 0)
    worker.weights["large"] = torch.frombuffer(worker.mapping, dtype=torch.uint8)


def give_other_data(worker):
    worker.weights["large"].data = torch.empty(0, dtype=torch.uint8)


def unmap(worker):
    """The last page is then kept unreadable, since a new thread's stack could take it before the source looks."""
    large, libc = worker.weights["large"], ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    page = large.data_ptr() + large.nbytes - mmap.PAGESIZE
    worker.mapping.close()
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    assert libc.mmap(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), 0, flags, -1, ctypes.c_long(0)) == page


LOSSES = {
    "freed": lambda worker: worker.weights["large"].untyped_storage().resize_(0),
    "freed from C++": lambda worker: torch._C.StorageBase.resize_(worker.weights["large"].untyped_storage(), 0),
    "grown": lambda worker: worker.weights["large"].resize_(200 << 20),
    "moved to shared memory": lambda worker: worker.weights["large"].share_memory_(),
    "given other data": give_other_data,
    "unmapped": unmap,
    "cut short": lambda worker: os.truncate(worker.path, 0),
}


def lose(worker, loss):
    LOSSES[loss](worker)


def stop_watching(worker):
    """As if the memory went between two looks."""
    MemoryWatch.is_intact = lambda self: True
    MemoryWatch._poll = lambda self: None


@pytest.fixture(params=["tcp", "tls", "nixl"])
def pair(request, start_registry, spawn, tmp_path, monkeypatch):
    """Their large tensor is one that the C library gives back to the system when it is freed."""
    if request.param == "tls":
        monkeypatch.setenv("MX_TLS_DIR", certificates(tmp_path / "tls", trustme.CA()))
    monkeypatch.setenv("MX_SERVER_ADDRESS", start_registry().address)
    return [spawn(Worker, 80, transport="auto" if request.param == "nixl" else "tcp") for _ in range(2)]


def close_and_reopen(worker):
    worker.peer.close()
    Worker.__init__(worker, worker.megabytes, transport=worker.peer._settings.transport)


@pytest.mark.slow
def test_a_source_whose_memory_goes_lives_and_withdraws(pair, tmp_path):
    source, target = pair
    for loss in LOSSES:
        if loss in ("unmapped", "cut short"):
            source.run(share_from_a_file, tmp_path / "weights")
        source.share(1)
        source.run(lose, loss)
        assert target.load(1).origin == "storage" and target.holds(1), loss
        target.run(close_and_reopen)
        wait_until(lambda: not ready())
        source.run(close_and_reopen)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["freed from C++", "cut short"])
def test_both_sides_live_when_the_memory_goes_unnoticed(pair, tmp_path, loss):
    source, target = pair
    source.run(stop_watching)
    if loss == "cut short":
        source.run(share_from_a_file, tmp_path / "weights")
    source.share(1)
    source.run(lose, loss)
    assert target.load(1).origin == "storage" and target.holds(1) and source.process.is_alive()


def test_freeing_withdraws_first_and_an_offloader_gets_its_memory_back(registry, new_peer, caplog):
    freed, offloaded = random_weights(1), torch.nn.Linear(64, 64)
    new_peer().share(IDENTITY, 0, freed)
    freed["odd"].untyped_storage().resize_(0)
    assert not ready() and "the memory of odd was freed or moved" in caplog.text

    new_peer().share(IDENTITY, 0, offloaded)
    memory = weakref.ref(offloaded.weight.untyped_storage())
    offloaded.half()
    wait_until(lambda: gc.collect() is not None and memory() is None)
    assert not ready()


def load_rows_in_a_child(worker):
    rows = torch.utils.data.DataLoader(
        worker.weights["large"][:4], batch_size=None, num_workers=1, timeout=20, multiprocessing_context="fork"
    )
    return [row.item() for row in rows] == worker.weights["large"][:4].tolist()


@pytest.mark.slow
def test_a_forked_child_may_move_its_copy_of_shared_memory(registry, spawn):
    source = spawn(Worker, transport="tcp")
    source.share(1)
    assert source.run(load_rows_in_a_child) and spawn(Worker).load().origin == "peer"


def test_a_late_goodbye_does_not_end_a_new_offer(registry, new_peer, monkeypatch):
    peer, call, goodbyes = new_peer(), Connection._call, []

    def delay_goodbyes(connection, stub, method, request, timeout):
        if method == "UpdateStatus" or (method == "Sync" and request.state == request.GONE):
            return goodbyes.append(functools.partial(call, connection, stub, method, request, timeout))
        return call(connection, stub, method, request, timeout)

    peer.share(IDENTITY, 0, random_weights(1))
    (share,) = peer._worker.shares
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "_call", delay_goodbyes)
        share.withdraw()
    share.offer_if_intact("sleep")
    assert len([goodbye() for goodbye in goodbyes]) == 2
    assert new_peer().load(IDENTITY, 0, random_weights(0)).origin == "peer"
