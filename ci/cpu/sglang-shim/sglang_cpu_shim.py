"""Lets SGLang serve with parallel attention and experts, and release memory, on a CPU. It touches no weight."""


def register():
    import torch
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.moe.token_dispatcher import standard

    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda self: 1
    dp_attention.memcpy_func = dp_attention.memcpy_cpu  # Instead of a Triton kernel.
    standard.get_device = lambda: "cpu"
    device_module, forward = torch.get_device_module, fused_moe_native.moe_forward_native
    # A CUDA build of torch answers "cuda" even with no GPU.
    torch.get_device_module = lambda device="cpu": device_module(device)

    def reduce_scatterv(group, values, output, sizes):
        return output.copy_(group.all_reduce(values.clone()).split(sizes)[group.rank_in_group])

    def forward_local_experts(layer, tokens, chosen, config):
        """The CPU's kernel does not know that -1 stands for an expert on another rank."""
        ids, weights = chosen.topk_ids.reshape(-1, 1), chosen.topk_weights.reshape(-1, 1)
        count = chosen.topk_ids.shape[1]
        singly = chosen._replace(topk_ids=ids.clamp(min=0), topk_weights=weights.masked_fill(ids < 0, 0))
        return forward(layer, tokens.repeat_interleave(count, 0), singly, config).unflatten(0, (-1, count)).sum(1)

    # SGLang has these three only for GPUs.
    GroupCoordinator.reduce_scatterv = reduce_scatterv
    GroupCoordinator.reduce_scatter_tensor = lambda group, out, values: reduce_scatterv(group, values, out, len(out))
    GroupCoordinator.all_gather_into_tensor = lambda group, out, values: torch.distributed.all_gather(
        list(out.view(group.world_size, -1)), values.flatten().clone(), group.cpu_group
    )
    fused_moe_native.moe_forward_native = forward_local_experts
