defaults: ../base.yaml
cluster:
  num_nodes: 2
policy:
  generation:
    vllm_cfg:
      expert_parallel_size: ${mul:${.tensor_parallel_size}, ${cluster.num_nodes}}
