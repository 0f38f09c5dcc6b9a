"""`modelexpress selftest`, as users run it."""

import json
import re
import subprocess
import textwrap

import pytest

from tests.support.processes import MODELEXPRESS, free_port, run_command

SMALL = ["--gigabytes", "0.03"]
CASES = ["MoE weights", "a damaged piece", "a killed reader"]
# The resource tracker moves no bytes, and need not pay for the imports.
UNLESS_A_TRACKER = "import sys\nif 'resource_tracker import' not in sys.orig_argv[-1]:"
# Each is run by every process of the self-test, when it starts.
FAULTS = {
    "tcp damages": """
from modelexpress.transport.tcp import link as tcp
def fill(sock, buffers, stall, fill=tcp.fill):
    last = buffers[-1]
    fill(sock, buffers, stall)
    last[-1] ^= 1
tcp.fill = fill
""",
    "nixl drops": """
from modelexpress.transport.nixl import link as nixl
nixl.NixlLink._transfer = lambda *arguments: True
""",
    "the digest is blind": """
from modelexpress.pieces import regions
regions.HostMemory.digests = lambda self, runs: [bytes(16)] * len(runs)
""",
}


@pytest.mark.slow
def test_it_passes_here_whatever_a_fleet_has_set():
    fleet = {
        "MX_SERVER_ADDRESS": "127.0.0.1:1",
        "MX_TRANSPORT": "tcp",
        "MX_MAX_UPLOAD_RATE": "1kB",
        "MX_TLS_DIR": "/no",
    }
    done = run_command("selftest", "--json", *SMALL, env=fleet)
    report = json.loads(done.stdout)
    rows = [row for row in report["results"] if row["memory"] == "host"]
    assert done.returncode == 0 and report["passed"] and report["host"]["packages"]["torch"]
    assert [(r["transport"], r["case"], r["status"]) for r in rows] == [
        (transport, case, "pass") for transport in ("tcp", "nixl") for case in CASES
    ]
    assert all(row["bytes_per_second"] > 0 < row["raw_bytes_per_second"] for row in rows[:: len(CASES)])


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        ("tcp damages", r"fail  host +tcp +MoE weights .*failed its digest check"),
        ("nixl drops", r"fail  host +auto +MoE weights .*nixl failed: piece \d+ failed its digest check"),
        ("the digest is blind", r"fail  host +tcp +a damaged piece +a damaged piece was accepted"),
    ],
)
@pytest.mark.slow
def test_it_fails_when_a_part_is_broken(tmp_path, fault, line):
    (tmp_path / "sitecustomize.py").write_text(UNLESS_A_TRACKER + textwrap.indent(FAULTS[fault], "    "))
    done = run_command("selftest", *SMALL, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1 and re.search(line, done.stdout) and "FAILED" in done.stdout


@pytest.mark.sweep
def test_two_hosts(network, stack):
    (first, address), (second, _) = network.host(), network.host()

    def start(namespace, *arguments):
        # With a process namespace of its own, it cannot read the other's memory.
        apart = ["ip", "netns", "exec", namespace, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        process = subprocess.Popen([*apart, *MODELEXPRESS, "selftest", *arguments], stdout=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    listener = start(first, "--listen")
    assert "--from" in listener.stdout.readline()
    output = start(second, "--from", address, *SMALL).communicate(timeout=200)[0]
    assert re.search(r"pass  host +tcp +MoE weights +[\d.]+ GB/s, \d+% of", output) and "PASSED" in output
    assert re.search("skip  host +one-sided .*RDMA", output) and listener.wait(20) == 0


@pytest.mark.slow
def test_a_missing_listener_is_named_with_the_remedy():
    done = run_command("selftest", "--from", f"127.0.0.1:{free_port()}")
    assert done.returncode == 1 and "Run `modelexpress selftest --listen` there first" in done.stderr
