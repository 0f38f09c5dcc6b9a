"""In eager mode vLLM's CPU worker skips its trial run, and a later pipeline stage then has no input buffers."""

from vllm.v1.worker.cpu_worker import CPUWorker


class Extension:
    """Naming it as a server's worker extension imports this module there."""


def _warm_up(worker, warm_up=CPUWorker.compile_or_warm_up_model):
    worker.model_runner.profile_run()
    return warm_up(worker)


CPUWorker.compile_or_warm_up_model = _warm_up
