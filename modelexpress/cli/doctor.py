"""modelexpress doctor"""

import importlib.metadata
import importlib.util
import json
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from modelexpress import p2p_pb2 as pb
from modelexpress.access import hosts, tls, tokens
from modelexpress.errors import BusyError, ModelExpressError, RegistryError, TokenError
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.client.trust import Trust
from modelexpress.settings import Address, Settings
from modelexpress.settings.fields import take_ignored
from modelexpress.text import size_text, table
from modelexpress.transport.nixl.nics import Port, active_ports
from modelexpress.wire import swarm_pb2

_CAP_IPC_LOCK = 1 << 14
_PROBE_SECONDS = 120


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str


def run(as_json: bool) -> bool:
    """Whether a worker here could load from peers."""
    checks = list(_checks())
    ready = all(check.status != "fail" for check in checks)
    if as_json:
        print(json.dumps({"ready": ready, "checks": [check._asdict() for check in checks]}, indent=2))
    else:
        print("\n".join(table([(check.status, check.name, check.detail) for check in checks])))
        print("To move real bytes over each transport and measure them, run: modelexpress selftest")
    return ready


def _checks() -> Iterator[Check]:
    ignored = " ".join(note.text for note in take_ignored())
    try:
        settings = Settings()
        tokens.tokens(settings)
        tls.for_client(settings)
    except ModelExpressError as error:
        yield Check("settings", "fail", f"{error}; {ignored}" if ignored else str(error))
        return
    yield Check("settings", "warn" if ignored else "ok", ignored or "all valid")
    yield from _registry(settings)
    yield _tls(settings)
    ports, nixl = active_ports(), _nixl(settings)
    yield nixl
    named = ", ".join(f"{port.name} ({port.rate:g} Gb/s)" for port in ports)
    yield Check("rdma", "ok" if ports else "warn", named or "no active port that this process may open")
    yield locked_memory(ports, resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], _may_lock_any())
    yield transport(settings, nixl.status == "ok", ports)


def _registry(settings: Settings) -> Iterator[Check]:
    if not settings.server_address:
        yield Check("registry", "fail", "MX_SERVER_ADDRESS is not set, so every load reads storage")
        return
    registry = Connection(Address.parse(settings.server_address), settings, timeout=3)
    request = pb.ListSourcesRequest(limit=1)
    try:
        registry.call("ListSources", request)
        has_swarm = registry.call_swarm("Sync", swarm_pb2.SyncRequest(state=swarm_pb2.SyncRequest.GONE)) is not None
        token = _token(settings)
        host = registry.worker_host()
        peer = _peer(registry, settings)
    except RegistryError as error:
        if isinstance(error, TokenError):
            yield Check("registry", "ok", f"{registry.address} answers")
        yield Check("token" if isinstance(error, TokenError) else "registry", "fail", str(error))
        return
    if has_swarm:
        yield Check("registry", "ok", f"{registry.address} answers; peers will reach this host at {host}")
    else:
        yield Check(
            "registry", "warn", f"{registry.address} has no swarm service: no relaying, and no cold-start claim"
        )
    yield token
    yield peer


def _peer(registry: Connection, settings: Settings) -> Check:
    if not importlib.util.find_spec("numpy"):
        return Check("peer", "warn", 'not tried, since this is no worker\'s environment: pip install ".[nixl]"')
    from modelexpress.cli.reach import try_sources

    if not (tried := try_sources(registry, Trust(settings))):
        return Check("peer", "warn", "none is listed yet. Run this again once a replica has started.")
    if not (failures := [f"{address}: {why}" for address, why in tried.items() if why]):
        return Check("peer", "ok", f"read from {', '.join(tried)}")
    if all(isinstance(why, BusyError) for why in tried.values() if why):
        return Check("peer", "warn", f"{'; '.join(failures)}. Run this again once those have loaded.")
    remedy = "Allow traffic between workers on the 64 ports from MX_WORKER_GRPC_PORT and from MX_WORKER_DATA_PORT."
    return Check("peer", "fail" if len(failures) == len(tried) else "warn", f"{'; '.join(failures)}. {remedy}")


