PYTHON ?= python3
VENV ?= .venv
DIST ?= dist
# One GPU architecture and this processor's instruction set are enough to develop with. A plain
# `pip install .` builds the default sets.
export JAGGED_OPS_CUDA_ARCHS ?= 90
ISAS = native
test-long test-robustness: ISAS = default
export JAGGED_OPS_CPU_ISAS = $(ISAS)
export PATH := $(abspath $(VENV))/bin:$(PATH)
# pip compiles no module beforehand, so each is compiled when first imported, and has to be kept.
unexport PYTHONDONTWRITEBYTECODE

NATIVE_SOURCES = $(shell find xla_ffi tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
BUILD_OPTIONS = --quiet --no-build-isolation --no-deps --config-settings=build-dir=build/dev

.PHONY: install emulator wheel dev-wheel demo test test-fast test-long test-robustness test-arm test-versions lint format fixtures bench bench-headline gpu-check

# Dependency groups need pip 25.1.
$(VENV)/bin/python:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

$(VENV)/requirements: pyproject.toml | $(VENV)/bin/python
	@echo "Installing JAX, torch and the test tools in $(VENV): about 2 minutes the first time"
	@$(VENV)/bin/python -m pip install --quiet --no-compile --group dev
	@$(VENV)/bin/python -m pip install --quiet --no-compile --no-deps --group no-deps
	@touch $@

# An editable install. Run it again after changing native code: only what changed is rebuilt.
install: $(VENV)/requirements
	@echo "Compiling the kernels that changed. On 2 cores, all take 2 minutes, and 7 with CUDA"
	@JAGGED_OPS_WERROR=ON $(VENV)/bin/python -m pip install $(BUILD_OPTIONS) --editable .

# For other machines. The wheel is built from the source distribution, which shows that to be whole.
wheel: | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --group wheel
	rm -rf build/wheel
	@echo "Compiling for every processor and GPU: about 25 minutes on 2 cores"
	JAGGED_OPS_NATIVE=OFF JAGGED_OPS_CPU_ISAS=default JAGGED_OPS_CUDA=ON JAGGED_OPS_CUDA_ARCHS=default \
		$(VENV)/bin/python -m build --outdir build/wheel
	auditwheel repair --wheel-dir $(DIST) build/wheel/*.whl
	cp build/wheel/*.tar.gz $(DIST)

# With only the kernels that `make install` builds.
dev-wheel: $(VENV)/requirements
	rm -rf build/dev-wheel
	JAGGED_OPS_WERROR=ON $(VENV)/bin/python -m pip wheel $(BUILD_OPTIONS) --wheel-dir build/dev-wheel .
	auditwheel repair --zip-compression-level 1 --wheel-dir $(DIST) build/dev-wheel/*.whl

emulator:
	tests/emulator/run true

# The demo runs on the CPU, so it builds no CUDA library. But after `make install` it keeps that
# build's settings, as others would compile everything again.
DEMO_BUILD = $(if $(wildcard $(VENV)/requirements),JAGGED_OPS_WERROR=ON,JAGGED_OPS_CUDA=OFF)
demo: | $(VENV)/bin/python
	@echo "Installing JAX and torch in $(VENV): about a minute the first time"
	@$(VENV)/bin/python -m pip install --quiet --no-compile --group demo
	@echo "Compiling the kernels: about 2 minutes on 2 cores the first time"
	@$(DEMO_BUILD) $(VENV)/bin/python -m pip install $(BUILD_OPTIONS) --editable .
	$(VENV)/bin/python -m examples.recommender
	$(VENV)/bin/python -m examples.flax_recommender

# pip and mypy each use one core, so the emulator is built beside them.
test:
	@$(MAKE) --no-print-directory -j3 install lint emulator
	$(VENV)/bin/python -m pytest -q -n auto --dist worksteal

# For use between commits: every op's results, derivatives and errors on the CPU.
test-fast: install
	$(VENV)/bin/python -m pytest -q -x -n auto --dist worksteal tests/ops tests/test_docs.py \
		$(patsubst %,tests/rules/test_%.py,parity bad_input cost shortcuts)

# torch-scatter comes only as source, which takes minutes to build against the installed torch.
$(VENV)/torch-scatter: $(VENV)/requirements
	$(VENV)/bin/python -m pip install --quiet --no-build-isolation torch-scatter==2.1.2
	touch $@

test-long: install $(VENV)/torch-scatter
	$(VENV)/bin/python -m pytest -q -n auto --dist worksteal -m slow
	$(VENV)/bin/python -m parity --thorough

test-robustness: install
	$(VENV)/bin/python -m pytest -q -n auto --dist worksteal -m "slow or not slow" \
		tests/fuzz tests/test_robustness.py tests/test_huge_arrays.py

# The NEON kernels, under qemu. It needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: install
	cmake -GNinja -S tests/arm -B build/arm/host
	cmake -GNinja -S tests/arm -B build/arm/neon -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/arm/host
	cmake --build build/arm/neon
	$(VENV)/bin/python -m pytest -q -n auto --dist worksteal tests/arm/neon.py

# The wheel in clean environments. For ARGS, see tests/versions.py --help.
test-versions:
	$(PYTHON) tests/versions.py $(ARGS)

lint: $(VENV)/requirements
	ruff check .
	ruff format --check .
	@clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(VENV)/bin/python -m mypy

format: $(VENV)/requirements
	ruff check --fix-only --quiet .
	ruff format --quiet .
	@clang-format -i $(NATIVE_SOURCES)

# After adding a kernel: saves programs that call each one, for later releases to run.
fixtures: install
	PYTHONPATH=tests JAX_NUM_CPU_DEVICES=2 $(VENV)/bin/python -m fixtures.make

# It has torch's version number, and is for x86-64 alone. Without --no-deps pip might replace torch.
$(VENV)/zentorch: $(VENV)/requirements
	$(VENV)/bin/python -m pip install --quiet deprecated
	-$(VENV)/bin/python -m pip install --quiet --no-deps "zentorch==2.13.*" && touch $@

# These two need tcmalloc: Debian's libtcmalloc-minimal4.
BENCH = $(VENV)/bin/python -m benchmarks --seconds 0.5 --compile --write-docs $(ARGS)
bench: install $(VENV)/torch-scatter $(VENV)/zentorch
	$(BENCH) --sweep --growth
	$(VENV)/bin/python -m benchmarks.pyg_layers

# Only the figures that the README quotes, the chart, and the table of PyG's layers.
bench-headline: install $(VENV)/zentorch
	$(BENCH) headline
	$(VENV)/bin/python -m benchmarks.pyg_layers

# For a machine with a GPU. It uses $(PYTHON) and the frameworks that it has, and no network.
gpu-check:
	$(PYTHON) tests/cuda/gpu_check.py $(ARGS)
