"""What the benchmarks time: this package, upstream's transfer code, a gloo broadcast and a plain socket."""

import contextlib
import gc
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import modelexpress as mx
from benchmarks.network import enter
from tests.processes import MODELEXPRESS, ROOT, RegistryProcess, Remote, finish_all
from tests.workers import IDENTITY, Worker

LOOPBACK = (None, "127.0.0.1")


class Ours:
    cpu_share_while_idle = Worker.cpu_share_while_idle

    def __init__(self, namespace, nbytes, count, **settings):
        enter(namespace)
        self.settings = mx.Settings(**settings)
        self.peer = mx.Peer(self.settings)
        self.weights = {f"t{n}": torch.zeros(nbytes // count, dtype=torch.uint8) for n in range(count)}
        gc.collect()  # Takes the page faults that a forked child would otherwise meet while it is timed.

    def share(self):
        for tensor in self.weights.values():
            tensor.fill_(1)
        self.peer.share(IDENTITY, rank=0, weights=self.weights)

    def load(self):
        started = time.monotonic()
        self.peer.load(IDENTITY, rank=0, weights=self.weights)
        return time.monotonic() - started

    def run(self, function):
        return function(self)


class Fleet(contextlib.ExitStack):
    """A registry and the workers that use it."""

    def __init__(self, nbytes, count=200, network=None, **settings):
        super().__init__()
        where = (
            {"host": network.hub_address, "command": ["ip", "netns", "exec", network.hub, *MODELEXPRESS]}
            if network
            else {"command": MODELEXPRESS}
        )
        registry = RegistryProcess(env={"MX_TLS_DIR": settings.get("tls_dir", "")}, **where)
        self.callback(registry.kill)
        self._arguments, self.settings = (nbytes, count), {"server_address": registry.address, **settings}

    def workers(self, hosts):
        remotes = [Remote(Ours, namespace, *self._arguments, **self.settings) for namespace, _ in hosts]
        for remote in remotes:
            self.callback(remote.kill)
        finish_all(remotes)
        return remotes

    def sources(self, hosts):
        sources = self.workers(hosts)
        finish_all([source.begin("share") for source in sources])
        return sources


def ours(nbytes, sources, targets, **options):
    """Seconds until the last target has loaded."""
    with Fleet(nbytes, **options) as fleet:
        fleet.sources(sources)
        return max(finish_all([target.begin("load") for target in fleet.workers(targets)]))


def ours_on_one_host(nbytes, count, transport, repeats, **settings):
    """One source, and a new target process for each repeat."""
    results = []
    with Fleet(nbytes, count, transport=transport, **settings) as fleet:
        fleet.sources([LOOPBACK])
        for _ in range(repeats):
            (target,) = fleet.workers([LOOPBACK])
            results.append(target.load())
            target.leave()
    return results


class UpstreamProcess:
    def __init__(self, host, role, nbytes, tcp):
        namespace = ["ip", "netns", "exec", host[0]] if host[0] else []
        environment = {
            **os.environ,
            "PYTHONPATH": str(ROOT / ".build/upstream"),
            "UCX_NET_DEVICES": "eth0" if namespace else "lo",
            **({"NIXL_UCX_TLS": "tcp,self"} if tcp else {}),
        }
        command = [*namespace, sys.executable, ROOT / "benchmarks/upstream_worker.py", role, str(nbytes), "200"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env=environment, **pipes)

    def send(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def receive(self):
        return pickle.load(self._process.stdout)

    def close(self):
        self._process.kill()
        self._process.wait()


def upstream(nbytes, source, targets, tcp, repeats=1):
    """Seconds until the last target has loaded, for each repeat, and then the idle source's share of a core."""
    with contextlib.closing(UpstreamProcess(source, "source", nbytes, tcp)) as serving:
        offer, times = serving.receive(), []
        for _ in range(repeats):
            with contextlib.ExitStack() as stack:
                readers = [
                    stack.enter_context(contextlib.closing(UpstreamProcess(t, "target", nbytes, tcp))) for t in targets
                ]
                for reader in readers:
                    reader.receive()
                for reader in readers:
                    reader.send(offer)
                times.append(max(reader.receive() for reader in readers))
        serving.send(1)
        return times, serving.receive()


class Plain:
    def __init__(self, host, nbytes):
        enter(host[0])
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if host[0] else "lo"
        self._address, self._data = host[1], torch.zeros(nbytes, dtype=torch.uint8)

    def broadcast(self, folder, rank, size):
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
        dist.barrier()
        started = time.monotonic()
        dist.broadcast(self._data, 0)
        return time.monotonic() - started

    def listen(self):
        self._listener = socket.create_server((self._address, 0))
        return self._listener.getsockname()

    def send(self):
        self._listener.accept()[0].sendall(self._data.numpy())

    def receive(self, address):
        started, rest = time.monotonic(), self._data.numpy().data
        with socket.create_connection(address) as sock:
            while rest:
                rest = rest[sock.recv_into(rest, 0, socket.MSG_WAITALL) :]
        return time.monotonic() - started


@contextlib.contextmanager
def _plain(nbytes, hosts):
    remotes = [Remote(Plain, host, nbytes) for host in hosts]
    try:
        yield remotes
    finally:
        for remote in remotes:
            remote.kill()


def gloo(nbytes, hosts):
    with _plain(nbytes, hosts) as ranks, tempfile.TemporaryDirectory() as folder:
        return max(finish_all([rank.begin("broadcast", folder, n, len(ranks)) for n, rank in enumerate(ranks)]))


def plain_socket(nbytes, hosts):
    with _plain(nbytes, hosts) as (sender, receiver):
        address = sender.listen()
        sender.begin("send")
        return receiver.receive(address)
