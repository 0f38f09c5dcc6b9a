cluster:
  num_nodes: 1
  gpus_per_node: 4
policy:
  model_name: tests/data/plan/moe
  generation:
    backend: vllm
    vllm_cfg:
      async_engine: false
      tensor_parallel_size: ${cluster.gpus_per_node}
      pipeline_parallel_size: 1
      expert_parallel_size: 1
logger:
  run_name: ???
  folder: ${oc.env:A_VARIABLE_THAT_ONLY_THE_CLUSTER_HAS}
