#!/usr/bin/env bash
# Puts the programs that tests run in .build/tools/bin: from conda-forge if a conda client is here, else from PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.build/tools

# Tests of several hosts make network namespaces.
if ! command -v ip >/dev/null; then
  apt-get update -qq && apt-get install -qq --yes iproute2
fi

if client=$(command -v micromamba || command -v mamba || command -v conda); then
  action=install
  if [[ ! -d $tools/conda-meta ]]; then
    action=create
    rm -rf "$tools"
  fi
  "$client" "$action" --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
    valkey-server kubernetes-helm kubernetes-client kubernetes-server etcd
  # The oldest store that the registry supports. Its programs have the same names as Valkey's links.
  [[ -x .build/redis6/bin/redis-server ]] ||
    "$client" create --yes --quiet --prefix "$PWD/.build/redis6" --override-channels --channel conda-forge redis-server=6.2
fi
mkdir -p "$tools/bin"

# conda-forge's Prometheus has no promtool. Debian's is only unpacked, since installing it would start a server.
if [[ ! -x $tools/bin/promtool ]] && ! command -v promtool >/dev/null && command -v apt-get >/dev/null; then
  download=$(mktemp -d)
  trap 'rm -rf "$download"' EXIT
  apt-get update -qq || true  # Only root can, and the lists at hand may do.
  package=$(apt-cache search --names-only '^promtool$' | cut -d' ' -f1)
  if (cd "$download" && apt-get download -qq "${package:-prometheus}" && dpkg-deb --extract ./*.deb .); then
    install "$download/usr/bin/promtool" "$tools/bin"
  fi
fi

missing=()
for program in valkey-server helm kubectl kube-apiserver etcd promtool; do
  if [[ -x $tools/bin/$program ]]; then
    continue
  elif path=$(command -v "$program" || command -v "${program/valkey/redis}"); then
    ln -sf "$path" "$tools/bin/$program"
  else
    missing+=("$program")
  fi
done
if ((${#missing[@]})); then
  echo "The tests need these programs on PATH: ${missing[*]}." \
    "Install them, or install micromamba, which brings all but promtool." >&2
  exit 1
fi
