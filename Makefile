# Short names for the usual jobs. CMake does the building, and Python's tools live in .venv.
PYTHON ?= python3
JOBS ?= $(shell nproc)
VENV := $(CURDIR)/.venv
IN_VENV := VIRTUAL_ENV="$(VENV)" PATH="$(VENV)/bin:$$PATH"
BUILD := cmake --build build --parallel $(JOBS) --target
PYTEST := -m pytest -q -rfE --dist worksteal
C_FILES = $(shell find cli examples hosts include src tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
# declarations.cpp compiles only against the CUDA toolkit, and tests/tensorrt_cpp with `kiln sdk`.
WINDOWS_FILES = $(wildcard cli/windows/*.c src/base/windows/*.c)
TIDY_FILES = $(filter-out $(WINDOWS_FILES) %/declarations.cpp tests/tensorrt_cpp/%,$(filter %.c %.cpp,$(C_FILES)))
MAKEFLAGS += --no-print-directory

.PHONY: all configure demo test-programs test test-gpu test-hosts test-llm test-slow test-tensorrt test-torch test-wheel lint clean
.PHONY: configure-windows test-windows windows
.NOTPARALLEL:

all: configure
	$(BUILD) kiln kiln_static kiln_command

configure:
	cmake -S . -B build --log-level=WARNING $(CMAKE_FLAGS)

# Only a machine with NVIDIA's driver needs NVRTC, and only to build the plan.
HAS_DRIVER := $(wildcard /dev/nvidiactl /dev/dxg)
demo: all
	$(BUILD) classify
	$(if $(HAS_DRIVER),-$(MAKE) .venv/nvrtc.stamp)
	$(IN_VENV) build/kiln build examples/digits/digits.onnx --shape image=1x1x8x8 -o build/digits.plan
	build/classify build/digits.plan examples/digits/images/*.pgm

test-programs: configure
	$(BUILD) all test_programs

test: test-programs .venv/test.stamp
	cd build && $(IN_VENV) ctest --output-on-failure --parallel $(JOBS)
	$(IN_VENV) python $(PYTEST) -n $(JOBS) $(PYTEST_FLAGS)

test-slow: test-programs .venv/test.stamp
	$(IN_VENV) python $(PYTEST) -n 1 -m slow $(PYTEST_FLAGS)

test-llm: all .venv/llm.stamp
	$(BUILD) generate
	$(IN_VENV) python $(PYTEST) -m llm tests/llm $(PYTEST_FLAGS)

test-tensorrt: all .venv/test.stamp
	$(IN_VENV) python $(PYTEST) -n $(JOBS) -m tensorrt_cpp tests/tensorrt_cpp $(PYTEST_FLAGS)

# PyTorch is large, so it has an environment of its own.
test-torch: all .venv/torch.stamp
	.venv/torch/bin/python -m pytest -q -rfEs tests/pytorch $(PYTEST_FLAGS)

# Triton, ONNX Runtime and Ray. Each server runs in a network namespace that has only loopback.
TRITON := $(VENV)/triton/pytriton/tritonserver/bin/tritonserver
HOSTS_PYTEST := env KILN_TEST_TRITON="$(TRITON)" .venv/hosts/bin/python -m pytest -q -rfE
test-hosts: all .venv/hosts.stamp
	$(BUILD) cuda_double cudart_double
	tests/hosts/isolated $(HOSTS_PYTEST) -n 2 --dist loadfile --timeout 300 tests/hosts $(PYTEST_FLAGS)
	$(HOSTS_PYTEST) -m 'slow or not slow' tests/cluster $(PYTEST_FLAGS)

test-wheel: .venv/hosts.stamp
	$(HOSTS_PYTEST) -m slow tests/hosts/test_host_pages.py $(PYTEST_FLAGS)

# These start many interpreters, each of which would otherwise compile its large imports again.
test-hosts test-torch test-wheel: export PYTHONDONTWRITEBYTECODE :=

# Cross-builds the zip and the wheel into dist/.
WINDOWS := build/windows
windows: configure-windows | .venv/bin/pip
	cmake --build $(WINDOWS) --parallel $(JOBS) --target kiln kiln_command
	cpack --config $(WINDOWS)/CPackConfig.cmake -B $(WINDOWS)/zip
	mkdir -p dist && cp $(WINDOWS)/zip/*.zip dist/
	_PYTHON_HOST_PLATFORM=win-amd64 .venv/bin/pip wheel --quiet --disable-pip-version-check \
	    --no-deps --wheel-dir dist . --config-settings cmake.source-dir=cmake/windows/wheel \
	    --config-settings cmake.define.BUILT=$(CURDIR)/$(WINDOWS) --config-settings build.targets=all

configure-windows:
	cmake -S . -B $(WINDOWS) --toolchain cmake/windows/toolchain.cmake --log-level=WARNING $(CMAKE_FLAGS)

test-windows: all windows .venv/test.stamp $(WINDOWS)/python.stamp
	cmake --build $(WINDOWS) --parallel $(JOBS) --target test_programs
	@echo clang-tidy && printf '%s\n' $(WINDOWS_FILES) | xargs -P $(JOBS) -n 2 \
	    clang-tidy --quiet -p $(WINDOWS) --extra-arg=-fno-caret-diagnostics
	tests/windows/with-wine .venv/bin/python $(PYTEST) -rfEs -n $(JOBS) -m windows tests/windows $(PYTEST_FLAGS)

# A GPU machine often has the packages already, and no network.
test-gpu: test-programs
	@if $(PYTHON) -c 'import onnx, onnxruntime, pytest, xdist' 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) .venv/test.stamp && export $(IN_VENV) && python=python; fi && \
	$$python $(PYTEST) -rfEs -m 'gpu and not slow' -n auto --maxprocesses 16 $(PYTEST_FLAGS)

lint: configure .venv/test.stamp
	@echo clang-format && clang-format --dry-run --Werror $(C_FILES)
	$(IN_VENV) ruff format --check .
	$(IN_VENV) ruff check .
	$(IN_VENV) mypy
	@echo clang-tidy && printf '%s\n' $(TIDY_FILES) | xargs -P $(JOBS) -n 8 \
	    clang-tidy --quiet -p build --extra-arg=-fno-caret-diagnostics --extra-arg=-I$(CURDIR)/cli

clean:
	rm -rf build .venv

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/nvrtc.stamp: | .venv/bin/pip
	.venv/bin/pip install --quiet --disable-pip-version-check --retries 1 nvidia-cuda-nvrtc-cu12
	touch $@

.venv/test.stamp: tests/requirements.txt .venv/nvrtc.stamp
	.venv/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	touch $@

.venv/llm.stamp: tests/llm/requirements.txt .venv/test.stamp
	.venv/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

# Wine would take conda's lib for Lib, and lacks a function that _wmi calls.
$(WINDOWS)/python.stamp: tests/windows/requirements.txt | .venv/bin/pip
	rm -rf $(WINDOWS)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/$(WINDOWS)/python --platform win-64 \
	    --override-channels --channel conda-forge python=3.12
	rm -rf $(WINDOWS)/python/lib $(WINDOWS)/python/DLLs/_wmi.pyd
	.venv/bin/pip install --quiet --disable-pip-version-check --no-compile --only-binary :all: \
	    --platform win_amd64 --python-version 3.12 --target $(WINDOWS)/python/Lib/site-packages -r $<
	touch $@

.venv/torch.stamp: tests/pytorch/requirements.txt | .venv/bin/pip
	$(PYTHON) -m venv .venv/torch
	.venv/torch/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	touch $@

# Only the server of nvidia-pytriton is wanted, not its Python or the old NumPy that goes with it.
.venv/hosts.stamp: tests/hosts/requirements.txt | .venv/bin/pip
	$(PYTHON) -m venv .venv/hosts
	.venv/hosts/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	.venv/hosts/bin/pip install --quiet --disable-pip-version-check --no-compile --no-deps \
	    --upgrade --target .venv/triton nvidia-pytriton==0.7.0
	chmod +x "$(TRITON)"
	touch $@
