"""Keeps a vLLM worker sound after an update has failed."""

import functools
import logging
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from modelexpress.engines.refit.session import Session
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.refit.driver import FAILURE_REPORT, PULL_REPORT
from modelexpress.errors import ModelExpressError, RefitError
from modelexpress.load.vote import LOST_RANK

log = logging.getLogger(__name__)

_OURS = "_modelexpress_original"


class WorkerFailures:
    def __init__(self, config: Any, session: Session) -> None:
        parallel = config.parallel_config
        self._worker = resolve_obj_by_qualname(parallel.worker_cls)
        self._execute_model = self._worker.execute_model
        self._session = session
        setattr(self._worker, FAILURE_REPORT, lambda worker: {"is_unchanged": session.is_unchanged})
        setattr(self._worker, PULL_REPORT, lambda worker: session.follower.progress())
        # vLLM's executor stops reading its workers' answers at the first failure, and would take the rest for
        # answers to later calls. The ranks fail together, so only the last one raises.
        is_last = parallel.rank % parallel.world_size == parallel.world_size - 1
        self._raises = is_last or parallel.distributed_executor_backend == "external_launcher"
        for name in ("init_weight_transfer_engine", "update_weights"):
            setattr(self._worker, name, self._reporting(getattr(self._worker, name)))

    def _reporting(self, method: Any) -> Any:
        method = getattr(method, _OURS, method)

        @functools.wraps(method)
        def reporting(worker: Any, *args: Any, **kwargs: Any) -> None:
            try:
                method(worker, *args, **kwargs)
            except (ModelExpressError, ValueError) as error:
                if not self._session.fault and hasattr(worker, private.FAILED_UPDATES.name):
                    private.FAILED_UPDATES.of(worker).discard(False)
                if self._raises or (isinstance(error, ModelExpressError) and error.kind == LOST_RANK):
                    raise
                log.error("%s", error)

        setattr(reporting, _OURS, method)
        return reporting

    def refuse_to_serve(self, fault: str) -> None:
        """A replica that is resumed with a mixture of two versions stops, rather than answer from it."""
        execute_model = self._execute_model

        def refuse(worker: Any, scheduler_output: Any) -> Any:
            if scheduler_output.total_num_scheduled_tokens:
                raise RefitError(f"{fault}, so this replica holds a mixture of weights and cannot serve")
            return execute_model(worker, scheduler_output)

        self._worker.execute_model = refuse if fault else execute_model
