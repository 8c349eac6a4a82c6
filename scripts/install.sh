#!/usr/bin/env bash
# Builds hotops and installs it in .venv, with all that it needs. Later runs are incremental.
# HOTOPS_UNITY_BUILD=ON makes the first run faster, and the later ones slower.
# Usage: scripts/install.sh BUILD_DIR EXTRAS [--with-tests]
set -euo pipefail
cd "$(dirname "$0")/.."
build_dir=$1
extras=$2

if [[ ${3:-} == --with-tests ]]; then
  tests=ON
  scripts/install_system_packages.sh libgtest-dev
else
  tests=OFF
  scripts/install_system_packages.sh
fi

[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
export PATH=$PWD/.venv/bin:$PATH
echo "Installing torch 2.11.0 and the build tools in .venv (minutes, the first time)"
pip install --quiet torch==2.11.0 numpy 'scikit-build-core>=0.10' 'pybind11>=3.0' 'cmake>=3.26' ninja

has_nvcc() {
  command -v "${CUDACXX:-nvcc}" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" >/dev/null
}
if [[ -z ${HOTOPS_CUDA:-} ]] && ! has_nvcc; then
  echo "There is no nvcc here, so hotops is built for the CPU alone."
  export HOTOPS_CUDA=OFF
fi

echo "Building hotops in $build_dir (minutes, the first time)"
pip install --quiet --no-build-isolation ".[$extras]" \
  --config-settings "build-dir=$build_dir" --config-settings "cmake.define.HOTOPS_TESTS=$tests" \
  --config-settings "cmake.define.HOTOPS_UNITY_BUILD=${HOTOPS_UNITY_BUILD:-OFF}"
python -m hotops info
