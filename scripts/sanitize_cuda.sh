#!/usr/bin/env bash
# Records the calls that the CUDA tests make to our ops, and replays them under compute-sanitizer.
# Usage: scripts/sanitize_cuda.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
export HOTOPS_CALLS=$work/calls OMP_NUM_THREADS=1
PYTHONPATH=tests/sanitizer${PYTHONPATH:+:$PYTHONPATH} "$python" -m pytest -q \
  -n auto --maxprocesses 16 -p record_calls -k cuda -m 'not huge' tests/python/{nn,optim,ngram,pq}

# Each tensor then has an allocation of its own, of its exact size.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
# Arguments: the tool, its options, and the replay's. More processes only queue for the GPU.
sanitize() {
  local processes=3
  # shellcheck disable=SC2086
  seq $processes | xargs -P $processes -I{} \
    compute-sanitizer --tool "$1" $2 --error-exitcode 1 --show-backtrace no \
    "$python" tests/sanitizer/replay_calls.py "$HOTOPS_CALLS" "$work/$1" "${@:3}"
}
ours='--kernel-name kns=hotops'
sanitize memcheck "$ours"
# It has to see torch's kernels write.
sanitize initcheck '' --no-skipped-pairs
# It takes minutes on a large call.
sanitize racecheck "$ours" --most-mib 4 --each-layout-once

# The tokenizer's tests compare with its CPU engine, so they need no replay.
for tool in memcheck initcheck racecheck; do
  compute-sanitizer --tool $tool --error-exitcode 1 --show-backtrace no "$python" -m pytest -q \
    tests/python/tokenizer/test_tokenizer_gpu.py -k 'test_every_kernel'
done
