"""vLLM's CPU backend loads expert-parallel shards but cannot run them. This closes the gaps."""

import os

import torch
import torch.distributed as dist


def register():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator, _CPUSHMDistributed
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_local_experts(self, *, topk_ids, topk_weights, expert_map, **rest):
        if expert_map is not None:
            local = expert_map[topk_ids.long()]
            topk_ids, topk_weights = local.clamp(min=0).to(topk_ids.dtype), topk_weights * (local >= 0)
        return apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **rest)

    CPUUnquantizedExperts.apply = apply_local_experts
    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatterv = reduce_scatterv
    # Ranks that agree on this name use shared memory, and vLLM gives ranks on different hosts the same one.
    name = _CPUSHMDistributed.make_group_name
    _CPUSHMDistributed.make_group_name = staticmethod(lambda group: f"{name(group)}-{os.stat('/dev/shm').st_dev}")


def all_gatherv(self, tensors, dim=0, sizes=None):
    if not isinstance(tensors, torch.Tensor):
        return [all_gatherv(self, tensor, dim, sizes) for tensor in tensors]
    parts = [None] * self.world_size
    dist.all_gather_object(parts, tensors.clone(), group=self.cpu_group)
    return torch.cat(parts, dim)


def reduce_scatterv(self, tensor, dim=-1, sizes=None):
    total = tensor.to(torch.float32, copy=True)
    dist.all_reduce(total, group=self.cpu_group)
    parts = total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim)
    return parts[self.rank_in_group].to(tensor.dtype).contiguous()
