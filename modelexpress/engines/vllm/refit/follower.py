"""Pulls a run's versions for one rank, in the background, one after another."""

import contextlib
import time
from concurrent.futures import Future, wait

from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.process import process
from modelexpress.engines.vllm.refit.planning import Plan, plan
from modelexpress.errors import RefitError
from modelexpress.refit.names import Publication
from modelexpress.refit.receiver.receiver import Receiver
from modelexpress.refit.run.run import Version
from modelexpress.settings import Settings
from modelexpress.threads import DaemonExecutor


class Follower:
    """Its methods are for the engine's thread, which planning needs."""

    def __init__(self, run: str, model: nn.Module, optional: str, reader: str) -> None:
        settings = Settings()
        self.receiver, self.optional, self.plan = Receiver(run, process.worker(settings)), optional, Plan([], [])
        self._model, self._reader, self._timeout = model, reader, settings.refit_timeout
        self._last: Future[Publication] | None = None
        self._ahead = ""  # The version that `_last` is for, until an update has taken it.

    def prefetch(self, name: str) -> None:
        self._begin(name, time.monotonic() + self._timeout, may_plan=not self.receiver.is_planned())
        self._ahead = name

    def pulled(self, name: str) -> Publication:
        deadline, ahead, self._ahead = time.monotonic() + self._timeout, self._ahead, ""
        job = self._ended(self._last, deadline) if self._last and ahead == name else None
        if job and not job.exception() and not self._was_replaced(job.result()):
            return job.result()
        return self._ended(self._begin(name, deadline, may_plan=True), deadline).result()

    def _was_replaced(self, publication: Publication) -> bool:
        """Whether the trainer has published under that name again since we pulled."""
        if not (status := self.receiver.run.leaders_status()):
            return False
        is_another = status.version == publication.version and status.published_ms != publication.published_ms
        return is_another or status.upcoming == publication.version

    def _ended(self, job: Future[Publication], deadline: float) -> Future[Publication]:
        if wait([job], deadline - time.monotonic()).not_done:
            raise RefitError(f"a pull took more than MX_TRANSFER_TIMEOUT={self._timeout:g} s")
        return job

    def _begin(self, name: str, deadline: float, *, may_plan: bool) -> Future[Publication]:
        self._ahead, found = "", None
        with contextlib.ExitStack() as hold:
            hold.enter_context(self.receiver.run.hold_version(name, self._reader))
            if may_plan:
                if self._last:
                    self._ended(self._last, deadline)
                if not self.receiver.is_planned(found := self.receiver.run.find(name)):
                    self.plan = plan(self.receiver, found, self._model, self.optional)
            earlier = [self._last] if self._last else []
            self._last = DaemonExecutor().submit(self._pull, name, found, earlier, hold.pop_all())
        return self._last

    def _pull(
        self, name: str, found: Version | None, earlier: list[Future[Publication]], hold: contextlib.ExitStack
    ) -> Publication:
        with hold:
            wait(earlier)
            earlier.clear()  # Or each failed pull would keep all those before it alive.
            version = found or self.receiver.run.find(name)
            if not self.receiver.is_planned(version):
                self.receiver.forget_plan()
                raise RefitError(
                    f"{version.publication} has other tensors than the last. Update again, to plan for them."
                )
            attempt(lambda: self.receiver.pull(version))
            self.plan.check(self.receiver)
            return version.publication

    def close(self) -> None:
        receiver = self.receiver
        # Until a pull has ended, bytes may land in its memory.
        self._last.add_done_callback(lambda _: receiver.close()) if self._last else receiver.close()
