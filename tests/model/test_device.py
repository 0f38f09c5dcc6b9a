"""Whole loads on the device path, with a stand-in for the GPU, and what happens when a transport is a bad choice."""

import contextlib
import ctypes
import logging.handlers
import os
import signal
import threading
import weakref

import numpy as np
import pytest
import torch

import modelexpress as mx
from modelexpress.errors import SourceError, WeightsError
from modelexpress.model import memory
from modelexpress.model.device.accelerator import Segment, accelerator_for
from modelexpress.model.device.runtime import HANDLE_BYTES, Runtime
from modelexpress.model.device.staging import Staging
from modelexpress.model.pinned import host_view
from modelexpress.model.weights import Weights
from modelexpress.pieces import cutting as pieces
from modelexpress.pieces.fragments import Fragments
from modelexpress.pieces.regions import Device
from modelexpress.pull.progress import PullProgress
from modelexpress.swarm.planner import Planner
from modelexpress.transport.delays import OwnDelays
from modelexpress.transport.ipc import IpcExporter, IpcLink
from modelexpress.transport.nixl import agent
from modelexpress.transport.nixl import link as nixl
from modelexpress.wire import peer_pb2
from tests.support.hooks import changed
from tests.support.stand_in_gpu import StandInGpu
from tests.support.workers import IDENTITY, Worker, random_weights, same

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


class OnDevice(Worker):
    def __init__(self, transport="auto", **gpu):
        self.gpu = StandInGpu(**gpu).install()
        super().__init__(transport=transport)
        self.weights = self.gpu.allocate(self.weights)
        self.log = watch_the_log(self)

    def state(self):
        return len(self.gpu.mapped), [(record.levelname, record.getMessage()) for record in self.log.buffer]


def watch_the_log(worker):
    worker.log, logger = logging.handlers.BufferingHandler(100), logging.getLogger("modelexpress.transport")
    logger.addHandler(worker.log)
    logger.setLevel(logging.INFO)
    return worker.log


def logged(worker):
    return [record.getMessage() for record in worker.log.buffer]


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "transport"), [("tcp", "tcp"), ("nixl", "nixl"), ("auto", "ipc")])
def test_device_memory_loads_and_no_mapping_outlasts_the_pull(registry, spawn, setting, transport):
    source, target = spawn(OnDevice, setting), spawn(OnDevice, setting)
    source.share(1)
    assert target.load().transport == transport and target.holds(1)
    assert target.state() == (0, [])


def test_host_and_device_workers_load_from_each_other(registry, spawn):
    host, device, last = spawn(Worker), spawn(OnDevice), spawn(Worker)
    host.share(1)
    assert device.load().origin == "peer"
    host.kill()
    assert last.load().origin == "peer" and last.holds(1)


def test_a_damaged_piece_is_refused_over_every_transport(registry, spawn):
    source, target = spawn(OnDevice), spawn(OnDevice)
    source.share(1)
    source.flip_a_bit()
    assert "failed its digest check" in target.load(1).reason and target.state()[0] == 0


def test_memory_that_cannot_be_mapped_comes_another_way_with_one_warning(registry, spawn):
    sources, target = [spawn(OnDevice) for _ in range(2)], spawn(OnDevice, can_map=False)
    for source in sources:
        source.share(1)
    assert target.load().transport == "nixl" and target.holds(1)
    mapped, ((level, line),) = target.state()
    assert (mapped, level) == (0, "WARNING") and "because ipc failed: peer access" in line


def test_expandable_segments_are_not_offered_for_mapping_and_the_log_says_so(registry, spawn):
    source, target = spawn(OnDevice, is_expandable=True), spawn(OnDevice, "tcp")
    source.share(1)
    assert target.load().origin == "peer"
    assert any("not offering IPC" in line and "expandable" in line for _, line in source.state()[1])


def fail_every_copy(worker):
    from modelexpress.model import memory

    def start(*arguments):
        raise RuntimeError("CUDA error: peer access failed")

    memory.Copier = type("Failing", (memory.Copier,), {"start": start})


