"""What a CPU lacks. Each function is called in a rank before it loads, and its docstring goes into the table."""

import os


def dense_attention():
    """Dense MLA stands in for the sparse attention kernel."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    choose = CpuPlatform.get_attn_backend_cls

    def choose_dense(selected_backend, attn_selector_config, **rest):
        # The back end for AMX, which some hosts would get, takes no indexer.
        backend = AttentionBackendEnum.CPU_MLA if attn_selector_config.use_mla else selected_backend
        return choose(backend, attn_selector_config._replace(use_sparse=False), **rest)

    CpuPlatform.get_attn_backend_cls = staticmethod(choose_dense)


def no_fused_all_reduce():
    """The kernel that fuses a product with its all-reduce is turned off."""
    os.environ["VLLM_KIMI_K3_GEMM_AR"] = "0"
