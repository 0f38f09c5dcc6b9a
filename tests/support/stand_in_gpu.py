"""A stand-in for a GPU, in host memory. Its streams are as late as a real one may be, and its memory can be mapped."""

import contextlib
import ctypes
import functools
import mmap
import os
import struct
import threading

import torch

from modelexpress.errors import WeightsError
from modelexpress.load import peer
from modelexpress.model import memory
from modelexpress.model.device.accelerator import HOST, Accelerator, Segment, Stream
from modelexpress.model.device.runtime import HANDLE_BYTES
from modelexpress.model.weights import Weights


def address_of(mapping):
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


class LateStream(Stream):
    """Nothing runs until it is waited for, so a missing wait gives wrong bytes."""

    def __init__(self, accelerator):
        super().__init__(accelerator, None)
        self.queued, self.done, self.lock = [], 0, threading.Lock()

    def copy(self, *arguments):
        self.accelerator.require_active()
        self.queued.append(functools.partial(super().copy, *arguments))

    def launch(self, *arguments, warps):
        self.accelerator.require_active()
        self.queued.append(functools.partial(super().launch, *arguments, warps=warps))

    def mark(self):
        return len(self.queued)

    def wait(self, mark):
        self.accelerator.counts["waits"] += 1
        with self.lock:
            while self.done < mark:
                self.queued[self.done]()
                self.done += 1


class StandInGpu(Accelerator):
    """It is its own runtime. An allocation is a file in memory, and a handle names it."""

    def __init__(self, is_expandable=False, can_map=True):
        super().__init__(HOST)
        self.runtime, self.is_expandable, self.can_map = self, is_expandable, can_map
        self.allocated, self.mapped, self.thread = {}, {}, threading.local()
        self.late_streams = [LateStream(self) for _ in range(2)]

    def install(self):
        """From now on, this process takes every tensor for device memory."""
        memory.accelerator_for = lambda device: self
        peer.discover = lambda tensors: Weights(tensors, {}, host=memory.DeviceMemory)
        return self

    def allocate(self, tensors):
        """Copies of the tensors, in segments of ten."""
        copies, names = {}, list(tensors)
        for group in (names[at : at + 10] for at in range(0, len(names), 10)):
            file, size = os.memfd_create("segment"), sum(len(tensors[name]) + 512 for name in group)
            os.ftruncate(file, size)
            rest = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
            self.allocated[rest.data_ptr()] = file, size
            for name in group:
                copies[name], rest = rest[: len(tensors[name])].copy_(tensors[name]), rest[len(tensors[name]) + 512 :]
        return copies

    @contextlib.contextmanager
    def active(self):
        before, self.thread.is_active = getattr(self.thread, "is_active", False), True
        try:
            yield
        finally:
            self.thread.is_active = before

    def require_active(self):
        assert getattr(self.thread, "is_active", False), "this thread has no context"

    def stream(self):
        return self.late_streams[next(self._stream_numbers) % 2]

    def segments(self):
        return [Segment(address, size, self.is_expandable) for address, (_, size) in self.allocated.items()]

    def export(self, address):
        self.require_active()
        return struct.pack("qq", os.getpid(), self.allocated[address][0]).ljust(HANDLE_BYTES, b"\0")

    def map(self, handle):
        self.require_active()
        if not self.can_map and self.mapped:
            raise WeightsError("peer access is not supported between these two devices")
        with open("/proc/{}/fd/{}".format(*struct.unpack_from("qq", handle)), "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0)
        self.mapped[address_of(mapping)] = mapping
        return address_of(mapping)

    def unmap(self, address):
        self.require_active()
        self.mapped.pop(address).close()
