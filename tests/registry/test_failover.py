"""A store that changes its primary: real servers and Sentinels, of Valkey and of Redis 6."""

import asyncio
import contextlib
import re
import signal
import subprocess

import pytest
import redis
import trustme

from modelexpress.errors import SettingsError, StoreError
from modelexpress.registry.stores import redis_link
from modelexpress.registry.stores.redis_store import RedisStore
from modelexpress.registry.stores.redis_url import RedisUrl
from tests.registry.test_replicated import BEAT, is_healthy, ready
from tests.support.processes import TOOLS, free_port, wait_until
from tests.support.servers import REDIS_6, Forwarder, Valkey, certificates
from tests.support.workers import IDENTITY, random_weights, same

both = pytest.mark.parametrize("program", [TOOLS / "valkey-server", REDIS_6], ids=["valkey", "redis 6"])


class Servers:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder

    def server(self, *options, **keywords):
        quick = ["--dir", self._folder, "--dbfilename", f"{free_port()}.rdb", "--repl-diskless-sync-delay", 0]
        server = Valkey(*quick, *options, **keywords)
        self._stack.callback(server.kill)
        return server

    def pair(self, program):
        primary = self.server(program=program)
        primary.skip_recovery()
        replica = self.server("--replicaof", "127.0.0.1", primary.port, program=program)
        wait_until(lambda: replica.command("INFO")["master_link_status"] == "up")
        return primary, replica

    def sentinel(self, primary, *lines, program=TOOLS / "valkey-server", quorum=1, port_option="port"):
        """Its process, with `address` and `port`."""
        port = free_port()
        watch = [f"monitor main 127.0.0.1 {primary.port} {quorum}", "down-after-milliseconds main 1000"]
        watch = [f"sentinel {line}" for line in [*watch, "failover-timeout main 2000"]]
        (config := self._folder / f"{port}.conf").write_text(
            "\n".join(["bind 127.0.0.1", "port 0", f"{port_option} {port}", *watch, *lines, ""])
        )
        process = self._stack.enter_context(
            subprocess.Popen([program, config, "--sentinel"], stdout=subprocess.DEVNULL)
        )
        self._stack.callback(process.kill)
        process.port, process.address = port, f"127.0.0.1:{port}"
        return process


@pytest.fixture
def servers(stack, tmp_path):
    return Servers(stack, tmp_path)


@pytest.fixture
def open_store(stack):
    """Gives a function that checks the store once: whether it is recovering, or the error's text."""
    loop = asyncio.new_event_loop()
    stack.callback(loop.close)

    def open_store(url):
        store = RedisStore(url, recovery_seconds=60)
        stack.callback(lambda: loop.run_until_complete(store.close()))

        def check():
            try:
                loop.run_until_complete(store.check())
                return loop.run_until_complete(store.is_recovering())
            except StoreError as error:
                return str(error)

        return check

    return open_store


def ask(sentinel, *words):
    with contextlib.suppress(redis.RedisError), redis.Redis("127.0.0.1", sentinel.port, protocol=2) as client:
        return client.execute_command("SENTINEL", *words)


def knows(sentinel, others):
    state = ask(sentinel, "MASTER", "main") or []
    state = dict(zip(state[::2], state[1::2], strict=True))
    return (state.get(b"num-slaves"), state.get(b"num-other-sentinels")) == (b"1", b"%d" % others)


@both
@pytest.mark.slow
def test_sentinels_replace_a_dead_primary_and_the_next_load_reads_no_storage(
    servers, start_registry, new_peer, program
):
    primary, replica = servers.pair(program)
    sentinels = [servers.sentinel(primary, program=program, quorum=2) for _ in range(3)]
    registry = start_registry(store=f"redis+sentinel://{','.join(s.address for s in sentinels)}/main", env=BEAT)
    settings = {"server_address": registry.address, "transport": "tcp", "heartbeat_interval_secs": 1}
    new_peer(**settings).share(IDENTITY, rank=0, weights=random_weights(1))
    wait_until(lambda: all(knows(sentinel, 2) for sentinel in sentinels), timeout=30)
    primary.kill()
    wait_until(lambda: not is_healthy(registry.address))
    wait_until(lambda: is_healthy(registry.address) and ready(registry.address), timeout=60)
    assert replica.command("INFO")["role"] == "master"
    weights = random_weights(0)
    assert new_peer(**settings).load(IDENTITY, rank=0, weights=weights).origin == "peer"
    assert same(weights, random_weights(1))


