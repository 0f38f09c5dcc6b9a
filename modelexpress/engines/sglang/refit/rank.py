"""Answers the driver's two calls in a scheduler, and installs through SGLang's own steps for an update."""

import functools
import json
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.io_struct import (
    GetWeightsByNameReqOutput,
    PauseGenerationReqInput,
    UpdateWeightsFromIPCReqOutput,
)
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from modelexpress.engines.boundary import attempt
from modelexpress.engines.patching import install
from modelexpress.engines.process import process
from modelexpress.engines.refit.copies import require_refillable
from modelexpress.engines.refit.graphs import FixedScales
from modelexpress.engines.refit.plan import Plan, borrowed_by, for_draft, for_main_model, plan_models
from modelexpress.engines.refit.session import Session
from modelexpress.engines.sglang import private
from modelexpress.engines.sglang.hooks import UPDATER_HOOKS
from modelexpress.engines.sglang.identity import worker_rank
from modelexpress.engines.sglang.refit import planning, reload, results
from modelexpress.engines.sglang.refit.driver import CALL_PREFIX, VERSION_KEY
from modelexpress.engines.voters import Voters
from modelexpress.errors import ModelExpressError, RefitError
from modelexpress.refit import names
from modelexpress.refit.receiver.receiver import Receiver
from modelexpress.refit.run.run import Version
from modelexpress.settings import Settings

log = logging.getLogger(__name__)


_OURS = "_modelexpress_refits"
# A scheduler is busy for some steps after its last answer has left, or longer while it writes KV entries to the host.
# We count its steps and not seconds, so that all ranks give up at the same one.
_STEPS_TO_FALL_IDLE, _STEP_SECONDS = 500, 0.01


def take_refits(settings: Callable[[], Settings]) -> None:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler import SchedulerWeightUpdaterManager as Updater

    if hasattr(Updater, _OURS):
        return
    install(Updater, UPDATER_HOOKS)  # Inside ours, since a refit that changes nothing must not end a share.
    get_weights, update_weights, ranks = Updater.get_weights_by_name, Updater.update_weights_from_ipc, list[_Rank]()
    take_inputs, put_off = Scheduler.process_input_requests, list[Any]()

    def rank_of(updater: Any) -> _Rank:
        ranks[:] = ranks or [_Rank(updater, settings)]
        return ranks[0]

    @functools.wraps(get_weights)
    def answer(updater: Any, recv_req: Any) -> Any:
        if not recv_req.name.startswith(CALL_PREFIX):
            return get_weights(updater, recv_req)
        report = json.dumps(rank_of(updater).answer(recv_req.name.removeprefix(CALL_PREFIX)))
        return GetWeightsByNameReqOutput(parameter=list(map(float, report.encode())))

    @functools.wraps(update_weights)
    def update(updater: Any, recv_req: Any) -> Any:
        if VERSION_KEY not in recv_req.zmq_handles:
            return update_weights(updater, recv_req)
        if (failure := rank_of(updater).update(recv_req.zmq_handles[VERSION_KEY])) is None:
            put_off.append(recv_req)
            return None  # SGLang then sends no answer, and goes on holding new requests back.
        return UpdateWeightsFromIPCReqOutput(success=not failure, message=failure or "Installed.")

    @functools.wraps(take_inputs)
    def try_again(scheduler: Any, recv_reqs: list[Any]) -> Any:
        return take_inputs(scheduler, [put_off.pop(), *recv_reqs] if put_off else recv_reqs)

    Updater.get_weights_by_name, Updater.update_weights_from_ipc = answer, update
    Scheduler.process_input_requests = try_again
    setattr(Updater, _OURS, True)


def _obstacle() -> str:
    """The same on every rank."""
    parallel, moe, launched = get_parallel(), get_exec().moe, get_server_args()
    obstacles = {
        "pipeline stages, which get a call one after another": launched.pp_size > 1,
        "--enable-dp-attention-local-control-broadcast": parallel.enable_dp_attention_local_control_broadcast,
        "EPLB or elastic EP, which move experts": moe.enable_eplb or moe.elastic_ep_backend,
        "--tokenizer-worker-num, since only one worker would hear of it": launched.tokenizer_worker_num > 1,
        "offloaded weights": launched.cpu_offload_gb or launched.offload_group_size > 0,
    }
    return next((name for name, applies in obstacles.items() if applies), "")


