# Every target builds what it needs from Python, make, g++ and OpenSSL's headers.
PYTHON ?= python3
ENGINE ?= vllm
JOBS ?= 3
UV := .venv-uv/bin/uv

# By default the engines probe outside addresses, and vLLM sends usage statistics.
export VLLM_HOST_IP := 127.0.0.1
export SGLANG_HOST_IP := 127.0.0.1
export HOST_IP := 127.0.0.1
export VLLM_NO_USAGE_STATS := 1
export DO_NOT_TRACK := 1
export GLOO_SOCKET_IFNAME := lo
# Without cached bytecode, an engine takes three times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help envs demo lint test test-all test-gpu test-quick performance

help:
	@echo "make demo [ENGINE=sglang]  serve small models through the plugin"
	@echo "make test                  lint, types and the tests, as in CI"
	@echo "make test-all              the same, on every compile target and layout"
	@echo "make test-gpu              on a GPU, every test that uses it"
	@echo "make test-quick            lint and the tests that start no engine"
	@echo "make envs                  build .venv-vllm and .venv-sglang"
	@echo "make performance           on a GPU, print the benchmarks' tables and put them in docs/"

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

# The engines pin conflicting dependencies, so each has its own environment.
envs: .venv-vllm/.ready .venv-sglang/.ready

.venv-vllm/.ready: pyproject.toml requirements/dev.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	@echo "Installing vLLM into $(@D): several GB, once."
	$(UV) pip install --quiet --python $(@D) vllm==0.35.0 tensorizer==2.12.1 -r requirements/dev.txt -e .
	touch $@

.venv-sglang/.ready: pyproject.toml requirements/dev.txt requirements/sglang.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	@echo "Installing SGLang into $(@D): several GB, once."
	$(UV) pip install --quiet --python $(@D) -r requirements/sglang.txt -r requirements/dev.txt -e .
	$(UV) pip install --quiet --python $(@D) --no-deps sglang==1.0.1
	touch $@

include tests/wheels.mk
FLA := $(WHEELS)/fla_core-0.6.2

demo: .venv-$(ENGINE)/.ready
	.venv-$(ENGINE)/bin/python -m demo --engine $(ENGINE)

lint: .venv-vllm/.ready
	.venv-vllm/bin/ruff check
	.venv-vllm/bin/ruff format --check
	.venv-vllm/bin/mypy
	.venv-vllm/bin/lint-imports --no-logo --cache-dir .cache/imports

# The suites run side by side, one thread each. The three long ones start together, so that on two
# cores none is left to run alone at the end.
SUITES := suite-vllm suite-operators suite-sglang suite-project
MARKS ?= not exhaustive
PYTEST := OMP_NUM_THREADS=1 .venv-vllm/bin/python -m pytest --quiet --durations=5 -m "$(MARKS)"
.PHONY: $(SUITES)

test: envs wheels
	$(MAKE) --no-print-directory --jobs=$(JOBS) --output-sync --keep-going $(SUITES) lint

test-all:
	$(MAKE) --no-print-directory test MARKS=

suite-vllm:
	$(PYTEST) tests/vllm_plugin
suite-operators:
	$(PYTEST) tests/shared_ops
suite-sglang:
	$(subst .venv-vllm,.venv-sglang,$(PYTEST)) tests/sglang_plugin
suite-project:
	$(PYTEST) $(addprefix --ignore=tests/,shared_ops vllm_plugin sglang_plugin)

# On one GPU, side by side. Name other interpreters to test the engines as installed elsewhere.
VLLM_PYTHON ?= .venv-vllm/bin/python
SGLANG_PYTHON ?= .venv-sglang-gpu/bin/python
GPU_NEEDS ?= .venv-vllm/.ready .venv-sglang-gpu/.ready $(FLA)/.unpacked
GPU_PYTEST := -m pytest --gpu --quiet --durations=5 --dist=loadgroup --no-loadscope-reorder
OPERATOR_WORKERS ?= 9
GPU_SUITES := gpu-vllm gpu-sglang gpu-operators gpu-a100 gpu-whole
.PHONY: $(GPU_SUITES)
$(GPU_SUITES) performance: export OMP_NUM_THREADS := 1
$(GPU_SUITES) performance: export TORCHINDUCTOR_COMPILE_THREADS := 1
$(GPU_SUITES) performance: export TRITON_CACHE_MANAGER := testbed.compile_once:LockedCache
# Line numbers are a fifth of a compilation. To have them in a sanitizer's report, set this to 0.
gpu-operators gpu-a100: export TRITON_DISABLE_LINE_INFO ?= 1
# An engine that takes the whole GPU waits for this lock.
SHARING := flock --shared --close testbed/gpu_memory.py
OPERATORS_PYTHON = PYTHONPATH=$(FLA):$$PYTHONPATH $(SHARING) $(VLLM_PYTHON)

# SGLang with all its dependencies, for its stock CUDA platform.
.venv-sglang-gpu/.ready: pyproject.toml requirements/dev.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --python $(@D) sglang==1.0.1 -r requirements/dev.txt -e .
	touch $@

test-gpu: $(GPU_NEEDS)
	$(MAKE) --no-print-directory --jobs --keep-going $(GPU_SUITES)

gpu-vllm:
	$(SHARING) $(VLLM_PYTHON) $(GPU_PYTEST) --numprocesses=8 -m "not whole_gpu" tests/vllm_plugin
gpu-sglang:
	$(SHARING) $(SGLANG_PYTHON) $(GPU_PYTEST) --numprocesses=8 tests/sglang_plugin
gpu-operators:
	$(OPERATORS_PYTHON) $(GPU_PYTEST) --numprocesses=$(OPERATOR_WORKERS) tests/shared_ops
gpu-a100:
	$(OPERATORS_PYTHON) $(GPU_PYTEST) --numprocesses=2 --as-a100 tests/shared_ops
# By default vLLM takes all the memory that is free. These get ready meanwhile, and then take turns.
gpu-whole:
	$(VLLM_PYTHON) $(GPU_PYTEST) --numprocesses=4 -m whole_gpu tests/vllm_plugin

test-quick: .venv-vllm/.ready wheels
	.venv-vllm/bin/ruff check
	$(PYTEST) --numprocesses=$(JOBS) -m "not slow" tests/shared_ops

# The rivals that vLLM's wheel does not carry. Without them, their columns are skipped.
RIVALS := .cache/rivals
PERFORMANCE_NEEDS ?= .venv-vllm/.ready $(RIVALS)/.ready

$(RIVALS)/.ready: | .venv-vllm/.ready
	$(UV) pip install --quiet --python .venv-vllm --no-deps --target $(@D) fla-core==0.6.2 sglang==1.0.1
	touch $@

performance: $(PERFORMANCE_NEEDS)
	@mkdir -p .cache
	PYTHONPATH=$$PYTHONPATH:$(RIVALS) $(VLLM_PYTHON) -m benchmarks --json .cache/performance.json \
		$${BEFORE:+--before "$$BEFORE"}
	$(VLLM_PYTHON) -m benchmarks.report .cache/performance.json
