# `make run` and `make test` set up everything that they need, in .venv and build.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
SWEEPS ?= OFF
VLLM_VENV ?= $(VENV)/vllm
WITH_CUDA = ON
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/python

NATIVE_SOURCES = $(shell find include src bindings tests/cpp examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
CONFIGURE = cmake -G Ninja --log-level=NOTICE
CTEST = ctest --output-on-failure --no-tests=error -j $(JOBS) --test-dir
PACKAGE = pyproject-build --no-isolation --skip-dependency-check
OLDEST = $(shell grep -oP '"\K[\w-]+>=[\d.]+' pyproject.toml | sed 's/>=/==/' | sort -u)
HAS_AVX512 = $(shell grep -qw avx512_vnni /proc/cpuinfo && echo ON || echo OFF)

# Builds the CPU's kernels and the C++ tests in build/TARGET, with more of CMake's flags, and runs them.
define test-variant
	$(CONFIGURE) -S . -B build/$@ -DTIGHTBIT_CUDA=OFF -DTIGHTBIT_TESTS=ON $(1)
	cmake --build build/$@ -j $(JOBS)
	$(CTEST) build/$@
endef

.PHONY: run test test-vllm sanitize test-old-x86 test-aarch64 example wheel test-wheel test-install test-oldest lint format build test-build clean

# Without a GPU its kernels, which are most of the build, are left out.
run: WITH_CUDA = $(if $(wildcard /dev/nvidiactl /proc/driver/nvidia /dev/dxg /dev/nvmap),ON,OFF)
run: build
	tightbit compare $(ARGS)

test: test-build
	$(CTEST) build
	pytest $(ARGS)

# A real vLLM, which pins its own torch, runs the library that `make build` made. Each of its
# processes imports thousands of modules, so their bytecode is kept.
test-vllm: build $(VLLM_VENV)/ready
	PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=$(abspath $(VLLM_VENV))/bytecode \
	    $(VLLM_VENV)/bin/python -m pytest tests/serving $(ARGS)

sanitize: $(VENV)/tools
	scripts/system-packages gtest
	$(call test-variant,-DTIGHTBIT_SANITIZE=ON -DTIGHTBIT_AVX512=$(HAS_AVX512) \
	    -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-Og -g1')

# QEMU's qemu64 has nothing newer than SSE3.
test-old-x86: test-build
	scripts/system-packages qemu
	qemu-x86_64 -cpu qemu64 build/tests/cpp/tightbit_tests --gtest_brief=1 $(ARGS)

# As a Cortex-A53, a Neoverse N1 and QEMU's newest processor. SWEEPS=ON adds the longest tests.
test-aarch64: $(VENV)/tools
	scripts/system-packages qemu aarch64
	$(call test-variant,--toolchain cmake/aarch64-linux-gnu.cmake -DTIGHTBIT_GTEST_SOURCE=/usr/src/googletest \
	    -DTIGHTBIT_SWEEPS=$(SWEEPS) -Wno-deprecated)

example: build
	rm -rf build/example
	cmake --install build --prefix build/example/prefix >/dev/null
	$(CONFIGURE) -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=$(CURDIR)/build/example/prefix \
	    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	cmake --build build/example
	build/example/multiply

# It reuses the objects in build. auditwheel names the oldest systems that can load the library.
wheel: build
	rm -rf dist build/wheel
	$(PACKAGE) --sdist
	$(PACKAGE) --wheel --outdir build/wheel --config-setting build-dir=build
	auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist build/wheel/*.whl

test-wheel: wheel
	PYTHON=$(PYTHON) scripts/try-install "pip install '$$(realpath dist/*.whl)[models]' $(ARGS)"

# Each command in the manual that builds from source.
test-install:
	sed -n 's/^\(pip install .*\[models\][^$$]*\)$$/\1/p' docs/install.md | grep -v dist/ | \
	    PYTHON=$(PYTHON) xargs -d '\n' -n 1 scripts/try-install

# The Python tests on the oldest release of each package that pyproject.toml allows.
test-oldest:
	PYTHON=$(PYTHON) scripts/try-install "pip install $(OLDEST) ninja && \
	    pip install --no-build-isolation '.[models]' $(ARGS)" pytest

lint: test-build example
	clang-format --dry-run --Werror $(NATIVE_SOURCES)
	ruff format --check
	ruff check
	mypy
	python scripts/tidy.py build
	python scripts/tidy.py build/example

format: $(VENV)/ready
	clang-format -i $(NATIVE_SOURCES)
	ruff check --select I --fix
	ruff format

build: $(VENV)/ready
	$(CONFIGURE) -S . -B build -DPython_EXECUTABLE=$(BIN)/python -DTIGHTBIT_TORCH=ON \
	    -DTIGHTBIT_IN_PLACE=ON -DTIGHTBIT_CUDA=$(WITH_CUDA) $(CMAKE_FLAGS)
	cmake --build build -j $(JOBS) --target tightbit_torch

test-build: build
	scripts/system-packages gtest
	$(CONFIGURE) -B build -DTIGHTBIT_TESTS=ON
	cmake --build build -j $(JOBS)

$(VENV)/tools:
	PYTHON=$(PYTHON) scripts/system-packages compiler venv
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'scikit-build-core>=1.0' cmake ninja
	touch $@

# The package is installed as a link to python/, and `make build` puts the library there.
$(VENV)/ready: pyproject.toml $(VENV)/tools
	$(BIN)/pip install --no-build-isolation --editable '.[models,dev]' \
	    --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace
	touch $@

$(VLLM_VENV)/packages: tests/serving/requirements.txt
	PYTHON=$(PYTHON) scripts/system-packages venv
	$(PYTHON) -m venv --clear $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet $$(grep '^uv==' $<)
	$(VLLM_VENV)/bin/uv pip install --quiet --python $(VLLM_VENV) --no-cache --no-deps --requirement $<
	touch $@

$(VLLM_VENV)/ready: pyproject.toml $(VLLM_VENV)/packages
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable . \
	    --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace
	touch $@

clean:
	rm -rf build dist python/tightbit/*.so
