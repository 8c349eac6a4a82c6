name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    # The image's glibc and libstdc++ decide the manylinux tag.
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix: &matrix
        python: ["3.10", "3.11", "3.12", "3.13"]
        torch:
          - { version: 2.11.0, variant: cpu, nvcc: "" }
          - { version: 2.11.0, variant: cu128, nvcc: "12.8" }
          - { version: 2.11.0, variant: cu130, nvcc: "13.0" }
          - { version: 2.16.0, variant: cpu, nvcc: "" }
          - { version: 2.16.0, variant: cu132, nvcc: "13.2" }
        exclude:
          - { python: "3.10", torch: { version: 2.16.0 } }
    steps:
      - uses: actions/checkout@v4
      - if: matrix.torch.nvcc
        run: .github/install_nvcc.sh ${{ matrix.torch.nvcc }}
      - &install_torch
        name: Install torch
        run: >-
          pip install --no-cache-dir torch==${{ matrix.torch.version }} numpy
          --index-url https://download.pytorch.org/whl/${{ matrix.torch.variant }}
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with:
          name: &artifact hotops-py${{ matrix.python }}-torch${{ matrix.torch.version }}-${{ matrix.torch.variant }}
          path: dist/*.whl
          if-no-files-found: error

  # The slim image has no compiler, no CUDA Toolkit and none of the build's packages.
  install:
    needs: build
    runs-on: ubuntu-24.04
    container: python:${{ matrix.python }}-slim-bookworm
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix: *matrix
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: *artifact
          path: dist
      - *install_torch
      - run: pip install dist/*.whl
      - run: python scripts/wheels/smoke_test.py
