"""modelexpress selftest"""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import socket

import torch

from modelexpress.errors import SettingsError
from modelexpress.selftest.cases import Result, local_listener, run_all
from modelexpress.selftest.listener import Listener, serve_one_test, settings_for_test
from modelexpress.settings import Address
from modelexpress.text import plain
from modelexpress.transport.nixl.agent import backend_name
from modelexpress.transport.nixl.nics import active_ports


def listen(port: int) -> None:
    settings_for_test()  # A bad setting is reported here, and not on the other host.
    both = socket.has_dualstack_ipv6()
    try:
        server = socket.create_server(
            ("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
        )
    except OSError as error:
        raise SettingsError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    with server:
        port = server.getsockname()[1]
        print(f"On the other host, run: modelexpress selftest --from {socket.gethostname()} --port {port}", flush=True)
        serve_one_test(server)


def run(source: str | None, port: int, gigabytes: float | None, as_json: bool) -> bool:
    """Whether every case that could run has passed."""
    host, results = _describe_host(), []
    with contextlib.closing(Listener(_address(source, port))) if source else local_listener() as listener:
        for result in run_all(listener, int(gigabytes * 1e9) if gigabytes else None):
            results.append(result)
            if not as_json:
                print(_line(result), flush=True)
    failed = sum(result.status == "fail" for result in results)
    if as_json:
        report = {"passed": not failed, "host": host, "from": source, "results": list(map(dataclasses.asdict, results))}
        print(json.dumps(report, indent=2))
    else:
        print(
            f"FAILED: {failed} of {len(results)}. For a report to attach to a bug, add --json." if failed else "PASSED"
        )
    return not failed


def _address(source: str, port: int) -> Address:
    """A port in `source` wins. An IPv6 address needs brackets only then."""
    host = source.strip()
    if host.count(":") == 1 or "]:" in host:
        return Address.parse(host)
    return Address(host.strip("[]"), port)


def _line(result: Result) -> str:
    detail = plain(result.detail)
    if (rate := result.bytes_per_second) and (raw := result.raw_bytes_per_second):
        detail = f"{rate / 1e9:.2f} GB/s, {rate / raw:.0%} of this path's raw {raw / 1e9:.2f} GB/s"
    return f"{result.status}  {result.memory:15}  {result.transport:9}  {result.case:18}  {detail}".rstrip()


def _describe_host() -> dict[str, object]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "cores": len(os.sched_getaffinity(0)),
        "packages": {name: installed.get(name) for name in ("modelexpress", "torch", "triton", "nixl")},
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "rdma": [f"{port.name} ({port.rate:g} Gb/s)" for port in active_ports()],
        "nixl_backend": backend_name(settings_for_test()),
        "environment": {name: value for name, value in os.environ.items() if name.startswith(("UCX_", "PYTORCH_"))},
    }
