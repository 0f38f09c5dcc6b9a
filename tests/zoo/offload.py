"""Lets vLLM's real offloaders work on a CPU, where they would find nothing to move."""

import contextlib
from unittest import mock

import torch


class _Accelerator(str):
    """Torch takes it for the CPU, and an offloader does not."""

    type = "cuda"


def pretend_to_offload():
    """The offloader takes the CPU for a GPU, and its streams do nothing."""
    from vllm.model_executor.offloader import get_offloader, prefetch, uva
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    def on_an_accelerator(method):
        def wrapper(*args, **kwargs):
            with mock.patch.object(torch.nn.Parameter, "device", _Accelerator("cpu"), create=True):
                return method(*args, **kwargs)

        return wrapper

    uva.is_uva_available = lambda: False
    uva.UVAOffloader._maybe_offload_to_cpu = on_an_accelerator(uva.UVAOffloader._maybe_offload_to_cpu)
    prefetch._ModuleOffloader.__init__ = on_an_accelerator(prefetch._ModuleOffloader.__init__)
    cuda = mock.Mock(stream=contextlib.nullcontext, is_current_stream_capturing=bool)
    prefetch.torch = mock.Mock(wraps=torch, cuda=cuda, ops=torch.ops)
    load_model = CPUModelRunner.load_model

    def load_as_on_a_gpu(*args, **kwargs):
        load_model(*args, **kwargs)
        get_offloader().post_init()

    CPUModelRunner.load_model = load_as_on_a_gpu
