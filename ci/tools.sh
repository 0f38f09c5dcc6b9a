#!/usr/bin/env bash
# Puts the programs that tests run in .build/tools/bin: from conda-forge if a conda client is here, else from PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
rm -rf .build/tools

# Tests of several hosts make network namespaces.
if ! command -v ip >/dev/null; then
  apt-get update -qq && apt-get install -qq --yes iproute2
fi

for client in micromamba mamba conda; do
  if command -v "$client" >/dev/null; then
    exec "$client" create --yes --quiet --prefix "$PWD/.build/tools" --override-channels --channel conda-forge \
      valkey-server kustomize
  fi
done

server=$(command -v valkey-server || command -v redis-server || true)
kustomize=$(command -v kustomize || true)
if [[ -z $server || -z $kustomize ]]; then
  echo "The tests need kustomize, and valkey-server or redis-server. Install them, or install micromamba." >&2
  exit 1
fi
mkdir -p .build/tools/bin
ln -s "$server" .build/tools/bin/valkey-server
ln -s "$kustomize" .build/tools/bin/kustomize
