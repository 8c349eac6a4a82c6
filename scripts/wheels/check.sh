#!/usr/bin/env bash
# Installs a wheel in a new virtual environment and runs it there with no compiler on the PATH.
# The environment borrows torch from $PYTHON, which saves gigabytes of downloads.
# Usage: scripts/wheels/check.sh WHEEL
set -euo pipefail
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

"$python" -m venv "$scratch"
site=$("$scratch/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
"$python" -c 'import importlib.metadata as m; print(m.distribution("torch").locate_file(""))' \
  >"$site/torch.pth"
"$scratch/bin/pip" install --quiet --no-compile "$1"

dynamic=$(readelf --dynamic "$site"/hotops/_C.*.so)
if grep -E 'RPATH|RUNPATH' <<<"$dynamic"; then
  echo "The extension has a library search path. It must link its libraries statically." >&2
  exit 1
fi
allowed='\[(libtorch\w*|libc10\w*|libstdc\+\+|libgcc_s|lib(c|m|dl|rt|pthread)|ld-linux[^.]*)\.so'
if grep NEEDED <<<"$dynamic" | grep -Ev "$allowed"; then
  echo "The extension needs a library that is part of neither torch nor the C/C++ runtime." >&2
  exit 1
fi

env -i PATH="$scratch/bin" HOME="$scratch" python "$(dirname "$0")/smoke_test.py"
