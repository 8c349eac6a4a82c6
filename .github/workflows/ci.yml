name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The runners have no GPU, so the CUDA code is compiled and its tests are skipped.
  test:
    runs-on: ubuntu-24.04
    container: python:3.12-bookworm
    timeout-minutes: 120
    env:
      HOTOPS_CUDA: "ON"
      # 9.0 compiles the Hopper paths, and 7.5 proves that the portable ones build without them.
      TORCH_CUDA_ARCH_LIST: 7.5 9.0
      HOTOPS_UNITY_BUILD: "ON"
    steps:
      - uses: actions/checkout@v4
      - run: .github/install_nvcc.sh 13.0
      - run: make test
      - run: make lint

  sanitize:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # GCC's sanitizers can fail to start with the runner's 32 bits of address randomization.
      - run: sudo sysctl vm.mmap_rnd_bits=28
      - run: make sanitize

  actionlint:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v4
      - uses: docker://rhysd/actionlint:1.7.12
