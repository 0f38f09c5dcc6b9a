"""What the benchmarks time: this package, upstream's transfer code, a gloo broadcast and a plain socket."""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from statistics import median

import torch
import torch.distributed as dist

import modelexpress as mx
from modelexpress.access import tls
from modelexpress.selftest import sockets
from tests.support.network import enter
from tests.support.processes import MODELEXPRESS, ROOT, RegistryProcess, Remote, finish_all
from tests.support.workers import IDENTITY, Worker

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

    def forget_pages(self):
        """As in a model that has just been allocated."""
        self.weights = {name: torch.empty_like(tensor) for name, tensor in self.weights.items()}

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
        settings["auth_token"] = token = "benchmark"
        registry = RegistryProcess(env={"MX_TLS_DIR": settings.get("tls_dir", ""), "MX_AUTH_TOKEN": token}, **where)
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


def ours_on_one_host(nbytes, count, transport, repeats, untouched=False, **settings):
    """One source, and a new target process for each repeat."""
    results = []
    with Fleet(nbytes, count, transport=transport, **settings) as fleet:
        fleet.sources([LOOPBACK])
        for _ in range(repeats):
            (target,) = fleet.workers([LOOPBACK])
            if untouched:
                target.forget_pages()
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

    def start_sending(self, setup, tls_dir):
        # Some processors skip writing zeros over zeros, so both sides hold what our own workers hold.
        self._data.fill_(1)
        certificates = tls.for_server(mx.Settings(tls_dir=tls_dir))
        context = certificates and certificates.as_server[False]
        return self._address, sockets.start_sending(self._data.numpy().data, self._address, *setup, context)

    def receive(self, address, setup, tls_dir):
        self._data.zero_()
        certificates = tls.for_client(mx.Settings(tls_dir=tls_dir))
        rate = sockets.receive(self._data.numpy().data, *address, setup[0], certificates and certificates.as_client)
        return len(self._data) / rate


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


def plain_sockets(nbytes, hosts, setups=((1, 0),), repeats=1, tls_dir=""):
    """The median seconds of the best of these numbers of streams and buffer sizes."""
    with _plain(nbytes, hosts) as (sender, receiver):
        return min(
            median(receiver.receive(sender.start_sending(setup, tls_dir), setup, tls_dir) for _ in range(repeats))
            for setup in setups
        )
