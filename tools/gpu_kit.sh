#!/usr/bin/env bash
# Checks tilefuse on this machine's GPU: run [tests] [sanitizer] [benchmark], by default all three.
#
# cuBLASLt must be on the library path, and with several GPUs so must NCCL. The second part needs
# compute-sanitizer, and the third a python3 with torch and onnx.
set -euo pipefail
cd "$(dirname "$0")"
export TILEFUSE_NEEDS_GPU=1 TILEFUSE_EXPORTS=$PWD/exports
export ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tests() {
  bin/tilefuse_gpu_tests --gtest_brief=1
  tar -xzf onnx-tests.tar.gz -C "$scratch"
  bin/tilefuse check --target cuda "$scratch"/*/* | grep -v '^PASS'
}

# Two tests run out of memory on purpose, which the sanitizer would count.
sanitizer() {
  local check=(compute-sanitizer --error-exitcode 1 --tool) program=(bin/tilefuse_gpu_tests --gtest_brief=1)
  "${check[@]}" memcheck "${program[@]}" --gtest_filter='-Large.*:*.Too*'
  for tool in racecheck synccheck; do
    "${check[@]}" $tool "${program[@]}" --gtest_filter='MatMul.Every*:Attention.*:Rows.*'
  done
}

benchmark() { python3 -m bench.gpu lib; }

(($#)) || set -- tests sanitizer benchmark
for part; do
  [[ $(type -t "$part") == function ]] || { echo "There is no part '$part'" >&2; exit 2; }
  echo "==> $part"
  "$part"
done
echo "==> All passed"
