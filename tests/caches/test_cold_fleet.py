"""Restarts, holders and cold fleets. A rank compiles by writing the files."""

import shutil
import socket

import pytest

from modelexpress.load.vote import Ballot
from tests.caches.test_caches import FINISHED, Rank, files_in, plant
from tests.support.processes import finish_all, wait_until
from tests.support.workers import held

pytestmark = [pytest.mark.compile_cache, pytest.mark.slow]


class Replica(Rank):
    is_leader, start_limit = True, None

    def __init__(self, folder, host="pod", **options):
        socket.gethostname = lambda: host
        super().__init__(folder, **options)

    def vote(self, ballot: Ballot):
        return ballot

    def attempt(self, step):
        return step()

    def load(self):
        """Returns whether it has to compile."""
        self.caches.wait_if_another_compiles(self)
        return not FINISHED.items() <= files_in(self.folder).items()

    def compile(self, files=FINISHED):
        plant(self.folder, files)
        self.warm_up()


@pytest.fixture
def fleet(registry, spawn, tmp_path):
    def start(*folders):
        replicas = [spawn(Replica, tmp_path / folder, f"pod{n}") for n, folder in enumerate(folders)]
        finish_all([replica.begin("install") for replica in replicas])
        return replicas

    return start


def first_to_go_on(replicas):
    (first,) = wait_until(lambda: [replica for replica in replicas if not replica.is_busy()])
    assert first.finish()
    return first, [replica for replica in replicas if replica is not first]


@pytest.mark.parametrize("folders", ["abcd", "aaaa"])
def test_one_of_four_compiles(folders, fleet):
    owner, waiters = first_to_go_on([replica.begin("load") for replica in fleet(*folders)])
    owner.compile()
    assert finish_all(waiters) == [False] * 3


def test_another_compiles_if_the_first_dies(fleet):
    owner, waiters = first_to_go_on([replica.begin("load") for replica in fleet(*"abc")])
    owner.kill()
    successor, waiters = first_to_go_on(waiters)
    successor.compile()
    assert finish_all(waiters) == [False]


def test_all_go_on_if_the_first_has_nothing_to_share(fleet):
    owner, waiters = first_to_go_on([replica.begin("load") for replica in fleet(*"abc")])
    owner.compile({})
    assert finish_all(waiters) == [True, True]


def test_a_restart_waits_for_nobody_if_its_folder_has_been_warm(fleet, spawn, tmp_path):
    (first,) = fleet("a")
    first.load(), first.compile(), first.kill()
    (cold,) = fleet("b")
    wait_until(lambda: cold.install() and cold.run(is_cold))
    assert cold.load()
    restarted = spawn(Replica, tmp_path / "a", "new pod")
    restarted.install()
    assert not restarted.begin("load").finish(20)


def is_cold(replica):
    return replica.caches._cold is not None


def test_a_holder_keeps_caches_and_a_restart_pulls_only_those_that_it_lacks(fleet, start_holder, spawn, tmp_path):
    (first,) = fleet("a")
    start_holder("model")
    first.compile()
    wait_until(lambda: len(held()) == 2)
    first.kill()
    assert not fleet("b")[0].load()
    assert spawn(Replica, tmp_path / "b", "second pod").install().count("caches already present") == 2
    shutil.rmtree(tmp_path / "b/home")
    log = spawn(Replica, tmp_path / "b", "third pod").install()
    assert (log.count("caches already present"), log.count("caches installed")) == (1, 1)
    assert files_in(tmp_path / "b") == FINISHED
