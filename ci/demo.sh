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
# Flags that are given replace the default layout. A dense model has no experts to spread.
if (($# == 0)); then
  set -- --tensor-parallel-size "$tp" --enable-expert-parallel
  python ci/is_moe.py "$model" || set --
fi
export MX_TRANSPORT=${MX_TRANSPORT:-nixl}
set -x
exec modelexpress verify "$model" --enforce-eager --max-model-len 512 "$@"
