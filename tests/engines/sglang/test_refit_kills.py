"""SGLang servers through 60 kills."""

import functools
from collections import Counter
from pathlib import Path

import pytest

import modelexpress as mx
from tests.engines.sglang.ranks import PEERS
from tests.refit.kills import Watched, sweep

pytestmark = [pytest.mark.sglang, pytest.mark.refit, pytest.mark.sweep]

VICTIMS = Counter(trainer=36, registry=16, rank=8)


def name_processes():
    """The library that SGLang uses for this does nothing in a process whose environment has been replaced."""
    import setproctitle

    setproctitle.setproctitle = Path("/proc/self/comm").write_text


class Server(Watched):
    rank_title = "sglang::schedul"

    def __init__(self, server):
        self._server, self.url, self.pid = server, server.url, server.process.pid
        self.answers, self.close = server.answers, server.kill

    def version(self):
        return self._server.version

    def is_paused(self):
        """SGLang does not say, and holds the requests instead."""
        return False


@pytest.mark.timeout(2400)
def test_it_serves_one_whole_version_and_names_it_or_refuses(checkpoint, start_registry, spawn, serve, monkeypatch):
    folders = [checkpoint("moe", seed) for seed in (1, 2, 3)]
    update = functools.partial(mx.update_sglang, api_key="test")

    def start(tp):
        return Server(serve(folders[0], *PEERS, "--tp-size", tp, before=name_processes))

    outcomes = sweep(VICTIMS, start, update, folders, start_registry, spawn, monkeypatch)
    assert outcomes.keys() >= {("trainer", "old"), ("trainer", "new"), ("rank", "refuses")}
    assert not outcomes["trainer", "refuses"]  # It finishes an install by itself.
