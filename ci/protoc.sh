#!/usr/bin/env bash
# Generates the Python code for proto/. With --check, fails if the committed code differs.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.build/protoc/bin:$PATH"
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

generate() {  # Python package folder, file
  python -m grpc_tools.protoc "-I$1=proto" --python_out="$out" --grpc_python_out="$out" \
    --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" "$1/$2"
}
generate modelexpress p2p.proto
for file in proto/*.proto; do
  [[ $file == proto/p2p.proto ]] || generate modelexpress/wire "${file#proto/}"
done

if [[ ${1:-} != --check ]]; then
  cp -r "$out/modelexpress" .
  exit
fi
for file in $(cd "$out" && find . -type f); do
  cmp --quiet "$out/$file" "$file" || { echo "$file does not match proto/. Run: make proto" >&2; exit 1; }
done
