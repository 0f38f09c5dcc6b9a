"""The verdicts of `verify --against`, with small HTTP servers standing in for the replicas."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from modelexpress.cli.verify.running import base_url, run
from modelexpress.errors import SettingsError


@pytest.fixture
def replica(stack, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def replica(*logprobs_by_rank, key=""):
        """Each data-parallel rank answers with the next of its logprobs."""
        ranks = [itertools.cycle(logprobs) for logprobs in logprobs_by_rank]

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                metrics = "".join(f'vllm:num_requests_running{{engine="{n}"}} 0\n' for n in range(len(ranks)))
                self.answer(metrics if self.path == "/metrics" else json.dumps({"data": [{"id": "m"}]}))

            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                logprob = next(ranks[int(self.headers.get("X-data-parallel-rank", 0))])
                self.answer(json.dumps({"choices": [{"logprobs": {"tokens": ["a"], "token_logprobs": [logprob]}}]}))

            def answer(self, text):
                self.send_response(401 if key and self.headers["Authorization"] != f"Bearer {key}" else 200)
                self.end_headers()
                self.wfile.write(text.encode())

        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return f"127.0.0.1:{server.server_port}"

    return replica


@pytest.mark.parametrize(
    ("ranks", "tolerance", "verdict"),
    [
        ([[-1], [-1]], 0, "PASSED: 8 tokens"),
        ([[-1], [-1.1]], 0, "FAILED: 4 logprobs differ"),
        ([[-1.1]], 0.2, "PASSED: 4 tokens"),
        ([[-1, -1, -2]], 0, "INCONCLUSIVE"),
    ],
)
def test_the_verdict(replica, capsys, ranks, tolerance, verdict):
    assert run([replica(*ranks)], replica([-1]), tolerance) == verdict.startswith("PASSED")
    assert verdict in capsys.readouterr().out


def test_each_replica_gets_its_own_key(replica):
    ours, theirs = replica([-1], key="a"), replica([-1], key="b")
    assert run([ours, "--api-key", "a", "b"], theirs, 0)
    with pytest.raises(SettingsError, match=f"{theirs} refuses that API key"):
        run([ours, "--api-key", "a"], theirs, 0)


def test_addresses():
    assert base_url("pod") == base_url("http://pod:8000/v1/") == "http://pod:8000"
    with pytest.raises(SettingsError, match="not the address of a running replica"):
        base_url("org/model")
