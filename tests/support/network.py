"""Hosts on this machine: network namespaces on a bridge, whose links can be limited in both directions. Needs root."""

import contextlib
import ctypes
import os
import subprocess

_CLONE_NEWNET = 0x40000000


def _ip(command):
    subprocess.run(command.split(), check=True)


class Network(contextlib.ExitStack):
    """The bridge is in a namespace too, so no traffic can leave for a real network."""

    def __init__(self):
        super().__init__()
        self._hosts = 0
        self.hub = self._namespace("hub")
        self.hub_address = "10.77.0.254"
        # Without an address of its own, a bridge changes it as ports are added, and hosts keep the old one.
        _ip(f"ip -n {self.hub} link add switch address 02:00:00:00:00:01 type bridge")
        _ip(f"ip -n {self.hub} addr add {self.hub_address}/24 dev switch")
        _ip(f"ip -n {self.hub} link set switch up")

    def _namespace(self, name):
        name = f"mx-{os.getpid()}-{name}"
        _ip(f"ip netns add {name}")
        self.callback(_ip, f"ip netns delete {name}")
        _ip(f"ip -n {name} link set lo up")
        return name

    def host(self, megabits=None):
        """Its namespace and its address."""
        self._hosts += 1
        name, port, address = self._namespace(self._hosts), f"port{self._hosts}", f"10.77.0.{self._hosts}"
        _ip(f"ip -n {self.hub} link add {port} type veth peer name eth0 netns {name}")
        _ip(f"ip -n {self.hub} link set {port} master switch up")
        _ip(f"ip -n {name} addr add {address}/24 dev eth0")
        _ip(f"ip -n {name} link set eth0 up")
        for namespace, device in [(self.hub, port), (name, "eth0")] if megabits else []:
            _ip(f"tc -n {namespace} qdisc add dev {device} root tbf rate {megabits}mbit burst 512k latency 20ms")
        return name, address


def enter(namespace):
    """Moves this thread, and those that it starts later."""
    if namespace:
        with open(f"/run/netns/{namespace}") as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
