"""vLLM's Ray executor has no Ray resource for a CPU. Here each rank takes a GPU that Ray only counts."""

from vllm.platforms.cpu import CpuPlatform
from vllm.v1.executor import ray_executor_v2

CpuPlatform.ray_device_key = "GPU"


class Actor(ray_executor_v2.RayWorkerProc):
    """To make one, Ray's process has to import this module."""


class Executor(ray_executor_v2.RayExecutorV2):
    pass


ray_executor_v2.RayWorkerProc = Actor
