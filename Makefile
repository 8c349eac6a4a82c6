# Each target does its own set-up: system packages, a .venv with torch, and the build.
PYTHON ?= python3
export PYTHON

BIN := .venv/bin
BUILD := build/make
JOBS := $(shell getconf _NPROCESSORS_ONLN)
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test lint
.NOTPARALLEL:

demo:
	@scripts/install.sh $(BUILD) examples
	$(BIN)/python examples/train.py

test:
	@scripts/install.sh $(BUILD) test --with-tests
	$(BUILD)/tests/cpp/hotops_tests --gtest_brief=1
	OMP_NUM_THREADS=2 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint:
	@scripts/install.sh $(BUILD) test,lint --with-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	@echo clang-tidy; echo $(filter %.cpp,$(NATIVE_SOURCES)) | \
		xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy -p $(BUILD) --quiet
