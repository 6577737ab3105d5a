#!/usr/bin/env bash
# Regenerates the protocol's stubs. With --check, fails if the committed ones differ.
# The generator is old on purpose: its output runs on protobuf 3.20 to 7, and trainers pin old versions.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=.tools/stubs
if [ ! -x $tools/bin/protoc-gen-mypy ]; then
    "${PYTHON:-python3}" -m venv $tools
    $tools/bin/pip install -q grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<81'
fi
out=protos
if [ "${1:-}" = --check ]; then
    out=$(mktemp -d)
    trap 'rm -rf "$out"' EXIT
fi
PATH=$tools/bin:$PATH $tools/bin/python -W ignore -m grpc_tools.protoc -I protos \
    --python_out="$out" --grpc_python_out="$out" --mypy_out="quiet:$out" protos/headrace_proto/v1/headrace.proto
for stub in "$out"/headrace_proto/v1/*_pb2*; do
    cmp -s "$stub" "protos/${stub#"$out"/}" || { echo "${stub##*/} is out of date: run make stubs" >&2; exit 1; }
done
