"""A family is all the layouts of one model: the identity, without what only divides the weights among ranks."""

import dataclasses

from modelexpress.identity.source import Framework, SourceIdentity

# Leaving a setting out here is safe even if it changes bytes, because parts match on evidence of their own.
_DIVIDING = {
    Framework.VLLM: """
        data_parallel_size prefill_context_parallel_size vllm_pp_layer_partition expert_placement_strategy
        enable_eplb num_redundant_experts enable_elastic_ep draft.draft_enable_eplb draft.draft_tensor_parallel_size
        all2all_backend mori_ep_v2 enable_dbo ubatch_size
    """,
    Framework.SGLANG: """
        attn_dp_size attn_cp_size moe_dp_size moe_dense_tp_size enable_dp_lm_head shared_experts_tp_size
        sglang_pp_layer_partition expert_map ep_num_redundant_experts enable_eplb draft.tp
        deepep_mode enable_two_batch_overlap enable_single_batch_overlap
    """,
}


def family_of(identity: SourceIdentity) -> SourceIdentity | None:
    """None for an engine whose layouts do not share with each other. The `mx_source_id` is the family id."""
    names = next((text.split() for kind, text in _DIVIDING.items() if kind == identity.backend_framework), None)
    if names is None or identity.mx_source_type:
        return None
    return dataclasses.replace(
        identity,
        tensor_parallel_size=0,
        pipeline_parallel_size=0,
        expert_parallel_size=0,
        extra_parameters={name: value for name, value in identity.extra_parameters.items() if name not in names},
    )