def test_a_copy_that_fails_is_repeated_over_the_next_transport(registry, spawn):
    source, target = spawn(OnDevice), spawn(OnDevice)
    source.share(1)
    target.run(fail_every_copy)
    assert target.load().transport == "nixl" and target.holds(1) and target.state()[0] == 0


def test_a_host_view_has_the_same_bytes_and_keeps_them_alive():
    tensor = torch.arange(24.0).reshape(4, 6)[1:, ::2].t()
    view, expected, memory = host_view(tensor), tensor.clone(), weakref.ref(tensor.untyped_storage())
    assert (view.data_ptr(), view.stride()) == (tensor.data_ptr(), tensor.stride())
    del tensor
    assert memory() is not None and torch.equal(view, expected)


@pytest.mark.gpu
def test_a_gpu_tensor_that_views_pinned_memory_is_shared_as_host_memory():
    pinned = torch.arange(1024, dtype=torch.uint8).pin_memory()
    memory = torch._C._construct_storage_from_data_pointer(pinned.data_ptr(), torch.device("cuda:0"), pinned.nbytes)
    offloaded = torch.empty(0, dtype=torch.uint8, device="cuda:0").set_(memory)
    weights = Weights({"offloaded": offloaded, "resident": offloaded.clone()}, {})
    assert [tensor.device.type for tensor in weights.tensors] == ["cpu", "cuda"]
    assert weights.digests([0]) == weights.digests([1])


def test_pointers_with_the_top_bit_set_as_on_an_xpu():
    class High(torch.Tensor):
        def data_ptr(self):
            return super().data_ptr() | 0xFFFF << 48

    base = torch.zeros(64)
    plain = {"a": base[:40], "b": base[8:], "c": torch.zeros(4)}
    high = Weights({name: tensor.as_subclass(High) for name, tensor in plain.items()}, {}, host=memory.DeviceMemory)
    assert high.layout.digest == Weights(plain, {}).layout.digest
    assert int(high.spans.address[0]) % 2**64 == base.data_ptr() | 0xFFFF << 48


