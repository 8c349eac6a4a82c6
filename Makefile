# Each target does its own set-up: system packages, a .venv with torch, and the build.
PYTHON ?= python3
export PYTHON

BIN := .venv/bin
BUILD := build/make
JOBS := $(shell getconf _NPROCESSORS_ONLN)
FUZZ_SECONDS ?= 600
NATIVE_SOURCES = $(shell find csrc examples tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test lint sanitize sanitize-cuda fuzz wheels
.NOTPARALLEL:

demo:
	@scripts/install.sh $(BUILD) examples
	$(BIN)/python examples/train.py

# The workers' threads outnumber the cores, so they must not spin while they wait.
test:
	@scripts/install.sh $(BUILD) test --with-tests
	$(BUILD)/tests/cpp/hotops_tests --gtest_brief=1
	scripts/check_package.sh $(BUILD)
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive \
		$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not huge'
	$(BIN)/python -m pytest -q -m huge

lint:
	@scripts/install.sh $(BUILD) test,lint --with-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/stubtest --concise hotops._C hotops._build_facts
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	@# clang-tidy needs each file's own command, which a unity build lacks.
	@$(BIN)/cmake -S . -B build/lint -G Ninja --log-level=ERROR -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir) \
		-DHOTOPS_CUDA=$${HOTOPS_CUDA:-AUTO} -DHOTOPS_TESTS=ON -DHOTOPS_UNITY_BUILD=OFF >/dev/null
	@echo clang-tidy; echo $(filter %.cpp,$(NATIVE_SOURCES)) | \
		xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy -p build/lint --quiet

sanitize:
	@scripts/build_core.sh build/address hotops_tests -fsanitize=address,undefined
	build/address/tests/cpp/hotops_tests --gtest_brief=1
	@scripts/build_core.sh build/thread hotops_tests -fsanitize=thread
	build/thread/tests/cpp/hotops_tests --gtest_brief=1

sanitize-cuda:
	@scripts/install.sh $(BUILD) test --with-tests
	scripts/sanitize_cuda.sh $(BIN)/python

fuzz:
	@scripts/install_system_packages.sh clang libclang-rt-dev
	@scripts/build_core.sh build/fuzz tokenizer_fuzzer -fsanitize=fuzzer-no-link,address,undefined \
		-DCMAKE_CXX_COMPILER=clang++ -DHOTOPS_FUZZER=ON
	@mkdir -p build/fuzz/corpus
	build/fuzz/tests/fuzz/tokenizer_fuzzer -max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=30 \
		-entropic=0 -artifact_prefix=build/fuzz/ build/fuzz/corpus tests/fuzz/seeds

# ARCHITECTURES='8.0 9.0+PTX' builds for fewer GPUs.
wheels:
	@scripts/install_system_packages.sh
	@scripts/wheels/build.sh
