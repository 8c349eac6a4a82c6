#!/usr/bin/env bash
# Installs whichever of the build's Debian packages are missing, and of those given as arguments.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "There is no apt-get here. If a library is missing, the build will name it."
  exit
fi

missing=()
for package in g++ libxxhash-dev libutf8proc-dev libpcre2-dev nlohmann-json3-dev "$@"; do
  status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null || true)
  [[ $status == *installed* && $status != *-installed* ]] || missing+=("$package")
done

# Debian ships these two parts of its Python separately.
python=${PYTHON:-python3}
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
[[ -f $headers/Python.h ]] || missing+=("python$version-dev")
"$python" -c 'import ensurepip' 2>/dev/null || missing+=("python$version-venv")

if ((${#missing[@]})); then
  echo "Installing system packages: ${missing[*]}"
  as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
fi
