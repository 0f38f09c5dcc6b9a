#!/usr/bin/env bash
# Usage: demo.sh ENVIRONMENT GPUS MODEL [vllm serve flags]. Run it through `make demo`.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/$1/bin:$PATH"
gpus=$2 model=$3
shift 3

tp=2
if ((gpus == 0)); then
  echo "No GPU found: using a community CPU build of vLLM, with the plugin in ci/cpu for expert parallelism."
  source ci/cpu/env.sh
elif ((gpus == 1)); then
  tp=1
fi
cache=()
if [[ -z $model ]] && ((gpus == 0)); then
  echo "Making a small MoE from a seed, so that two replicas fit in 8 GB. MODEL=... picks another."
  model=.build/tiny-moe
  HF_HUB_DISABLE_PROGRESS_BARS=1 python -m examples.tiny_moe "$model"
  unset VLLM_CPU_KVCACHE_SPACE
  cache=(--kv-cache-memory-bytes 8M)
fi
model=${model:-ibm-granite/granite-3.1-1b-a400m-instruct}
# Flags that are given replace the default layout. A dense model has no experts to spread.
if (($# == 0)); then
  set -- --tensor-parallel-size "$tp" --enable-expert-parallel
  python ci/is_moe.py "$model" || set --
fi
set -x
exec modelexpress verify "$model" --enforce-eager --max-model-len 512 "${cache[@]}" "$@"
