"""Lets vLLM's GPU back ends choose themselves and post-process weights on a CPU.

A stand-in makes its result from the same tensors as the kernel does, in the size that vLLM expects. The values and
their order are not the real ones, so nothing can generate from them.
"""

import importlib.machinery
import os
import sys
import types

import torch

_SEE_A_GPU = (
    *("vllm.model_executor.kernels", "vllm.model_executor.layers.fused_moe", "vllm.model_executor.layers.quantization"),
    *("vllm.utils.deep_gemm", "vllm.utils.flashinfer"),
)


def hopper():
    """Quantisation sees an H100, and plain torch stands in for the GPU's kernels."""
    _gpu(9)


def blackwell():
    """Quantisation sees a B200, and plain torch stands in for the GPU's kernels."""
    _gpu(10)


def _gpu(generation):
    _show_platform(generation)
    _supply_vllm_kernels()
    _supply_deep_gemm()
    _supply_flashinfer()


def _show_platform(generation):
    """Attention, communication and modelexpress still see the CPU, whose memory holds the tensors."""
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.platforms.interface import DeviceCapability

    cpu = type(current_platform)

    class Gpu(cpu):
        _enum = PlatformEnum.CUDA
        get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(generation, 0))
        supports_fp8 = support_deep_gemm = staticmethod(lambda: True)

    class ByCaller(cpu):
        def __getattribute__(self, name):
            if sys._getframe(1).f_globals.get("__name__", "").startswith(_SEE_A_GPU):
                return getattr(gpu, name)
            return super().__getattribute__(name)

    gpu, current_platform.__class__ = Gpu(), ByCaller
    torch.Tensor.cuda = lambda tensor: tensor
    torch.accelerator.current_device_index = lambda: "cpu"  # Back ends pass it on as a tensor's device.
    # The fork server has imported these modules, and they have kept what the CPU answered.
    for module in [module for name, module in sys.modules.items() if name.startswith(_SEE_A_GPU)]:
        for value in vars(module).values():
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
        if "CUTLASS_BLOCK_FP8_SUPPORTED" in vars(module):
            module.CUTLASS_BLOCK_FP8_SUPPORTED = True


def _supply_vllm_kernels():
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    from tests.engines.vllm.refit.test_refit import supply_fp8_kernel

    def block_product(rows, weight, row_scales, scales, block_size, output_dtype):
        return _product(rows, weight, scales).to(output_dtype)

    def marlin_repack(packed, size_k, size_n, num_bits, is_a_8bit=False):
        return packed.flip(0).reshape(size_k // 16, size_n * num_bits // 2)

    supply_fp8_kernel()
    fp8_utils.w8a8_triton_block_scaled_mm = block_product
    kernels = torch.ops._C
    kernels.gptq_marlin_repack = kernels.awq_marlin_repack = marlin_repack
    kernels.machete_prepack_B = lambda packed, *types: packed.flip(0)
    for name in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(kernels, f"cutlass_{name}", lambda capability: True)
    kernels.cutlass_scaled_mm_supports_fp4 = lambda capability: capability >= 100


def _supply_deep_gemm():
    from vllm.utils import deep_gemm

    def lay_out_scales(sf, mn, k, recipe, num_groups, is_sfa, disable_ue8m0_cast):
        """Blackwell takes four exponents to an integer, for each row, in columns padded to 16 bytes."""
        if disable_ue8m0_cast or not deep_gemm.current_platform.is_device_capability_family(100):
            return sf
        exponents = (sf.view(torch.int32) >> 23).to(torch.uint8).repeat_interleave(recipe[1], dim=1)[:, :mn]
        packed = torch.nn.functional.pad(exponents, (0, -sf.shape[2] % 4)).contiguous().view(torch.int32)
        height = mn + -mn % 4
        return torch.empty_strided(packed.shape, (height * packed.shape[2], 1, height), dtype=torch.int32).copy_(packed)

    def multiply(left, right, out, **options):
        out.copy_(_product(left[0], *right))

    _module(
        "deep_gemm",
        fp8_gemm_nt=multiply,
        transform_sf_into_required_layout=lay_out_scales,
        get_mk_alignment_for_contiguous_layout=lambda: 128,
    )


def _supply_flashinfer():
    from vllm.model_executor.kernels.linear.scaled_mm import flashinfer

    def multiply(rows, columns, scale_a, scale_b, out_dtype, bias):
        return _product(rows, columns.T, scale_b).to(out_dtype)

    def row_order(matrix, *tiling):
        return torch.arange(len(matrix)).flip(0)

    def cached_row_order(cache, matrix, *tiling, **options):
        return cache.setdefault(matrix.shape, row_order(matrix))

    def shuffle(matrix, *tiling):
        return matrix[row_order(matrix)]

    def interleave(scales):
        return torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4, 0, -scales.shape[-2] % 128)).flatten().flip(0)

    def view_as_tiles(scales, m, k, num_groups, sf_vec_size):
        return scales.view(num_groups, m // 128, -1, 512).permute(3, 1, 2, 0)

    # Without this, vLLM would ask NVIDIA's server whether it can download kernels.
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
    flashinfer.flashinfer_scaled_fp8_mm = multiply
    interleaving = dict.fromkeys(["block_scale_interleave", "nvfp4_block_scale_interleave"], interleave)
    shuffling = dict.fromkeys(["shuffle_matrix_a", "shuffle_matrix_sf_a", "reorder_rows_for_gated_act_gemm"], shuffle)
    formats = ("fp8_block_scale", "fp8_per_tensor_scale", "fp4_block_scale", "mxint4_block_scale", "bf16")
    _module("flashinfer.cute_dsl")
    _module("flashinfer.cute_dsl.utils", convert_sf_to_mma_layout=view_as_tiles)
    _module("flashinfer", fp4_quantize=_absent, cute_dsl_fused_moe_nvfp4=_absent, **interleaving, **shuffling)
    _module("flashinfer.fp4_quantization", **interleaving)
    _module("flashinfer.utils", get_shuffle_matrix_a_row_indices=row_order)
    _module("flashinfer.fused_moe", cutlass_fused_moe=_absent, **{f"trtllm_{name}_moe": _absent for name in formats})
    _module(
        "flashinfer.fused_moe.core",
        _maybe_get_cached_w3_w1_permute_indices=cached_row_order,
        get_w2_permute_indices_with_cache=cached_row_order,
    )


def _product(rows, weight, scales):
    """MLA gets its matrices back from a quantised layer by multiplying the identity by it."""
    return rows.float() @ weight.float().T * scales.float().mean()


def _module(name, **contents):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(contents, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])


def _absent(*args, **kwargs):
    raise NotImplementedError("only a GPU can multiply by these weights")
