"""Whether NIXL's reads from a source would be one-sided, needing nothing of the source's CPU."""

import ctypes
import os
import secrets
from pathlib import Path

from modelexpress.wire import peer_pb2

_NONCE = ctypes.create_string_buffer(secrets.token_bytes(16), 16)


def own_reach() -> peer_pb2.Reach:
    return peer_pb2.Reach(
        rdma=has_rdma(), machine=_machine(), pid=os.getpid(), nonce_address=ctypes.addressof(_NONCE), nonce=_NONCE.raw
    )


def is_one_sided(source: peer_pb2.Reach) -> bool:
    """Processes that can read each other's host memory can also map each other's GPU memory, over NVLink."""
    return (source.rdma and has_rdma()) or (bool(source.machine) and source.machine == _machine() and _peek(source))


def has_rdma(root: Path = Path("/")) -> bool:
    """A container sees the host's NICs in sysfs even when it has not been given their device files."""
    try:
        usable = any(os.access(device, os.R_OK | os.W_OK) for device in root.glob("dev/infiniband/uverbs*"))
        states = root.glob("sys/class/infiniband/*/ports/*/state")
        return usable and any("ACTIVE" in state.read_text() for state in states)
    except OSError:
        return False


def _machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.readlink('/proc/self/ns/ipc')} {os.geteuid()}"
    except OSError:
        return ""


def _peek(source: peer_pb2.Reach) -> bool:
    """Tries the call that UCX would use. Yama, seccomp or another user id can each forbid it."""
    found = ctypes.create_string_buffer(len(_NONCE))
    iovec = ctypes.c_size_t * 2
    local, remote = iovec(ctypes.addressof(found), len(found)), iovec(source.nonce_address, len(found))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    copied: int = ctypes.CDLL(None).process_vm_readv(ctypes.c_int(source.pid), local, one, remote, one, no_flags)
    return copied == len(found) and found.raw == source.nonce
