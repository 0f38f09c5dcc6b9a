"""One name for several registry replicas, on network namespaces. The caller has an /etc/hosts of its own."""

import ctypes
import os
import signal
import subprocess

import pytest

import modelexpress as mx
from modelexpress import p2p_pb2 as pb
from modelexpress.registry.client.connection import Connection
from modelexpress.settings import Address
from modelexpress.threads import on_each
from tests.support.network import enter
from tests.support.processes import MODELEXPRESS

_CLONE_NEWNS = 0x20000


class Caller:
    def __init__(self, namespace, hosts_file):
        enter(namespace)
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", hosts_file, "/etc/hosts"], check=True)
        self._connections = []

    def mark(self, address):
        """Gives that replica a record with its address."""
        mx.MxClient(address).publish_metadata(pb.SourceIdentity(model_name="m"), pb.WorkerMetadata(), address)

    def connect(self, count):
        settings = mx.Settings(server_address="dns:///registry.test:8001")
        address = Address.parse(settings.server_address)
        self._connections = [Connection(address, settings, timeout=2) for _ in range(count)]  # As a worker's.
        return self._connections[0].worker_host()

    def replicas_reached(self):
        def reached(connection):
            return connection.call("ListSources", pb.ListSourcesRequest()).instances[0].worker_id

        return set(on_each(reached, self._connections))


@pytest.mark.slow
def test_workers_spread_over_a_headless_service_and_follow_its_changes(
    network, start_registry, spawn, tmp_path, monkeypatch
):
    monkeypatch.setenv("MX_TRUSTED_NETWORK", "true")
    hosts, (namespace, own_address) = [network.host() for _ in range(3)], network.host()
    first, second, third = replicas = [
        start_registry(host=address, port=8001, command=["ip", "netns", "exec", name, *MODELEXPRESS])
        for name, address in hosts
    ]

    def resolve_to(listed):
        (tmp_path / "hosts").write_text("".join(f"{address} registry.test\n" for _, address in listed))

    resolve_to(hosts[:2])
    caller = spawn(Caller, namespace, tmp_path / "hosts")
    for replica in replicas:
        caller.mark(replica.address)
    assert caller.connect(30) == own_address
    assert caller.replicas_reached() == {first.address, second.address}

    first.signal(signal.SIGSTOP)
    assert caller.replicas_reached() == {second.address}

    resolve_to(hosts[2:])
    second.kill()
    assert caller.replicas_reached() == {third.address}
