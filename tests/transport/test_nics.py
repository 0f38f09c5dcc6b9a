"""NIC choice, on a made-up sysfs tree: two sockets, each with a PCI switch and two GPUs."""

import pytest

from modelexpress.errors import TransportError
from modelexpress.transport.nixl.nics import active_ports, has_efa, pinned_port

GPUS = ["0000:11:00.0", "0000:12:00.0", "0000:91:00.0", "0000:92:00.0"]


def add_device(root, address, kind, vendor, under=None):
    socket = int(address[5] >= "8")
    device = root / "sys/devices" / (under or f"pci{socket}/switch") / address
    device.mkdir(parents=True)
    for name, value in {"class": kind, "vendor": vendor, "numa_node": socket}.items():
        (device / name).write_text(f"{value}\n")
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / address).symlink_to(device)
    return device


def add_nic(root, name, address, rate=400, state="4: ACTIVE", given=True, under=None):
    device = add_device(root, address, "0x020700", "0x15b3", under)
    (device / "infiniband_verbs" / f"uverbs-{name}").mkdir(parents=True)
    port = root / "sys/class/infiniband" / name / "ports/1"
    port.mkdir(parents=True)
    (port.parent.parent / "device").symlink_to(device)
    (port / "state").write_text(f"{state}\n")
    (port / "rate").write_text(f"{rate} Gb/sec (4X)\n")
    if given:
        (root / "dev/infiniband").mkdir(parents=True, exist_ok=True)
        (root / "dev/infiniband" / f"uverbs-{name}").touch()


@pytest.fixture
def root(tmp_path):
    for address in GPUS:
        add_device(tmp_path, address, "0x030200", "0x10de")
    add_device(tmp_path, "0000:01:00.0", "0x030000", "0x1a03")  # The management console's.
    return tmp_path


def choices(root, pin="auto"):
    return [pinned_port(pin, gpu, root).removesuffix(":1") for gpu in GPUS]


def test_each_gpu_gets_its_own_nic_under_its_switch(root):
    for name, address in [("d", "0000:13:00.0"), ("c", "0000:14:00.0"), ("b", "0000:93:00.0"), ("a", "0000:94:00.0")]:
        add_nic(root, name, address)
    assert choices(root) == ["c", "d", "a", "b"]


def test_slow_dead_and_withheld_nics_are_passed_over_and_the_socket_breaks_a_tie(root):
    add_nic(root, "management", "0000:13:00.0", rate=25)
    add_nic(root, "down", "0000:14:00.0", state="1: DOWN")
    add_nic(root, "withheld", "0000:15:00.0", given=False)
    add_nic(root, "left", "0000:30:00.0", under="pci2")
    add_nic(root, "right", "0000:b0:00.0", under="pci3")
    assert choices(root) == ["left", "left", "right", "right"]


def test_no_nic_means_no_rdma_and_no_pin(root):
    add_nic(root, "withheld", "0000:13:00.0", given=False)
    assert active_ports(root) == [] and choices(root) == [""] * 4


def test_a_list_goes_by_the_gpus_pci_order(root):
    assert choices(root, "w,x,y:2,z") == ["w", "x", "y:2", "z"]
    assert choices(root, "only") == ["only"] * 4
    with pytest.raises(TransportError, match="2 NICs for 4 GPUs"):
        choices(root, "x,y")


def test_efa_is_known_by_its_driver(root):
    add_nic(root, "mlx5_0", "0000:13:00.0")
    assert not has_efa(root)
    add_nic(root, "rdmap16s27", "0000:14:00.0")
    (root / "sys/bus/pci/devices/0000:14:00.0/driver").symlink_to(root / "sys/bus/pci/drivers/efa")
    assert has_efa(root)
