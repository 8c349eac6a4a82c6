#!/usr/bin/env bash
# Runs the ops' CUDA tests under one of compute-sanitizer's tools.
# Usage: scripts/sanitize_cuda.sh TOOL PYTHON [PYTEST OPTIONS]
set -euo pipefail
cd "$(dirname "$0")/.."
tool=$1
python=$2
shift 2

# Each tensor then has an allocation of its own, of its exact size.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
export PYTHONPATH=tests/python:tests/python/nn${PYTHONPATH:+:$PYTHONPATH}
# Child processes are left out, as they trip device assertions on purpose.
options=(--tool "$tool" --error-exitcode 1 --target-processes application-only --show-backtrace no)
# initcheck has to see torch's kernels write.
[[ $tool == initcheck ]] || options+=(--kernel-name kns=hotops)
compute-sanitizer "${options[@]}" "$python" -m pytest -q -p under_sanitizer -k cuda -m 'not huge' \
  tests/python/{nn,ngram,pq} "$@"
