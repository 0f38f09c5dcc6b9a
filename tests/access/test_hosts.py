"""With no credential, a process keeps to its own host. Each host here is a network namespace."""

import functools
import logging.handlers
import signal
import subprocess

import pytest
import trustme

from tests.support.hooks import note_waits, wait_for_waits
from tests.support.network import enter
from tests.support.processes import MODELEXPRESS, RemoteError, fork_command, wait_until
from tests.support.servers import certificates
from tests.support.workers import Worker, listed_loads

HOW_TO = "Make a token with `openssl rand -hex 32`"


class OnHost(Worker):
    def __init__(self, host, **settings):
        enter(host[0])
        logging.getLogger("modelexpress").addHandler(handler := logging.handlers.BufferingHandler(100))
        self._records = handler.buffer
        super().__init__(**settings)

    def log(self):
        return "\n".join(record.getMessage() for record in self._records)


@pytest.fixture
def on_the_hub(network, start_registry, monkeypatch):
    def start(**env):
        registry = start_registry(host=network.hub_address, prepare=functools.partial(enter, network.hub), env=env)
        monkeypatch.setenv("MX_SERVER_ADDRESS", registry.address)
        return registry

    monkeypatch.delenv("UCX_NET_DEVICES")
    return start


def listening(host):
    sockets = subprocess.check_output(["ss", "--net", host[0], "-Hltn"], text=True)
    return {line.split()[3].rpartition(":")[0].strip("[]").removeprefix("::ffff:") for line in sockets.splitlines()}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.77.0.254"])
@pytest.mark.slow
def test_the_registry_refuses_to_listen_beyond_loopback(network, host):
    command = ["ip", "netns", "exec", network.hub, *MODELEXPRESS, "serve", "--host", host]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and HOW_TO in done.stderr and len(done.stderr.splitlines()) == 1


def test_tls_that_asks_callers_for_nothing_is_no_credential(tmp_path):
    done = fork_command("serve", "--host", "10.77.0.254", env={"MX_TLS_DIR": certificates(tmp_path, trustme.CA())})
    assert done.returncode == 1 and HOW_TO in done.stderr


@pytest.mark.parametrize("transport", ["auto", "nixl"])
@pytest.mark.slow
def test_a_closed_worker_serves_only_its_own_host(network, on_the_hub, spawn, transport):
    on_the_hub(MX_TRUSTED_NETWORK="true")
    here, there = network.host(), network.host()
    source = spawn(OnHost, here, worker_host=here[1], transport=transport)
    source.share(1)
    assert listening(here) == {"127.0.0.1"} and HOW_TO in source.log()
    with pytest.raises(RemoteError, match="did not answer"):
        spawn(OnHost, there, trusted_network=True).load()
    assert spawn(OnHost, here).load().origin == "peer"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({}, HOW_TO), ({"auth_token": "secret"}, "the registry demands no token"), ({"trusted_network": True}, "")],
)
@pytest.mark.slow
def test_a_source_that_anyone_could_have_listed_supplies_only_a_trusted_network(
    network, on_the_hub, spawn, settings, reason
):
    on_the_hub(MX_TRUSTED_NETWORK="true")
    spawn(OnHost, network.host(), trusted_network=True).share(2)
    target = spawn(OnHost, network.host(), **settings)
    report = target.load(1)
    assert reason in report.reason and target.holds(1 if reason else 2)


@pytest.mark.parametrize("credential", ["token", "mutual TLS"])
@pytest.mark.slow
def test_a_credential_opens_the_way_and_a_stranger_gets_and_gives_nothing(
    network, on_the_hub, spawn, tmp_path, credential
):
    settings = {"auth_token": "secret"}
    if credential == "mutual TLS":
        settings = {"tls_dir": certificates(tmp_path, trustme.CA(), names=[network.hub_address, "modelexpress-peer"])}
        settings["tls_mutual"] = "true"
    on_the_hub(**{f"MX_{name.upper()}": value for name, value in settings.items()})
    stranger = spawn(OnHost, network.host(), trusted_network=True)
    stranger.share(2)
    source, target = (spawn(OnHost, network.host(), **settings) for _ in range(2))
    assert source.load(1).origin == "storage" and target.load().origin == "peer" and target.holds(1)
    assert stranger.load(3).origin == "storage"


def states(worker):
    return sorted(load["state"] for load in listed_loads(auth_token="secret"))


@pytest.mark.slow
def test_a_waiter_with_a_token_can_ask_another_host_while_the_registry_is_frozen(network, on_the_hub, spawn, tmp_path):
    registry, settings = on_the_hub(MX_AUTH_TOKEN="secret"), {"auth_token": "secret", "transport": "tcp"}
    owner, waiter, observer = (spawn(OnHost, network.host(), registry_timeout=1, **settings) for _ in range(3))
    owner.begin("load", 1, storage_seconds=120, note=tmp_path / "reads", until=tmp_path / "done")
    wait_until((tmp_path / "reads").exists)
    waiter.run(note_waits, tmp_path)
    waiter.begin("load", 1)
    wait_until(lambda: observer.run(states) == ["storage", "waiting"])
    registry.signal(signal.SIGSTOP)
    wait_for_waits(tmp_path, count=3, lasting=2)  # Past its patience, only the owner's word keeps it waiting.
    registry.signal(signal.SIGCONT)
    (tmp_path / "done").touch()
    assert (owner.finish().origin, waiter.finish().origin) == ("storage", "peer")


def test_a_closed_worker_that_cannot_bind_its_loopback_address_listens_nowhere(network, on_the_hub, spawn):
    on_the_hub(MX_TRUSTED_NETWORK="true")
    host = network.host()
    subprocess.run(["ip", "-n", host[0], "-6", "addr", "flush", "dev", "lo"], check=True)
    source = spawn(OnHost, host, worker_host="::1")
    source.share(1)
    assert not listening(host) and "cannot listen on ::1" in source.log()


def test_a_closed_worker_may_be_given_a_name_for_loopback(registry, spawn):
    spawn(Worker, worker_host="127.1").share(1)
    assert spawn(Worker).load().origin == "peer"
