"""Points in the product at which a test can wait or strike. Those that take a worker are for `Worker.run`, and tell
the test through files, since a process that is loading answers no call."""

import contextlib
import os
import threading
import time

from modelexpress.pull.progress import PullProgress
from modelexpress.swarm.waiter import Waiter
from tests.support.processes import wait_until


def at_the_first_piece(action, patch=setattr):
    verify, once = PullProgress.verify, threading.Lock()

    def verify_and_act(*arguments):
        nbytes = verify(*arguments)
        if once.acquire(blocking=False):
            action()
        return nbytes

    patch(PullProgress, "verify", verify_and_act)


def pause_at_the_first_piece(worker, reached, resume):
    """Makes the file `reached`, and reads no more until the file `resume` exists."""
    verify = PullProgress.verify

    def verify_and_pause(*arguments):
        nbytes = verify(*arguments)
        reached.touch()
        wait_until(resume.exists)
        return nbytes

    PullProgress.verify = verify_and_pause


def read_only_from(source_id, until):
    """Other upstreams get no piece before `until()` is true."""
    next_batch = PullProgress.next_batch

    def held(progress, name):
        wait_until(lambda: name == source_id or until())
        return next_batch(progress, name)

    PullProgress.next_batch = held


def shorten_stall(link, seconds):
    """For one TCP or NIXL link. The setting would hurry healthy sources too."""
    if link.transport == "tcp":
        link._stall = seconds
        return
    complete = link._complete

    def with_little_time_left(agent, handle, polled):
        polled[0] = max(polled[0], link._reader.settings.stall_timeout - seconds)
        return complete(agent, handle, polled)

    link._complete = with_little_time_left


@contextlib.contextmanager
def changed(settings, **values):
    """Changes settings that are in use, for the one step of a test that is to run into a limit."""
    before = {name: getattr(settings, name) for name in values}
    vars(settings).update(values)
    try:
        yield
    finally:
        vars(settings).update(before)


def note_waits(worker, folder):
    """Notes each time that a replica asks about the claim, whether or not the registry answers, and waits on."""
    step, note = Waiter.step, folder / f"waits-{os.getpid()}"

    def step_and_note(waiter):
        began, decision = time.monotonic(), step(waiter)
        if decision == decision.WAIT:
            with note.open("a") as file:
                print(began, time.monotonic(), file=file)
        return decision

    Waiter.step = step_and_note


def wait_for_waits(folder, replicas=1, count=1, lasting=0):
    """Until, from now on, each replica has chosen to wait `count` times, and still does so after `lasting` seconds."""
    now = time.monotonic()

    def has_waited(note):
        waits = [tuple(map(float, line.split())) for line in note.read_text().split("\n")[:-1]]
        ends = [ended for began, ended in waits if began > now]
        return len(ends) >= count and ends[-1] > now + lasting

    wait_until(lambda: sum(map(has_waited, folder.glob("waits-*"))) == replicas)
