PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST_OPTIONS := --numprocesses auto --maxprocesses 8 --dist loadgroup

# The newest JAX needs a recent Python. PYENV_VERSION lets pyenv find one that is installed but not selected.
NEWEST_PYTHON ?= $(firstword $(shell for v in 3.14 3.13 3.12; do \
	PYENV_VERSION=$$v python$$v -c 'import sys; print(sys.executable)' 2>/dev/null; done) $(PYTHON))
# Little of what is installed gets imported, so bytecode is written on first use instead.
NEWEST := PYTHONDONTWRITEBYTECODE= .venv-newest/bin/python -m
NEWEST_INSTALL := $(NEWEST) pip install --quiet --no-compile --upgrade
NEWEST_VERSIONS := $(NEWEST) pip list | grep -E '^(distributed|fsspec|huggingface.hub|jax|s3fs|torch|transformers|triton) '
NEWEST_TEST := $(NEWEST) pytest $(PYTEST_OPTIONS)

MANIFESTS ?= shapes/llama3-8b.toml
BUNDLE ?= artifacts
ALL_TARGETS := cuda:sm80 cuda:sm86 cuda:sm89 cuda:sm90 cuda:sm100 cuda:sm103 cuda:sm120 cuda:sm121 \
	tpu:v4 tpu:v5e tpu:v5p tpu:v6e tpu:7x cpu

.PHONY: artifacts artifacts-all bench check-newest check-tpu check-vllm test test-gpu lint

# Without libtpu, TPU targets can only be lowered. A pipeline must ask for that, so that it never ships it unawares.
define build
	@targets=$$($(BIN)/python -m tools.targets $(1)) || exit 1; \
	if ! echo "$$targets" | grep -q '^tpu:'; then lower=; \
	elif [ "$(LOWER_ONLY)" = 1 ]; then lower=--lower-only; \
	elif $(INSTALL) --editable ".[tpu]"; then lower=; \
	elif [ -n "$$CI" ]; then echo "libtpu could not be installed. Set LOWER_ONLY=1 to build without it." >&2; exit 1; \
	else echo "libtpu could not be installed, so TPU targets are lowered only." >&2; lower=--lower-only; fi; \
	$(BIN)/nojit build $(1) --out "$(BUNDLE)" $$lower
endef

artifacts: $(VENV)/installed-build
	$(call build,$(MANIFESTS))

artifacts-all: $(VENV)/installed-build
	$(call build,shapes $(addprefix --target ,$(ALL_TARGETS)))

test: $(VENV)/installed-dev
	$(BIN)/pytest $(PYTEST_OPTIONS)

test-gpu: $(VENV)/installed-cuda
	$(BIN)/pytest $(PYTEST_OPTIONS) -m gpu --require-gpu -rfEs

# Needs an H100, the bundle, and vLLM in the venv for its FlashAttention-3. TRAFFIC names logs of steps.
bench: $(VENV)/installed-dev
	@mkdir -p build
	$(BIN)/python benchmarks/attention.py "$(BUNDLE)" --more --json build/attention.json $(addprefix --traffic ,$(TRAFFIC))
	$(BIN)/python benchmarks/chart.py build/attention.json docs/attention.svg
	$(BIN)/python benchmarks/startup.py "$(BUNDLE)"

check-tpu: $(VENV)/installed-build .venv-mosaic/installed
	$(BIN)/python -m tools.mosaic

# vLLM lies in a folder of its own, and takes torch and the rest from the venv.
check-vllm: $(VENV)/installed-dev .venv-vllm/installed
	PYTHONPATH=.venv-vllm $(BIN)/pytest tests/loader/vllm

# Users build with their server's versions, so this pins nothing. Each stage installs into one venv, and tests there.
check-newest:
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
# Triton and JAX, with no torch, which would pin an older Triton.
	$(NEWEST_INSTALL) --editable ".[build]" pytest pytest-xdist
	$(NEWEST_VERSIONS)
	$(NEWEST_TEST) tests/project/examples
	$(NEWEST) nojit_aot build shapes/llama3-8b.toml shapes/llama3-8b-vllm.toml --target cuda:sm90 --out build/newest
# The loader with torch, JAX and transformers; the builder with Dask and fsspec.
	$(NEWEST_INSTALL) --editable ".[dev]"
	$(NEWEST_VERSIONS)
	$(NEWEST_TEST) tests/loader --ignore tests/loader/triton tests/aot/backends/xla tests/aot/workers/test_cluster.py \
		tests/aot/build/test_remote_cache.py tests/aot/test_redaction.py
# Recorded kernels under the Triton that vLLM pins, and under the newest.
	for triton in 'triton==3.8.*' triton; do \
		$(NEWEST_INSTALL) "$$triton" && $(NEWEST_TEST) tests/loader/triton tests/aot/recording || exit; \
	done

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	@touch $@

$(VENV)/installed-cuda: $(VENV)/installed-dev
	@nvidia-smi --list-gpus || { echo "This needs an NVIDIA GPU and its driver." >&2; exit 1; }
	$(INSTALL) "jax[cuda13]"
	@touch $@

.venv-mosaic/installed: tools/mosaic/requirements.txt
	$(PYTHON) -m venv .venv-mosaic
	.venv-mosaic/bin/python -m pip install --quiet --requirement $<
	@touch $@

.venv-vllm/installed: tests/loader/vllm/requirements.txt | $(BIN)/python
	rm -rf .venv-vllm
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target .venv-vllm --requirement $<
	@touch $@
