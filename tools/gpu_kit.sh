#!/usr/bin/env bash
# Checks and measures tilefuse on this machine's GPU: run [--small] [PART...], by default all the parts below.
# A part that fails does not stop the others. What each prints is also kept in $OUT, or else in results/.
#
# cuBLASLt and cuDNN must be on the library path or among python3's packages, and with several GPUs so must NCCL.
# --small takes sizes that suit the emulator.
set -uo pipefail
cd "$(dirname "$0")" || exit
parts=(tests benchmark tune trials sanitizer)
results=${OUT:-$PWD/results}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$results"

export TILEFUSE_NEEDS_GPU=1 TILEFUSE_EXPORTS=$PWD/exports
export ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
for packages in $(python3 -c 'import nvidia; print(*nvidia.__path__)' 2>/dev/null); do
  for folder in "$packages"/*/lib; do export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder; done
done

sizes=() program=(bin/tilefuse_gpu_tests --gtest_brief=1)
if [[ ${1-} == --small ]]; then
  sizes=(--small) program+=('--gtest_filter=-Large.*')
  shift
fi

# Runs a command, and notes its failure for the part's status.
try() { "$@" || status=1; }

onnx_tests() { bin/tilefuse check --target cuda "$scratch"/*/* | grep -v '^PASS'; }

tests() {
  try "${program[@]}"
  tar -xzf onnx-tests.tar.gz -C "$scratch"
  try onnx_tests
}

trials() { TILEFUSE_CUDA_TRY=all tests; }

benchmark() { try python3 -m bench.gpu benchmark "${sizes[@]}"; }

tune() { try python3 -m bench.gpu tune "${sizes[@]}" --table "$results/timings.jsonl"; }

# Two tests run out of memory on purpose, which the sanitizer would count.
sanitizer() {
  local check=(compute-sanitizer --error-exitcode 1 --tool)
  try "${check[@]}" memcheck "${program[@]}" --gtest_filter='-Large.*:*.Too*'
  for tool in racecheck synccheck; do
    try "${check[@]}" $tool "${program[@]}" \
      --gtest_filter='MatMul.Every*:MatMul.Experts*:MatMul.BlocksShare*:Attention.*:Rows.*:Decoding.Picks*:Decoding.Linear*'
  done
}

(($#)) || set -- "${parts[@]}"
for part; do
  [[ " ${parts[*]} " == *" $part "* ]] || { echo "There is no part '$part'" >&2; exit 2; }
done
failed=()
for part; do
  echo "==> $part, after $SECONDS s"
  (status=0; "$part"; exit $status) 2>&1 | tee "$results/$part.txt" || failed+=("$part")
done
((${#failed[@]} == 0)) || { echo "==> Failed: ${failed[*]}"; exit 1; }
echo "==> All passed, in $SECONDS s"
