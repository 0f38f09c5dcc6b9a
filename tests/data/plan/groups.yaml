vllm:
  - name: policy
    num_gpus_per_engine: 4
    server_groups:
      - worker_type: prefill
        num_gpus: 4
        num_gpus_per_engine: 2
      - worker_type: placeholder
        num_gpus: 4
      - worker_type: decode
        num_gpus: 8
        overrides:
          data_parallel_size: 2
          enable_expert_parallel: true