def test_the_newest_failover_counts_though_one_sentinel_hangs_and_one_names_a_primary_that_lives_on(
    servers, stack, open_store
):
    old, new = servers.server(), servers.server()
    for server in (old, new):
        server.skip_recovery()
    frozen, stale = servers.sentinel(old), servers.sentinel(old)
    wait_until(lambda: ask(frozen, "MASTER", "main") and ask(stale, "MASTER", "main"))
    frozen.send_signal(signal.SIGSTOP)
    later = Forwarder([])
    stack.callback(later.close)
    check = open_store(f"redis+sentinel://{frozen.address},{stale.address},{later.address}/main")
    assert wait_until(lambda: check() is False) and not new.command("EXISTS", "mx:1:recovering")

    current = servers.sentinel(new, "sentinel config-epoch main 7")
    later.ports.append(current.port)
    assert wait_until(lambda: check() is True) and new.command("EXISTS", "mx:1:recovering")

    for sentinel in (stale, current):
        sentinel.kill()
    new.command("CLIENT", "KILL", "TYPE", "normal")
    assert wait_until(lambda: check() is True)


DEMOTIONS = {
    "READONLY": [],
    "MASTERDOWN": [("replica-serve-stale-data", "no")],
    "a replica that takes writes": [("replica-read-only", "no")],
    "NOREPLICAS": [("min-replicas-to-write", 1)],
}


@pytest.mark.slow
@both
@pytest.mark.parametrize("demotion", DEMOTIONS)
def test_a_demoted_primary_behind_a_stable_address_is_left(servers, stack, open_store, program, demotion):
    old, new = servers.server(program=program), servers.server(program=program)
    for server in (old, new):
        server.skip_recovery()
    service = stack.enter_context(contextlib.closing(Forwarder([old.port])))
    check = open_store(f"redis://{service.address}")
    assert check() is False
    service.ports[:] = [new.port]
    for setting in DEMOTIONS[demotion]:
        old.command("CONFIG", "SET", *setting)
    if demotion != "NOREPLICAS":
        old.command("REPLICAOF", "127.0.0.1", free_port())
    assert wait_until(lambda: check() is True) and new.command("EXISTS", "mx:1:recovering")


@both
def test_a_failover_is_noticed_from_a_script_by_a_user_who_may_not_read_info(servers, stack, program):
    old, new = (servers.server(program=program) for _ in range(2))
    for server in (old, new):
        server.command("ACL", "SETUSER", "mx", "on", ">p/@+", "~*", "+@all", "-@dangerous")
    service = stack.enter_context(contextlib.closing(Forwarder([old.port])))
    link, loop = redis_link.RedisLink(f"redis://mx:p%2F%40+@{service.address}"), asyncio.new_event_loop()
    stack.callback(loop.close)
    stack.callback(lambda: loop.run_until_complete(link.close()))

    def write():
        loop.run_until_complete(link.call("EVAL", "redis.call('SET', 'key', 1)", 0))

    write()
    service.ports[:] = [new.port]
    old.command("REPLICAOF", "127.0.0.1", free_port())
    with pytest.raises(StoreError, match=r"READONLY|read only"):
        write()
    write()
    assert new.command("EXISTS", "key")