class Counting:
    """Loads 256 KiB, cut into 8 pieces, with the real kernels."""

    def __init__(self, transport, tensors, seed):
        pieces._SMALLEST, self.gpu = 32 << 10, StandInGpu().install()
        data = torch.randint(256, (256 << 10,), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
        self.expected = {f"{n:04}": part for n, part in enumerate(data.chunk(tensors))}
        self.weights = self.gpu.allocate({name: part * seed for name, part in self.expected.items()})
        self.peer = mx.Peer(mx.Settings(transport=transport, stall_timeout=60))

    def share(self):
        memory.kernels_for(self.gpu)
        self.gpu.counts.clear()
        self.peer.share(IDENTITY, rank=0, weights=self.weights)
        return self.gpu.counts.copy()

    def load(self, batch):
        Planner.take = lambda planner, name, now: planner._claim(
            up := planner._upstreams[name], lowest(planner, up), now
        )

        def lowest(planner, up):
            return [n for n in range(planner.count) if (up.has & planner._unclaimed) >> n & 1][:batch]

        assert memory.kernels_for(self.gpu)
        self.gpu.counts.clear()
        self.peer.load(IDENTITY, rank=0, weights=self.weights)
        self.peer.close()
        assert same(self.weights, self.expected)
        return self.gpu.counts


@pytest.mark.parametrize(("transport", "launches", "waits"), [("tcp", 4, 2), ("nixl", 3, 1), ("auto", 4, 2)])
@pytest.mark.slow
def test_launches_and_waits_grow_with_batches_and_not_with_tensors(registry, spawn, transport, launches, waits):
    """A batch takes an upload of its table, two kernels and a wait, and one more of each if we copy it ourselves."""
    for tensors, batches in [(4, [8, 2]), (64, [8])]:
        source = spawn(Counting, transport, tensors, 1, env={"TRITON_INTERPRET": "1"})
        assert source.share() == {"launches": 3, "waits": 1}
        for batch in batches:
            counts = spawn(Counting, transport, tensors, 0, env={"TRITON_INTERPRET": "1"}).load(batch)
            assert counts == {"launches": launches * 8 // batch, "waits": waits * 8 // batch}
        source.kill()


def test_staging_copies_one_buffer_while_the_other_is_on_the_wire():
    gpu, data = StandInGpu(), torch.arange(1000).byte()
    stream, copy = gpu.late_streams[0], torch.zeros_like(data)
    staging, sent, under_way = Staging(gpu, None, 300), [], []

    def send(buffers):
        sent.append(bytes(buffers[0]))
        under_way.append(len(stream.queued) - stream.done)

    def fill(buffers):
        buffers[0][:] = sent.pop(0)
        under_way.append(len(stream.queued) - stream.done)

    staging.send(Fragments(np.array([data.data_ptr()]), np.array([1000])), send)
    staging.receive(Fragments(np.array([copy.data_ptr()]), np.array([1000])), fill)
    assert under_way == [1, 1, 1, 0, 0, 1, 1, 1] and torch.equal(copy, data)


@pytest.fixture
def gpu(monkeypatch):
    gpu = StandInGpu()
    monkeypatch.setattr(memory, "accelerator_for", lambda device: gpu)
    return gpu


def test_each_segment_is_registered_once_and_an_expandable_one_only_where_it_holds_weights(gpu):
    block, page = torch.zeros(40 << 20, dtype=torch.uint8), 2 << 20
    block = block[-block.data_ptr() % page :]
    base = block.data_ptr()
    gpu.segments = lambda: [Segment(base, 2 * page, False), Segment(base + 2 * page, 10 * page, True)]
    starts = [0, 4096, page, 3 * page + 5, 4 * page + 9, 9 * page, 15 * page]
    weights = Weights({str(at): block[at : at + 100] for at in starts}, {}, host=memory.DeviceMemory)
    found = [((address - base) / page, size) for address, size in weights.regions[0].allocations()]
    assert found == [(0, 2 * page), (3, 2 * page), (9, page), (15, 100)]


@pytest.mark.parametrize("place", [(-1, 0), (9, 0), (0, -1), (0, 1 << 40), (0, (1 << 63) - 1)])
def test_an_ipc_offer_that_points_outside_its_memory_is_refused(gpu, place):
    weights, grant = Weights(gpu.allocate(random_weights(1)), {}, host=memory.DeviceMemory), peer_pb2.Grant()
    IpcExporter(weights).admit(grant)
    grant.ipc.places = np.array(place, "<i8").tobytes() + grant.ipc.places[16:]
    with pytest.raises(SourceError, match="does not fit"):
        IpcLink(weights, grant.ipc, None, OwnDelays(), None)


def test_every_call_of_the_runtime_is_found_through_torch():
    """The handle is made up, so its calls fail on a GPU too, but with the runtime's own message."""
    runtime = Runtime(torch._C.__file__, "cuda")
    for name in ("SetDevice", "StreamCreateWithFlags", "ThreadExchangeStreamCaptureMode", "IpcCloseMemHandle"):
        assert ctypes.cast(runtime._library[f"cuda{name}"], ctypes.c_void_p)
    for call in (lambda: runtime.export(0), lambda: runtime.map(bytes(HANDLE_BYTES))):
        with pytest.raises(WeightsError, match=r"cudaIpc\w+ failed: \w"):
            call()


def test_ucx_may_neither_emulate_reads_nor_cache_a_gpu_mapping(monkeypatch):
    monkeypatch.delenv("UCX_TLS", raising=False)
    (gpu := Device()).kind = "cuda"
    with agent._backend_parameters(mx.Settings(), gpu, 1) as parameters:
        assert "PROTO_EMULATION_ENABLE=n" in parameters["engine_config"].split(",")
        assert agent.os.environ["UCX_TLS"] == "^tcp,cuda_ipc,rocm_ipc"
    assert "UCX_TLS" not in agent.os.environ


def crawl(worker):
    """Each read counts as having been in progress for longer than the stall limit, on all lanes."""
    complete = nixl.NixlLink._complete

    def slowly(self, agent, handle, polled):
        done = complete(self, agent, handle, polled)
        polled[0] += (worker.settings.stall_timeout + 1) * self.lanes
        return done

    nixl.NixlLink._complete = slowly
    watch_the_log(worker)


def test_when_nixl_crawls_the_same_source_is_read_over_tcp_and_the_log_says_so_once(registry, spawn):
    source, target = spawn(Worker, 32), spawn(Worker, 32)
    source.share(1)
    target.run(crawl)
    assert target.load().transport == "nixl+tcp" and target.holds(1)
    (line,) = target.run(logged)
    assert "over tcp, because nixl failed: NIXL reads at only" in line


def set_up_slowly(worker, holds_the_gil):
    """The stall limit is far below the set-up's time, from when that begins until there is a piece to read."""
    register, sleep = agent.Agent.register, (ctypes.PyDLL if holds_the_gil else ctypes.CDLL)(None).usleep
    next_batch, impatience, once = PullProgress.next_batch, contextlib.ExitStack(), threading.Lock()

    def register_slowly(self, weights):
        if once.acquire(blocking=False):
            impatience.enter_context(changed(worker.settings, stall_timeout=0.3))
        sleep(1_500_000)
        register(self, weights)

    def next_batch_with_patience(*arguments):
        batch = next_batch(*arguments)
        impatience.close()
        return batch

    agent.Agent.register, PullProgress.next_batch = register_slowly, next_batch_with_patience


@pytest.mark.parametrize("holds_the_gil", [False, True])
@pytest.mark.slow
def test_our_own_set_up_is_not_counted_against_a_source(registry, spawn, holds_the_gil):
    source, target = spawn(Worker), spawn(Worker)
    source.share(1)
    target.run(set_up_slowly, holds_the_gil)
    assert target.load(1).transport == "nixl"


@pytest.mark.gpu
def test_our_streams_are_not_from_the_pool_that_an_engine_captures_on():
    accelerator = accelerator_for(torch.device("cuda", 0))
    ours = {accelerator.stream()._native.cuda_stream for _ in range(20)}
    assert not ours & {0, *(torch.cuda.Stream(priority=p).cuda_stream for p in (0, -1) for _ in range(64))}


class OnGpu(Worker):
    def __init__(self, transport):
        super().__init__(1024, transport=transport)
        self.weights = {name: tensor.cuda() for name, tensor in self.weights.items()}

    def growth_during(self, method, *arguments):
        """In what torch holds on the GPU: at the peak, and afterwards."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        getattr(self, method)(*arguments)
        return torch.cuda.max_memory_reserved() - before, torch.cuda.memory_reserved() - before


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_extra_gpu_memory_is_bounded_and_none_stays(registry, spawn, transport):
    source, target = spawn(OnGpu, transport), spawn(OnGpu, transport)
    for peak, afterwards in (source.growth_during("share", 1), target.growth_during("load")):
        assert peak <= 280 << 20 and afterwards == 0
    assert target.holds(1)


def kill_at_the_first_piece(worker, pid):
    verify = PullProgress.verify

    def kill_and_verify(*arguments):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        verify(*arguments)

    PullProgress.verify = kill_and_verify


@pytest.mark.gpu
def test_a_reader_keeps_its_gpu_when_a_mapped_source_is_killed(registry, spawn):
    source, target = spawn(OnGpu, "auto"), spawn(OnGpu, "auto")
    source.share(1)
    target.run(kill_at_the_first_piece, source.process.pid)
    target.load(1)
    assert target.holds(1) and source.process.exitcode == -signal.SIGKILL
