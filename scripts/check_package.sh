#!/usr/bin/env bash
# Installs the built core, then builds examples/cpp against that copy alone and runs it.
# Usage: scripts/check_package.sh BUILD_DIR
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --prefix "$scratch/prefix" >/dev/null
cmake -G Ninja -S examples/cpp -B "$scratch/build" -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build "$scratch/build"
"$scratch/build/encode" tests/fuzz/seeds/word_level.json "abc ab" | diff - <(printf '3\n2\n')
