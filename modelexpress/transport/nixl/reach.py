"""Whether NIXL's reads from a source would be one-sided, needing nothing of the source's CPU."""

import ctypes
import os
import secrets
import socket
from pathlib import Path

from modelexpress.identity.source import short_digest
from modelexpress.settings import Settings
from modelexpress.transport.nixl.nics import active_ports
from modelexpress.wire import peer_pb2

_NONCE = ctypes.create_string_buffer(secrets.token_bytes(16), 16)


def own_reach(settings: Settings) -> peer_pb2.Reach:
    return peer_pb2.Reach(
        rdma=has_rdma(settings),
        machine=_machine(),
        pid=os.getpid(),
        nonce_address=ctypes.addressof(_NONCE),
        nonce=_NONCE.raw,
    )


def is_one_sided(source: peer_pb2.Reach, settings: Settings, *, on_device: bool) -> bool:
    """Without RDMA, NIXL can still read the host memory of a process that this one may look into."""
    if source.rdma and has_rdma(settings):
        return True
    return not on_device and bool(source.machine) and source.machine == _machine() and _peek(source)


def has_rdma(settings: Settings) -> bool:
    """A worker that keeps to its own host registers nothing with a NIC."""
    return not settings.is_closed and bool(active_ports())


def host_label() -> str:
    """Equal for all containers of a host, which their host names are not."""
    return short_digest(_machine().partition(" ")[0] or socket.gethostname())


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
