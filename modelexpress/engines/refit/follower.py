"""Pulls a run's versions for one rank, in the background, one after another."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from modelexpress.engines.boundary import attempt
from modelexpress.engines.refit.plan import Plan
from modelexpress.errors import RefitError
from modelexpress.refit.names import Publication
from modelexpress.refit.receiver.receiver import Receiver
from modelexpress.refit.run.run import Version
from modelexpress.threads import DaemonExecutor

_Job = Future[Publication | None]  # None if the version needs another plan.


class Follower:
    """Its methods are for the engine's thread, which planning needs."""

    def __init__(self, receiver: Receiver, planner: Callable[[Version], Plan], reader: str, timeout: float) -> None:
        self.receiver, self.plan = receiver, Plan([], [])
        self._planner, self._reader, self._timeout = planner, reader, timeout
        self._last: _Job | None = None
        self._tokens: dict[str, str] = {}  # The publication that the driver means by a name, if it has said so.
        self._ahead = ""  # The version that `_last` is for, until an update has taken it.

    def prefetch(self, name: str, forms_digest: str = "", token: str = "") -> None:
        """Finding a version would hold the engine up, so it is done here only if the plan is known not to fit."""
        self._tokens = {name: token} if token else {}
        planned_for = self.receiver.planned_for
        may_plan = not planned_for or forms_digest not in ("", planned_for)
        self._begin(name, time.monotonic() + self._timeout, may_plan=may_plan)
        self._ahead = name

    def progress(self) -> dict[str, object]:
        job = self._last
        is_pulling = job is not None and not job.done()
        return {"is_pulling": is_pulling, "failure": str(job.exception() or "") if job and not is_pulling else ""}

    def pulled(self, name: str) -> Publication:
        deadline, ahead, self._ahead = time.monotonic() + self._timeout, self._ahead, ""
        job = self._ended(self._last, deadline) if self._last and ahead == name else None
        publication = job.result() if job and not job.exception() else None
        if not publication or self.receiver.run.has_replaced(publication):
            publication = self._ended(self._begin(name, deadline, may_plan=True), deadline).result()
        if not publication:
            raise RefitError(f"the tensors of version {name} changed while it was being pulled")
        self._tokens = {}
        return publication

    def _find(self, name: str) -> Version:
        version = self.receiver.run.find(name)
        if self._tokens.get(name, version.publication.token) != version.publication.token:
            raise RefitError(
                f"what this rank finds as {version.publication} is not what the trainer has just published. "
                "If it reads a store, give the trainer the same MX_REFIT_STORE."
            )
        return version

    def _ended(self, job: _Job, deadline: float) -> _Job:
        if wait([job], deadline - time.monotonic()).not_done:
            raise RefitError(f"a pull took more than MX_TRANSFER_TIMEOUT={self._timeout:g} s")
        return job

    def _begin(self, name: str, deadline: float, *, may_plan: bool) -> _Job:
        self._ahead, found = "", None
        with contextlib.ExitStack() as hold:
            hold.enter_context(self.receiver.run.hold_version(name, self._reader))
            if may_plan:
                if self._last:
                    self._ended(self._last, deadline)
                if not self.receiver.is_planned(found := self._find(name)):
                    self.plan = self._planner(found)
            earlier = [self._last] if self._last else []
            self._last = DaemonExecutor().submit(self._pull, name, found, earlier, hold.pop_all())
        return self._last

    def _pull(
        self, name: str, found: Version | None, earlier: list[_Job], hold: contextlib.ExitStack
    ) -> Publication | None:
        with hold:
            wait(earlier)
            earlier.clear()  # Or each failed pull would keep all those before it alive.
            version = found or self._find(name)
            if not self.receiver.is_planned(version):
                return None  # The update then plans, and pulls.
            attempt(lambda: self.receiver.pull(version))
            self.plan.check(self.receiver)
            return version.publication

    def close(self) -> None:
        receiver = self.receiver
        # Until a pull has ended, bytes may land in its memory.
        self._last.add_done_callback(lambda _: receiver.close()) if self._last else receiver.close()
