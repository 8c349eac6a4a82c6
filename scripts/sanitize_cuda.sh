#!/usr/bin/env bash
# Records the calls that the CUDA tests make to our ops, and replays them under compute-sanitizer.
# Usage: scripts/sanitize_cuda.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1

HOTOPS_CALLS=$(mktemp -d)
export HOTOPS_CALLS
trap 'rm -r "$HOTOPS_CALLS"' EXIT
PYTHONPATH=tests/sanitizer${PYTHONPATH:+:$PYTHONPATH} OMP_NUM_THREADS=1 "$python" -m pytest -q \
  -n auto --maxprocesses 16 -p record_calls -k cuda -m 'not huge' tests/python/{nn,ngram,pq}

# Each tensor then has an allocation of its own, of its exact size.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
sanitize() { compute-sanitizer --error-exitcode 1 --show-backtrace no "$@"; }
replay=("$python" tests/sanitizer/replay_calls.py "$HOTOPS_CALLS")
sanitize --tool memcheck --kernel-name kns=hotops "${replay[@]}"
# It has to see torch's kernels write.
sanitize --tool initcheck "${replay[@]}"
# It takes minutes on a large call.
sanitize --tool racecheck --kernel-name kns=hotops "${replay[@]}" --most-mib 4
