#!/usr/bin/env bash
# Builds one target of the core alone, without torch or CUDA, for a sanitizer or the fuzzer.
# Usage: scripts/build_core.sh BUILD_DIR TARGET COMPILER_FLAGS [CMAKE_OPTION...]
set -euo pipefail
cd "$(dirname "$0")/.."
build_dir=$1
target=$2
flags=$3
shift 3

scripts/install_system_packages.sh libgtest-dev
[[ -x build/tools/bin/pip ]] || "${PYTHON:-python3}" -m venv build/tools
export PATH=$PWD/build/tools/bin:$PATH
pip install --quiet 'cmake>=3.26' ninja

cmake -G Ninja -B "$build_dir" --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
  -DHOTOPS_PYTHON=OFF -DHOTOPS_CUDA=OFF -DHOTOPS_TESTS=ON \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all $flags" "$@"
cmake --build "$build_dir" --target "$target"
