#!/usr/bin/env bash
# Builds a manylinux wheel in dist/ for the torch of $PYTHON, and checks it in a clean environment.
# If $PYTHON has no torch, it uses the one in .venv, which it sets up when needed.
# Usage: [ARCHITECTURES='8.0 9.0+PTX'] scripts/wheels/build.sh [PIP_WHEEL_OPTION...]
set -euo pipefail
cd "$(dirname "$0")/../.."

has_torch() {
  "$1" -c 'import importlib.util, sys; sys.exit(importlib.util.find_spec("torch") is None)'
}

# The x86-64 product lines from Turing to Blackwell that this nvcc knows, with PTX for the newest.
all_architectures() {
  local nvcc codes arch supported=()
  nvcc=$(PATH=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin command -v "${CUDACXX:-nvcc}") || {
    echo "This torch uses CUDA, so its wheel needs nvcc. Set CUDA_HOME to a CUDA Toolkit." >&2
    return 1
  }
  codes=$("$nvcc" --list-gpu-code)
  for arch in 7.5 8.0 8.6 8.9 9.0 10.0 10.3 12.0; do
    if grep -qx "sm_${arch/./}" <<<"$codes"; then supported+=("$arch"); fi
  done
  echo "${supported[*]}+PTX"
}

python=${PYTHON:-python3}
if ! has_torch "$python"; then
  [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
  python=$PWD/.venv/bin/python
  has_torch "$python" || "$python" -m pip install --quiet torch==2.11.0 numpy
fi

# The packaging tools stay out of the environment that has torch.
tools=$PWD/build/wheel-tools
[[ -x $tools/bin/pip ]] || "$python" -m venv "$tools"
"$tools/bin/pip" install --quiet 'auditwheel>=6.8.2' wheel

# The wheel's name promises a CUDA version, so the variables of a local build must not narrow it.
export HOTOPS_CUDA=AUTO
if [[ $("$python" -c 'import torch; print(torch.version.cuda)') != None ]]; then
  TORCH_CUDA_ARCH_LIST=${ARCHITECTURES:-$(all_architectures)}
  export TORCH_CUDA_ARCH_LIST
  echo "CUDA architectures: $TORCH_CUDA_ARCH_LIST"
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m pip wheel --no-deps --wheel-dir "$scratch/built" \
  --config-settings 'build-dir=build/wheel-{cache_tag}' "$@" .

"$tools/bin/wheel" unpack --dest "$scratch/unpacked" "$scratch"/built/*.whl
"$python" scripts/wheels/write_metadata.py "$scratch"/unpacked/*
mkdir "$scratch/labelled"
"$tools/bin/wheel" pack --dest-dir "$scratch/labelled" "$scratch"/unpacked/*

# torch's libraries come from the user's torch, which hotops imports before its extension.
# The others are linked statically: with no patcher, any need to bundle one is an error.
"$tools/bin/auditwheel" repair --exclude 'libtorch*' --exclude 'libc10*' --patcher none \
  --wheel-dir "$scratch/repaired" "$scratch"/labelled/*.whl

PYTHON=$python scripts/wheels/check.sh "$scratch"/repaired/*.whl
mkdir -p dist
mv --verbose "$scratch"/repaired/*.whl dist
