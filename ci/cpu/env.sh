# What vLLM's CPU build needs to run several ranks on a small host. Sourced by the demo; read by the tests.
export VLLM_CPU_KVCACHE_SPACE=1
export VLLM_CPU_OMP_THREADS_BIND=nobind
export OMP_NUM_THREADS=1
export TORCH_COMPILE_DISABLE=1
export UCX_NET_DEVICES=lo
