# `make demo`, `make test` and `make lint` each set up what they need, in .venv/ and build/.

PYTHON ?= python3
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-14
DIST ?= dist
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

# A development build compiles CUDA for one architecture: the first GPU's, or else the oldest.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
         | grep -m1 -E '^[0-9]+\.[0-9]+$$' | tr -d .)
OLD_GPU := $(filter 3% 5% 6% 7%,$(GPU))
CUDAARCHS ?= $(or $(patsubst 90,90a,$(filter-out $(OLD_GPU),$(GPU))),80)

BIN := $(CURDIR)/.venv/bin
GTEST := $(CURDIR)/build/googletest
WHEEL := $(CURDIR)/build/wheel
CONFIGURE = "$(BIN)/cmake" -S . -G Ninja -DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" -DOCTAVO_PYTHON=ON \
  -DPython_EXECUTABLE="$(BIN)/python" -DCMAKE_CUDA_ARCHITECTURES="$(CUDAARCHS)" \
  -DCMAKE_PREFIX_PATH="$(GTEST)/usr" $(CMAKE_FLAGS)
SOURCES = git ls-files --cached --others --exclude-standard

.PHONY: demo module stubs docs test lint wheel googletest
.NOTPARALLEL:

demo: module
	$(if $(OLD_GPU),@echo "This GPU (sm_$(GPU)) is older than Ampere: use the CPU with --device cpu")
	"$(BIN)/octavo" generate $(MODEL) "The capital of France is" $(if $(OLD_GPU),--device cpu) \
	  --kv-cache-dtype fp8 --max-num-batched-tokens 512 --max-tokens 48 --temperature 0

# After this, .venv/bin/octavo and .venv/bin/python run the checkout's code.
module: .venv/installed-dev
	$(CONFIGURE) -B build/dev
	"$(BIN)/cmake" --build build/dev -j $(JOBS) --target _core

# The native module's types are committed, so that mypy needs no build. A test keeps them current.
stubs: module
	"$(BIN)/python" -m nanobind.stubgen --quiet --recursive --module octavo._core -O python/octavo

# The tables of vLLM's flags are committed too, and a test keeps them current.
docs: module
	"$(BIN)/python" -m octavo._vllm.page docs/migrating.md

test: .venv/installed-dev .venv/installed-test googletest
	$(CONFIGURE) -B build/dev -DOCTAVO_TESTS=ON
	"$(BIN)/cmake" --build build/dev -j $(JOBS)
	"$(BIN)/ctest" --test-dir build/dev --output-on-failure
	"$(BIN)/pytest"

# clang-tidy reads most files as a build without CUDA sees them, stubs included, and the host code
# that calls CUDA as a build with it does. It cannot parse the kernels.
lint: .venv/installed-dev .venv/installed-lint googletest
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	$(SOURCES) '*.h' '*.c' '*.cpp' '*.cuh' '*.cu' | xargs $(CLANG_FORMAT) --dry-run --Werror
	$(CONFIGURE) -B build/lint-cpu -DOCTAVO_TESTS=ON -DOCTAVO_CUDA=OFF
	{ $(SOURCES) '*.cpp' ':!*/cuda/*'; $(SOURCES) '*/cuda/stub.cpp'; } \
	  | xargs -n 1 -P $(JOBS) $(CLANG_TIDY) --quiet -p build/lint-cpu
ifeq ($(shell command -v nvcc),)
	@echo "nvcc is not on PATH, so clang-tidy skipped the host code that calls CUDA"
else
	$(CONFIGURE) -B build/lint-cuda -DOCTAVO_CUDA=ON
	$(SOURCES) '*/cuda/*.cpp' ':!*/stub.cpp' \
	  | xargs -n 1 -P $(JOBS) $(CLANG_TIDY) --quiet -p build/lint-cuda
endif

# A manylinux wheel in $(DIST), for every GPU unless CUDAARCHS is given. Built with Python 3.12 or
# later, it serves all of those.
wheel:
	rm -rf "$(WHEEL)-cmake"
	$(PYTHON) -m venv --clear "$(WHEEL)"
	"$(WHEEL)/bin/pip" install --quiet --disable-pip-version-check 'auditwheel>=6,<7' patchelf
	CMAKE_ARGS="$(CMAKE_FLAGS)" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  "$(WHEEL)/bin/pip" wheel --verbose --no-deps --wheel-dir "$(WHEEL)/raw" \
	  --config-settings build-dir="$(WHEEL)-cmake" .
	PATH="$(WHEEL)/bin:$$PATH" auditwheel repair --wheel-dir "$(DIST)" "$(WHEEL)"/raw/*.whl

googletest:
	@CXX="$(CXX)" sh cmake/get-googletest.sh "$(GTEST)"

.venv/bin/pip:
	$(PYTHON) -m venv .venv

# Installs one extra and a link to python/. CMake, not pip, puts the native module there.
.venv/installed-%: pyproject.toml | .venv/bin/pip
	"$(BIN)/pip" install --quiet --disable-pip-version-check --editable ".[$*]" \
	  --config-settings wheel.cmake=false --config-settings wheel.py-api=py3 \
	  --config-settings editable.mode=inplace
	touch $@
