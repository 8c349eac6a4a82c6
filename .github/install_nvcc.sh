#!/usr/bin/env bash
# Installs nvcc and the CUDA runtime's headers in /usr/local/cuda, as root in a Debian 12 container.
# Usage: .github/install_nvcc.sh 13.0
set -euo pipefail
repository=https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64

curl --fail --location --output /tmp/cuda-keyring.deb "$repository/cuda-keyring_1.1-1_all.deb"
dpkg --install /tmp/cuda-keyring.deb
apt-get update -qq
apt-get install -qq --yes --no-install-recommends "cuda-minimal-build-${1/./-}"
