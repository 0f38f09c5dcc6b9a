"""The host's RDMA ports, and which of them is nearest a GPU."""

import os
from pathlib import Path
from typing import NamedTuple

from modelexpress.errors import TransportError

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


class Port(NamedTuple):
    name: str  # As UCX spells it: mlx5_0:1.
    rate: float
    device: Path  # Its place in the PCI tree.


def active_ports(root: Path = Path("/")) -> list[Port]:
    """A container sees the host's NICs in sysfs even when it has not been given their device files."""
    ports = []
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        nic = port.parent.parent
        try:
            files = [root / "dev/infiniband" / verbs.name for verbs in nic.glob("device/infiniband_verbs/*")]
            if "ACTIVE" in (port / "state").read_text() and any(os.access(file, os.R_OK | os.W_OK) for file in files):
                rate = float((port / "rate").read_text().split()[0])
                ports.append(Port(f"{nic.name}:{port.name}", rate, (nic / "device").resolve()))
        except (OSError, ValueError, IndexError):
            continue
    return ports


def has_efa(root: Path = Path("/")) -> bool:
    return any((port.device / "driver").resolve().name == "efa" for port in active_ports(root))


def pinned_port(pin: str, gpu_address: str, root: Path = Path("/")) -> str:
    """`pin` is "auto", or a port for each of the host's GPUs in PCI order. Empty if there is none to choose.

    A GPU is known by its PCI address, because under Ray every rank calls its own GPU device 0.
    """
    gpus = {
        device.name: device.resolve()
        for device in sorted(root.glob("sys/bus/pci/devices/*"))
        if _read(device / "vendor") == _NVIDIA and _read(device / "class").startswith(_DISPLAY_CLASS)
    }
    if pin == "auto":
        return _nearest(gpus[gpu_address], list(gpus.values()), active_ports(root)) if gpu_address in gpus else ""
    names = [name if ":" in name else f"{name}:1" for name in pin.split(",")]
    if len(names) == 1:
        return names[0]
    if gpu_address not in gpus or len(names) != len(gpus):
        raise TransportError(
            f"MX_RDMA_NIC_PIN lists {len(names)} NICs for {len(gpus)} GPUs. Give one for each, one for all, or auto."
        )
    return names[list(gpus).index(gpu_address)]


def _nearest(gpu: Path, gpus: list[Path], ports: list[Port]) -> str:
    if not ports:
        return ""
    # A slower port is most likely for management or storage, on another network.
    fastest = [port for port in ports if port.rate == max(port.rate for port in ports)]

    def closest(device: Path) -> list[str]:
        def closeness(port: Port) -> tuple[int, bool]:
            shared = len(Path(os.path.commonpath([device, port.device])).parts)
            return shared, _read(device / "numa_node") == _read(port.device / "numa_node")

        best = max(map(closeness, fastest))
        return [port.name for port in fastest if closeness(port) == best]

    # GPUs that are equally near the same ports take turns.
    ours = closest(gpu)
    return ours[[other for other in gpus if closest(other) == ours].index(gpu) % len(ours)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
