# `make run` and `make test` set up everything that they need, in .venv and build.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/python

NATIVE_SOURCES = $(shell find include src bindings tests/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: run test lint format build test-build clean

run: build
	tightbit compare $(ARGS)

test: test-build
	ctest --test-dir build --output-on-failure --no-tests=error -j $(JOBS)
	pytest $(ARGS)

lint: test-build
	clang-format --dry-run --Werror $(NATIVE_SOURCES)
	ruff format --check
	ruff check
	mypy
	python scripts/tidy.py build

format: $(VENV)/ready
	clang-format -i $(NATIVE_SOURCES)
	ruff check --select I --fix
	ruff format

build: $(VENV)/ready
	cmake -S . -B build -G Ninja --log-level=NOTICE -DPython_EXECUTABLE=$(BIN)/python \
	    -DTIGHTBIT_TORCH=ON $(CMAKE_FLAGS)
	cmake --build build -j $(JOBS) --target tightbit_torch

test-build: build
	scripts/system-packages gtest
	cmake -B build --log-level=NOTICE -DTIGHTBIT_TESTS=ON
	cmake --build build -j $(JOBS)

# The package is installed as a link to python/, and `make build` puts the library there.
$(VENV)/ready: pyproject.toml
	PYTHON=$(PYTHON) scripts/system-packages compiler venv
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet scikit-build-core cmake ninja
	$(BIN)/pip install --no-build-isolation --editable '.[models,dev]' \
	    --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace
	touch $@

clean:
	rm -rf build python/tightbit/*.so