@both
def test_a_server_that_is_loading_is_left(servers, stack, open_store, program):
    slow = ["--key-load-delay", 200_000, "--rdbcompression", "no"]
    old, new = servers.server(*slow, program=program), servers.server(program=program)
    for key in range(40):
        old.command("SETRANGE", key, 2 << 20, "x")  # While it loads, a server answers after each 2 MiB.
    old.command("SAVE")
    old.kill()
    old.start()
    service = stack.enter_context(contextlib.closing(Forwarder([old.port])))
    check = open_store(f"redis://{service.address}")
    assert "loading the dataset" in check()
    service.ports[:] = [new.port]
    assert check() is True


def test_sentinel_with_tls_two_passwords_and_a_database(servers, open_store, tmp_path):
    folder = certificates(tmp_path / "tls", trustme.CA())
    tls = {"cert-file": f"{folder}/tls.crt", "key-file": f"{folder}/tls.key", "ca-cert-file": f"{folder}/ca.crt"}
    options = [word for name, value in tls.items() for word in (f"--tls-{name}", value)]
    primary = servers.server(*options, "--requirepass", "hunter2", port_option="--tls-port")
    lines = [f"tls-{name} {value}" for name, value in tls.items()]
    lines += ["tls-replication yes", "requirepass hunter2+/", "sentinel auth-pass main hunter2"]
    sentinel = servers.sentinel(primary, *lines, port_option="tls-port")
    files = f"ssl_ca_certs={folder}/ca.crt&ssl_certfile={folder}/tls.crt&ssl_keyfile={folder}/tls.key"
    url = f"rediss+sentinel://:hunter2@{sentinel.address}/main/3?{files}&sentinel_password=hunter2+%2F"
    check = open_store(url)
    wait_until(lambda: check() is True)
    with redis.Redis.from_url(f"rediss://:hunter2@127.0.0.1:{primary.port}/3?{files}", protocol=2) as client:
        assert client.exists("mx:1:alive")
    for wrong, cause in [
        (url + "x", "Check sentinel_password"),
        (url.partition("&sentinel_")[0], "Check sentinel_password"),
        (url.replace("/main", "/other"), "No such master"),
        (url.replace(":hunter2@", ":hunter2x@"), "password"),
        (url.replace(f"ssl_ca_certs={folder}/ca.crt&", ""), "certificate verify failed"),
    ]:
        assert cause in (message := open_store(wrong)()) and "hunter2" not in message


def test_the_wrong_kind_of_server_is_named(servers, open_store, redis_6, monkeypatch):
    sentinel, replica = servers.sentinel(redis_6), servers.server("--replicaof", "127.0.0.1", free_port())
    wait_until(lambda: ask(sentinel, "MASTER", "main"))
    assert "it is a Sentinel" in open_store(f"redis://{sentinel.address}")()
    assert "it is a replica" in open_store(replica.url)()
    assert "no Sentinel names the master 'main'" in open_store(f"redis+sentinel://127.0.0.1:{redis_6.port}/main")()
    # conda-forge has no release that is really too old.
    monkeypatch.setattr(redis_link, "OLDEST", (7, 0))
    assert re.search(r"it is Redis 6\.2\.\d+, and the oldest that works is 7\.0", open_store(redis_6.url)())


def test_a_url_with_sentinels():
    url = RedisUrl.parse("Valkey+Sentinel://a, [::1]:9,[::2]/my%20main/")
    assert ([str(host) for host in url.hosts], url.master) == (["a:26379", "[::1]:9", "[::2]:26379"], "my main")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis+sentinel://:hunter2@a", "lacks the master's name"),
        ("redis://:hunter2@a:26379,b:26379/main", "write redis\\+sentinel"),
        ("redis+sentinel://:hunter2@a/main/one", "is invalid"),
        ("redis+sentinel://:hunter2#x@a/main", "percent-encoded"),
        ("redis://:hunter2?x@a", "percent-encoded"),
        ("redis://a?sentinel_password=hunter2", "is invalid"),
    ],
)
def test_a_bad_url_is_explained(url, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        RedisUrl.parse(url)
    assert "hunter2" not in str(caught.value)
