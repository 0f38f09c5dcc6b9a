"""A holder that is killed, or whose files are damaged, serves no wrong byte and recovers unaided."""

import contextlib
import itertools
import os
import random
import shutil
import signal

import pytest

import modelexpress as mx
from modelexpress.errors import LoadError
from modelexpress.serve import metrics
from tests.hold.test_holder import load
from tests.support.processes import wait_until
from tests.support.workers import IDENTITY, held, random_weights


def overwrite(path, at):
    with open(path, "r+b") as file:
        file.seek(at % path.stat().st_size)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ 1]))


DAMAGE = {
    "a bit of a piece": lambda folder, at: overwrite(folder / "pieces", 4096 + at % (6 << 20)),
    "a bit of the header": lambda folder, at: overwrite(folder / "pieces", at % 20),
    "a bit of the record": lambda folder, at: overwrite(folder / "record", at),
    "pieces cut short": lambda folder, at: os.truncate(folder / "pieces", at % (6 << 20)),
    "record cut short": lambda folder, at: os.truncate(folder / "record", at % 100),
    "pieces gone": lambda folder, at: (folder / "pieces").unlink(),
    "copy gone": lambda folder, at: shutil.rmtree(folder),
}


def wrong_pieces():
    return metrics.DIGEST_FAILURES._value.get()


@pytest.fixture
def share(new_peer):
    def share(megabytes=6):
        (peer := new_peer()).share(IDENTITY, 0, random_weights(1, megabytes))
        return peer

    return share


@pytest.mark.slow
@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_without_a_reader_and_mended(damage, is_running, share, start_holder):
    source, holder = share(), start_holder()
    wait_until(lambda: "pulled in" in holder.log)
    if not is_running:
        holder.kill()
    DAMAGE[damage](holder.copies()[0], 3_000_001)
    holder = holder if is_running else start_holder()
    wait_until(lambda: holder.log.count("pulled in") == 1 + is_running)
    source.close()
    assert load().transport == "file"


def never_check():
    from modelexpress.hold import store
    from modelexpress.hold.copy import Copy

    Copy.check, store._BUFFER_BYTES = lambda self: None, 300_000


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_reader_that_comes_before_the_check_gets_no_wrong_byte_from_the_holder(transport, share, start_holder):
    source, holder = share(), start_holder(prepare=never_check)
    wait_until(held)
    source.close()
    load(transport="tcp")
    overwrite(holder.copies()[0] / "pieces", 3_000_000)
    before = wrong_pieces()
    with pytest.raises(LoadError):
        load(transport=transport)
    # A reader of the file meets the damage itself, refuses it, and then asks over TCP.
    assert wrong_pieces() - before == (transport == "auto")
    wait_until(lambda: not held() and "piece 2 does not fit its digest" in holder.log)


def test_only_the_damaged_piece_is_pulled_again(share, start_holder):
    share(24)
    holder = start_holder()
    wait_until(lambda: "pulled in" in holder.log)
    served = metrics.SERVED["tcp"]._value
    before = served.get()
    overwrite(holder.copies()[0] / "pieces", 3_000_000)
    wait_until(lambda: holder.log.count("pulled in") == 2)
    assert wait_until(lambda: served.get() - before) == 1 << 20


class DieAt:
    """Kills the holder at the Nth line that its own package runs while it writes, renames, serves or deletes."""

    def __init__(self, line):
        self.line = line

    def __call__(self):
        import sys
        import threading

        lines = itertools.count()

        def count(frame, event, argument):
            if next(lines) == self.line:
                os.kill(os.getpid(), signal.SIGKILL)
            return count

        def trace(frame, event, argument):
            return count if frame.f_code.co_filename.endswith(("hold/copy.py", "hold/store.py")) else None

        threading.settrace(trace)
        sys.settrace(trace)


def survive_kills(count, share, start_holder):
    generator, before, loads = random.Random(count), wrong_pieces(), 0
    for _ in range(count):
        source, holder = share(), start_holder(prepare=DieAt(int(generator.random() ** 2 * 900)), may_die=True)
        wait_until(lambda: not holder.process.is_alive() or is_offered(holder))  # noqa: B023
        source.close()
        for _ in range(50):
            if holder.process.is_alive():
                try:
                    load(transport="tcp", wait_timeout=0)
                    loads += 1
                except LoadError:  # It may have found damage since, and needs a source to go on.
                    with contextlib.closing(share()):
                        wait_until(lambda: not holder.process.is_alive() or held())  # noqa: B023
        assert not holder.process.is_alive()
        holder.kill()
        wait_until(lambda: not held())
        for folder in holder.copies():
            if (harm := generator.choice([None, *DAMAGE.values(), *[DAMAGE["copy gone"]] * 3])) is not None:
                with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # It may be damaged already.
                    harm(folder, generator.getrandbits(30))
    assert wrong_pieces() == before
    source, holder = share(), start_holder()

    def serves_alone():
        with contextlib.suppress(LoadError), mx.Peer(mx.Settings(wait_timeout=0)) as peer:
            return peer.load(IDENTITY, 0, random_weights(0)).transport == "file"

    wait_until(serves_alone)
    source.close()
    load()
    assert len(list(holder.folder.glob("v1/*-*"))) == 1
    return loads


def is_offered(holder):
    return bool(held()) or "pulled in" in holder.log


@pytest.mark.slow
def test_it_survives_kills_at_seeded_moments(share, start_holder):
    survive_kills(6, share, start_holder)


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_it_survives_200_kills(share, start_holder):
    assert survive_kills(200, share, start_holder)
