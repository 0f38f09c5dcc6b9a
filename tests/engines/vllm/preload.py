"""Imported by the tests and by their fork server, so that each rank starts with vLLM already loaded."""

import gc
import importlib.util

import vllm.triton_utils

HAS_KERNELS = importlib.util.find_spec("vllm_cpu_ep") is not None

if not HAS_KERNELS:
    # The official wheel builds CPU configs only if it believes that triton-cpu is installed. Nothing here runs it.
    from unittest import mock

    import torch
    from vllm.platforms.cpu import CpuPlatform

    believing = mock.patch.object(vllm.triton_utils, "HAS_TRITON", True)
    CpuPlatform.check_and_update_config = staticmethod(believing(CpuPlatform.check_and_update_config))
    # On a host with AMX it would pack weights, with a kernel that it does not have.
    torch.cpu._is_amx_tile_supported = lambda: False

import vllm.entrypoints.llm  # noqa: E402
import vllm.model_executor.models.deepseek_v2  # noqa: E402
import vllm.model_executor.models.llama  # noqa: E402
import vllm.model_executor.models.qwen3_moe  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402

import modelexpress.engines.vllm.identity.command  # noqa: E402, F401

gc.freeze()  # vLLM collects garbage several times in a start, and each pass would visit all of the above.
