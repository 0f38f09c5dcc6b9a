"""The few calls of CUDA's and ROCm's runtimes that torch does not expose. Both spell them alike, after a prefix."""

import contextlib
import ctypes
from collections.abc import Iterator

from modelexpress.errors import WeightsError

HANDLE_BYTES = 64
_NON_BLOCKING_STREAM = 1
_RELAXED_CAPTURE = 2
_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * HANDLE_BYTES),)


class Runtime:
    def __init__(self, library: str, prefix: str) -> None:
        """`library` holds the runtime or depends on it. `prefix` is "cuda" or "hip"."""
        self._library, self._prefix = ctypes.CDLL(library), prefix

    def bind_context(self, index: int) -> None:
        """A new thread has no current context, and torch makes none for a thread that already names this device."""
        self._call("SetDevice", index)

    def new_stream(self) -> int:
        stream = ctypes.c_void_p()
        self._call("StreamCreateWithFlags", ctypes.byref(stream), _NON_BLOCKING_STREAM)
        return stream.value or 0

    @contextlib.contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        """In the default mode, a wait in this thread would break a graph capture in another."""
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._call("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            self._call("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))

    def export(self, address: int) -> bytes:
        """A handle by which another process of this host can map the allocation that starts at `address`."""
        handle = _Handle()
        self._call("IpcGetMemHandle", ctypes.byref(handle), ctypes.c_void_p(address))
        return bytes(handle)

    def map(self, handle: bytes) -> int:
        address = ctypes.c_void_p()
        self._call("IpcOpenMemHandle", ctypes.byref(address), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
        return address.value or 0

    def unmap(self, address: int) -> None:
        self._call("IpcCloseMemHandle", ctypes.c_void_p(address))

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._library[self._prefix + name](*arguments):
            # Unless it is fetched, torch would report this error for the thread's next kernel.
            self._library[self._prefix + "GetLastError"]()
            describe = self._library[self._prefix + "GetErrorString"]
            describe.restype = ctypes.c_char_p
            raise WeightsError(f"{self._prefix}{name} failed: {describe(status).decode()}")
