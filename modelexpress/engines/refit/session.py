"""One rank's steps through an update: follow a run, pull, vote, install, and vote again."""

import functools
import logging
import re
import time
from typing import Protocol

from modelexpress.engines.process import process
from modelexpress.engines.refit.follower import Follower
from modelexpress.engines.refit.plan import Plan
from modelexpress.errors import ModelExpressError, RefitError, SettingsError
from modelexpress.load.target import Agreement, Voter
from modelexpress.refit import names
from modelexpress.refit.names import Publication
from modelexpress.refit.receiver.receiver import Receiver
from modelexpress.refit.receiver.stored import receiver_for
from modelexpress.refit.run.run import Version
from modelexpress.serve import metrics
from modelexpress.settings import Settings

log = logging.getLogger(__name__)

# A rank that runs out of time must get to say so before the others give up on it.
_VOTE_MARGIN_SECONDS = 5


class Engine(Protocol):
    def voters(self, timeout: float, *, is_serving: bool) -> Voter:
        """The ranks that get a call at the same step."""

    def begin_following(self) -> str:
        """Raises if the engine cannot be updated. Returns what the trainer's errors should call this rank."""

    def plan(self, receiver: Receiver, version: Version, optional: str) -> Plan: ...

    def install(self, receiver: Receiver, plan: Plan) -> None: ...

    def refuse_to_serve(self, fault: str) -> None:
        """An empty fault lets it serve again."""


class Session:
    def __init__(self, engine: Engine) -> None:
        self.fault = ""  # Set while the model holds a mixture of two versions.
        self.is_unchanged = False  # Whether the last update failed and left the version before it whole.
        self._engine, self._timeout = engine, 0.0
        self._follower: Follower | None = None
        self._following: tuple[object, ...] = ()

    def agreement(self, *, is_serving: bool) -> Agreement:
        timeout = (self._timeout or Settings().refit_timeout) + _VOTE_MARGIN_SECONDS
        return Agreement(self._engine.voters(timeout, is_serving=is_serving), "failed")

    def follow(self, run: str, optional: str, settings: Settings, store: str = "") -> None:
        run = names.checked("run", run)
        try:
            re.compile(optional)
        except (re.error, TypeError) as error:
            raise SettingsError(f"optional must be a regular expression: {error}") from None
        if self._following != (run, optional, settings, store):
            self.close()
            reader, receiver = self._engine.begin_following(), receiver_for(run, process.worker(settings), store)
            planner = functools.partial(self._engine.plan, receiver, optional=optional)
            self._follower = Follower(receiver, planner, reader, settings.refit_timeout)
            self._following, self._timeout = (run, optional, settings, store), settings.refit_timeout

    @property
    def follower(self) -> Follower:
        if not self._follower:
            raise RefitError("no run is named. Call init_weight_transfer_engine with one first.")
        return self._follower

    def update(self, name: str | int) -> Publication:
        """Every rank calls this, and all return or all raise."""
        self.is_unchanged, agree = False, self.agreement(is_serving=False)
        try:
            chosen = agree.on_text(lambda: self._pulled(name).revision)
            publication = agree.on(lambda: self._holding(chosen))
        except ModelExpressError as error:
            metrics.REFITS["failed"].inc()
            process.check("a failed update", only_withdrawn=True)
            self.is_unchanged = not self.fault
            state = self.fault or "the weights are unchanged"
            raise RefitError(f"version {name} was not installed, and {state}: {error}", kind=error.kind) from None
        started, process.version = time.monotonic(), publication
        self._set_fault(f"the install of {publication} failed")
        try:
            with metrics.REFIT_SECONDS["install"].time():
                agree.on(lambda: self._engine.install(self.follower.receiver, self.follower.plan))
        except ModelExpressError as error:
            metrics.REFITS["failed"].inc()
            refusal = f"{self.fault}, and this replica must not serve until an update succeeds"
            raise RefitError(f"{refusal}: {error}", kind=error.kind) from None
        self._set_fault("")
        metrics.REFITS["installed"].inc()
        seconds = time.monotonic() - started
        log.info("installed: run=%s version=%s seconds=%.2f", publication.run, publication.version, seconds)
        return publication

    def _set_fault(self, fault: str) -> None:
        self.fault = fault
        self._engine.refuse_to_serve(fault)

    def _pulled(self, name: str | int) -> Publication:
        process.require_awake()
        return self.follower.pulled(names.checked("version_id", name))

    def _holding(self, revision: str) -> Publication:
        if not (publication := self.follower.receiver.held) or publication.revision != revision:
            raise RefitError("the ranks pulled different publications under that name. Update again.")
        return publication

    def close(self) -> None:
        follower, self._follower, self._following = self._follower, None, ()
        if follower:
            follower.close()