class _Rank:
    def __init__(self, updater: Any, settings: Callable[[], Settings]) -> None:
        self._updater, self._settings, self._session = updater, settings, Session(self)
        self._main = updater.tp_worker.model_runner
        drafts = updater.draft_worker.weight_update_runners() if updater.draft_worker else []
        self._drafts = [runner for _, runner in drafts]
        self._scales = FixedScales(self._main.model, private.KV_SCALES, lambda _: self._main.device != "cpu")
        self._steps_waited = 0

    def answer(self, call: str) -> dict[str, object]:
        """A call that names a version begins its pull. An error must not leave, or the scheduler would end."""
        report: dict[str, object] = {"is_pulling": False, "failure": "", "fault": self._session.fault}
        try:
            agree = self._session.agreement(is_serving=True)
            if info := attempt(lambda: json.loads(call)):
                agree.on(lambda: self._follow(**info))
                return report
            # Only one rank of a group answers, so it speaks for all.
            return report | {"is_pulling": agree.any_rank(agree.on(self._is_pulling))}
        except ModelExpressError as error:
            return report | {"failure": str(error)}

    def _is_pulling(self) -> bool:
        progress = self._session.follower.progress()
        if progress["failure"]:
            raise RefitError(str(progress["failure"]))
        return bool(progress["is_pulling"])

    def _follow(self, run: str, version_id: str, optional: str = "", forms: str = "", token: str = "") -> None:
        results.refuse_lasting_stores()  # For each update, since a store can be attached to a running server.
        self._session.follow(run, optional, self._settings())
        self._session.follower.prefetch(names.checked("version_id", version_id), forms, token)

    def update(self, version: str) -> str | None:
        """Returns why it failed, an empty text if it did not, or None if the scheduler must take a step first."""
        waited, self._steps_waited = self._steps_waited, 0
        try:
            if obstacle := self._session.agreement(is_serving=False).on_text(self._prepare):
                if waited == _STEPS_TO_FALL_IDLE:
                    raise RefitError(obstacle)
                self._steps_waited = waited + 1
                time.sleep(_STEP_SECONDS)
                return None
            self._session.update(version)
        except ModelExpressError as error:
            log.error("%s", error)
            if self._session.fault:  # Requests that have waited for this call arrive before the driver can pause.
                self._updater.scheduler.pause_generation(PauseGenerationReqInput(mode="in_place"))
            return str(error)
        self._updater.record_weight_version_after_update(version)
        return ""

    def _prepare(self) -> str:
        """Returns what it still waits for, if anything."""
        require_refillable(self._main.model, reload.COPIES)  # For each update, since any request may make a copy.
        # No KV entry of the old weights may outlive them, so this comes before anything changes.
        if results.drop_results(self._updater):
            return ""
        return "requests are still running. Pause in the mode retract or abort, or not at all."

    # The rest is what the session asks of an engine.

    def voters(self, timeout: float, *, is_serving: bool) -> Voters:
        """With DP attention too, every rank gets a call at the same step, idle or not."""
        return Voters([] if _obstacle() else [get_parallel().tp_group], timeout)

    def begin_following(self) -> str:
        if obstacle := _obstacle():
            raise RefitError(f"SGLang takes no refits with {obstacle}")
        for steps in (runner.weight_updater for runner in (self._main, *self._drafts)):
            if hasattr(steps, "load_rejection") and (rejection := steps.load_rejection("a refit")):  # From 1.0.
                raise RefitError(rejection)
        return f"rank {worker_rank()}"

    def plan(self, receiver: Receiver, version: Version, optional: str) -> Plan:
        main = functools.partial(planning.plan, self._main, version, optional, ())
        drafts = [
            functools.partial(planning.plan, draft, version, optional, borrowed_by(draft.model, self._main.model))
            for draft in self._drafts
        ]
        paths = {runner.model_config.model_path for runner in (self._main, *self._drafts)}
        return plan_models(receiver, version, main, drafts, are_built_in=len(paths) == 1)

    def install(self, receiver: Receiver, plan: Plan) -> None:
        process.drop_all()
        self._synchronize()
        with receiver.tensors() as tensors:
            # The drafts come first, so that the layers which they borrow end with the main model's values.
            for number, draft_plan in plan.drafts.items():
                reload.install(self._drafts[number], for_draft(tensors), draft_plan)
            reload.install(self._main, for_main_model(tensors), plan)
        self._scales.require_unchanged()
        self._synchronize()

    def _synchronize(self) -> None:
        torch.get_device_module(self._main.device).synchronize()

    def refuse_to_serve(self, fault: str) -> None:
        """A replica that is resumed with a mixture of two versions stops, rather than answer from it."""

        def refuse(*args: object, **kwargs: object) -> None:
            raise RefitError(f"{fault}, so this replica holds a mixture of weights and cannot serve")

        vars(self._main).update(forward=refuse) if fault else vars(self._main).pop("forward", None)
