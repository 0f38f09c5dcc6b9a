"""One interface for a device's streams, pinned memory and allocations. The CPU is a device too, for tests."""

import contextlib
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from modelexpress.model.device.runtime import Runtime
from modelexpress.pieces.regions import Device

HOST = torch.device("cpu")
# A GPU has about this many hardware queues, so more streams would run no more at once.
_STREAMS = 8
# Neither Triton's compiler nor its interpreter may be entered by two threads.
_launch_lock = threading.Lock()


class Segment(NamedTuple):
    """Memory that torch's allocator holds."""

    address: int
    size: int
    is_expandable: bool  # The allocator may unmap its unused parts at any time.


class Accelerator(Device):
    """Any device that torch has a module for."""

    runtime: Runtime | None = None  # Needed to map another process's memory.

    def __init__(self, device: torch.device) -> None:
        self.device, self.kind, self.index = device, device.type, device.index or 0
        self.counts: Counter[str] = Counter()  # Of "launches" and "waits".
        self.module: Any = torch.get_device_module(device)
        self._streams: dict[int, Stream] = {}
        self._stream_numbers = itertools.cycle(range(_STREAMS))

    def active(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.device == HOST else self.module.device(self.device)

    def stream(self) -> "Stream":
        """One of a few that last as long as the process. Users may share it, since each waits for its own marks."""
        if (number := next(self._stream_numbers)) not in self._streams:
            with self.active():
                self._streams[number] = Stream(self, self._new_stream())
        return self._streams[number]

    def _new_stream(self) -> Any:
        return self.module.Stream()

    def new_event(self) -> Any:
        return self.module.Event()

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Host memory that the device's copies and kernels can reach."""
        with self.active():
            return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=self.device != HOST)

    def segments(self) -> list[Segment]:
        return []

    def synchronize(self) -> None:
        """Waits for the engine's work too, which our own streams do not."""
        if self.device != HOST:
            torch.accelerator.synchronize(self.device)

    def return_freed_memory(self) -> None:
        """Torch keeps what was freed on a stream of ours for that stream alone, where the engine cannot use it."""
        if self.device != HOST:
            with self.active():
                self.module.empty_cache()


class Gpu(Accelerator):
    """An NVIDIA or AMD GPU. Torch calls both "cuda"."""

    runtime: Runtime

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Looking through torch's own library finds the very runtime that torch uses.
        self.runtime = Runtime(torch._C.__file__, "hip" if torch.version.hip else "cuda")

    def pci_address(self) -> str:
        gpu: Any = torch.cuda.get_device_properties(self.device)
        return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            self.runtime.bind_context(self.device.index)
            with self.runtime.relaxed_capture():
                yield

    def _new_stream(self) -> Any:
        # torch.cuda.Stream() comes from a pool, and the engine may be capturing a graph on that very stream.
        return torch.cuda.ExternalStream(self.runtime.new_stream(), self.device)

    def new_event(self) -> Any:
        # A thread that waits for a blocking event sleeps. Otherwise it would spin on a source's CPU.
        return torch.cuda.Event(blocking=True)

    def segments(self) -> list[Segment]:
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":  # It keeps no list.
            return []
        return [
            Segment(segment["address"], segment["total_size"], segment["is_expandable"])
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self.device.index
        ]


class Stream:
    """A queue of copies and kernels. Their memory must stay alive until a later mark has been waited for."""

    def __init__(self, accelerator: Accelerator, native: Any) -> None:
        self.accelerator, self._native = accelerator, native

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Copies, launches and allocations belong inside."""
        with self.accelerator.active(), self.accelerator.module.stream(self._native):
            yield

    def copy(self, to: int, to_device: torch.device, source: int, source_device: torch.device, nbytes: int) -> None:
        self.accelerator.counts["launches"] += 1
        # Torch has no public way to name memory that it did not allocate, such as another process's.
        storage_at: Any = torch._C._construct_storage_from_data_pointer
        storage_at(to, to_device, nbytes).copy_(storage_at(source, source_device, nbytes), non_blocking=True)

    def launch(self, kernel: Any, programs: int, *arguments: object, warps: int) -> None:
        self.accelerator.counts["launches"] += 1
        with _launch_lock:
            kernel[(programs,)](*arguments, num_warps=warps)

    def mark(self) -> Any:
        """Stands for all the work that is queued so far."""
        with self.accelerator.active():
            event = self.accelerator.new_event()
            event.record(self._native)
        return event

    def wait(self, mark: Any) -> None:
        self.accelerator.counts["waits"] += 1
        with self.accelerator.active():
            mark.synchronize()


@functools.cache
def accelerator_for(device: torch.device) -> Accelerator:
    return Gpu(device) if device.type == "cuda" else Accelerator(device)


def device_in_use() -> Accelerator:
    """The calling thread's accelerator if this process has started one, and else the host. Starts none."""
    for module in (torch.cuda, torch.xpu):
        if module.is_initialized():
            return accelerator_for(torch.device(module.__name__.removeprefix("torch."), module.current_device()))
    return accelerator_for(HOST)
