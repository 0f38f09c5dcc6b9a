"""A vLLM worker extension that shows what the server really holds. Only the demo's check needs it."""

import hashlib

import torch
from vllm.model_executor.layers import utils


def digest(tensor):
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(torch.uint8).numpy()).hexdigest()


def _keep_plain(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


class Digests:
    def weight_digests(self):
        return {name: digest(parameter) for name, parameter in self.get_model().named_parameters()}


# On a CPU, vLLM would pack its linear layers into handles that cannot be read.
utils.dispatch_cpu_unquantized_gemm = _keep_plain
