"""What a CPU lacks. Each function is called in a rank before it loads, and its docstring goes into the table."""


def dense_attention():
    """Dense MLA stands in for the sparse attention kernel."""
    from vllm.platforms.cpu import CpuPlatform

    choose = CpuPlatform.get_attn_backend_cls

    def choose_dense(selected_backend, attn_selector_config, **rest):
        return choose(selected_backend, attn_selector_config._replace(use_sparse=False), **rest)

    CpuPlatform.get_attn_backend_cls = staticmethod(choose_dense)


def triton_allocator():
    """Setting Triton's allocator does nothing."""
    from vllm.triton_utils import triton

    triton.set_allocator = lambda allocator: None