def _token(settings: Settings) -> Check:
    if settings.is_closed:
        is_local = hosts.is_loopback(Address.parse(settings.server_address).host)
        return Check("token", "ok" if is_local else "fail", f"none, so peers are this host's only. {hosts.HOW_TO_OPEN}")
    if not tokens.tokens(settings):
        if settings.tls_mutual:
            return Check("token", "ok", "none; callers show a certificate instead")
        return Check("token", "warn", "none, and MX_TRUSTED_NETWORK lets anyone who can connect read the weights")
    if Trust(settings).registry_demands_token():
        return Check("token", "ok", "accepted, and required")
    effect = "" if settings.trusted_network or settings.tls_dir else ", so nothing is pulled from other hosts"
    return Check("token", "warn", f"set here, but the registry also answers callers without one{effect}")


def _tls(settings: Settings) -> Check:
    if not settings.tls_dir:
        return Check("tls", "ok", "off between workers")
    try:
        tls.check_as_peer(settings)
    except ModelExpressError as error:
        return Check("tls", "fail", str(error))
    return Check("tls", "ok", "mutual" if settings.tls_mutual else "on")


def _nixl(settings: Settings) -> Check:
    """In a process of its own, since a broken driver can crash or hang whoever loads it."""
    broken: Literal["warn", "fail"] = "fail" if settings.transport == "nixl" else "warn"
    if missing := [name for name in ("torch", "nixl") if importlib.util.find_spec(name) is None]:
        return Check("nixl", broken, f'{missing[0]} is not installed. A worker needs: pip install ".[nixl]"')
    command = [sys.executable, "-c", f"from {__name__} import probe_nixl; probe_nixl()"]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return Check("nixl", broken, f"it did not start in {_PROBE_SECONDS} s")
    if probe.returncode:
        return Check("nixl", broken, (probe.stderr.splitlines() or [f"it crashed ({probe.returncode})"])[-1])
    return Check("nixl", "ok", probe.stdout.splitlines()[-1])


def probe_nixl() -> None:
    from modelexpress.pieces.regions import HOST_DEVICE
    from modelexpress.transport.nixl.agent import Agent, backend_name

    settings = Settings()
    try:
        agent = Agent(settings, HOST_DEVICE, serving=False)
    except ModelExpressError as error:
        sys.exit(str(error))
    plugins = ", ".join(sorted(agent.native.getAvailPlugins()))
    agent.close()
    print(f"{importlib.metadata.version('nixl')}; {backend_name(settings)} starts; back ends: {plugins}")


def _may_lock_any() -> bool:
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK)


def locked_memory(ports: list[Port], limit: int, may_lock_any: bool) -> Check:
    if limit == resource.RLIM_INFINITY or may_lock_any:
        return Check("memlock", "ok", "unlimited" if limit == resource.RLIM_INFINITY else "lifted by IPC_LOCK")
    if not ports:
        return Check("memlock", "ok", f"{size_text(limit)}, which only RDMA would need raised")
    remedy = "Run `ulimit -l unlimited`, or give the container runtime LimitMEMLOCK=infinity."
    return Check("memlock", "warn", f"{size_text(limit)}, and RDMA must lock all that it registers. {remedy}")


def transport(settings: Settings, has_nixl: bool, ports: list[Port]) -> Check:
    if not has_nixl:
        auto = "auto takes tcp"
    elif ports:
        auto = "auto takes nixl from peers with RDMA, and tcp from others"
    else:
        auto = "auto takes tcp, and nixl only from processes whose memory this one can read"
    if settings.transport == "nixl" and not ports:
        return Check("transport", "warn", f"nixl is forced with no RDMA, so a reader can crash a source; {auto}")
    return Check("transport", "ok", auto if settings.transport == "auto" else f"{settings.transport} is forced; {auto}")
