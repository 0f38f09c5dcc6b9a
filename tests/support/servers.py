"""A real Valkey, certificates, and a stand-in for a Kubernetes Service."""

import contextlib
import itertools
import select
import socket
import subprocess
import threading

import redis

from tests.support.processes import ROOT, TOOLS, free_port, wait_until

REDIS_6 = ROOT / ".build/redis6/bin/redis-server"


class Valkey:
    def __init__(self, *options, port_option="--port", program=TOOLS / "valkey-server"):
        self._program = program
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._options = ["--bind", "127.0.0.1", "--save", "", "--port", 0, port_option, self.port, *options]
        self.start()

    def start(self):
        self.process = subprocess.Popen([self._program, *map(str, self._options)], stdout=subprocess.DEVNULL)

        def is_listening():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", self.port))

        wait_until(is_listening)

    def skip_recovery(self):
        """As if it had long been in use. A registry cannot tell a new store from one that has lost its data."""
        self.command("SET", "mx:1:alive", 1)

    def command(self, *words):
        with redis.Redis.from_url(self.url, protocol=2) as client:
            return client.execute_command(*words)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Forwarder:
    """Passes each connection to the next port that accepts it, and keeps all that it has passed on."""

    def __init__(self, ports):
        self.ports, self.seen = list(ports), bytearray()
        self.flowing = threading.Event()  # Clear it to hold all traffic back.
        self.flowing.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            for turn in itertools.count():
                threading.Thread(target=self._pass_on, args=(self._listener.accept()[0], turn), daemon=True).start()

    def _pass_on(self, client, turn):
        with client:
            for step in range(len(self.ports)):
                port = self.ports[(turn + step) % len(self.ports)]
                with (
                    contextlib.suppress(ConnectionRefusedError),
                    socket.create_connection(("127.0.0.1", port)) as server,
                ):
                    self._copy({client: server, server: client})
                    return

    def _copy(self, other):
        with contextlib.suppress(OSError):
            while ready := select.select(list(other), [], [], 60)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                self.seen += data
                self.flowing.wait(60)
                other[ready[0]].sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)


def certificates(folder, authority, names=("modelexpress-peer", "127.0.0.1"), trusts=None):
    """Fills a folder for MX_TLS_DIR. With no names it gets only ca.crt."""
    folder.mkdir(exist_ok=True)
    (trusts or authority).cert_pem.write_to_path(folder / "ca.crt")
    if names:
        leaf = authority.issue_cert(*names)
        leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
        leaf.private_key_pem.write_to_path(folder / "tls.key")
    return str(folder)


def listening_exporter(weights, settings):
    """A TCP exporter with a data port of its own, which closes with it."""
    from modelexpress.transport.tcp.server import TcpExporter, TcpServer

    (server := TcpServer(settings)).listen("127.0.0.1")
    exporter = TcpExporter(weights, server)
    close = exporter.close
    exporter.close = lambda: (close(), server.close())
    return exporter
