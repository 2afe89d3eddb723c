PYTHON ?= python3
NEWEST_PYTHON ?= $(firstword $(shell for v in 3.14 3.13 3.12; do python$$v -V >/dev/null 2>&1 && echo python$$v; done) $(PYTHON))
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

MANIFESTS ?= shapes/llama3-8b.toml
BUNDLE ?= artifacts
ALL_TARGETS := cuda:sm80 cuda:sm89 cuda:sm90 cuda:sm100 cuda:sm120 tpu:v4 tpu:v5e tpu:v5p tpu:v6e tpu:7x cpu

.PHONY: artifacts artifacts-all bench check-newest check-tpu test lint

# Without libtpu, TPU targets can only be lowered. A pipeline must ask for that, so that it never ships it unawares.
define build
	@if [ "$(LOWER_ONLY)" = 1 ]; then lower=--lower-only; \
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
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup

# Needs an H100, the bundle, and vLLM in the venv for its FlashAttention-3. TRAFFIC names a log of steps.
bench: $(VENV)/installed-dev
	@mkdir -p build
	$(BIN)/python benchmarks/attention.py "$(BUNDLE)" --jit --chunks --json build/attention.json $(if $(TRAFFIC),--traffic "$(TRAFFIC)")
	$(BIN)/python benchmarks/chart.py build/attention.json docs/attention.svg
	$(BIN)/python benchmarks/startup.py "$(BUNDLE)"

check-tpu: $(VENV)/installed-build .venv-mosaic/installed
	$(BIN)/python -m tools.mosaic

# Users build with their server's versions, so this pins nothing. The newest JAX needs a recent Python.
check-newest:
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --editable ".[build]" jax triton pytest pytest-xdist
	.venv-newest/bin/python -m pip list | grep -E '^(jax|triton) '
	.venv-newest/bin/pytest tests/project/examples
	.venv-newest/bin/nojit build shapes/llama3-8b.toml shapes/llama3-8b-vllm.toml --target cuda:sm90 --out build/newest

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

.venv-mosaic/installed: tools/mosaic/requirements.txt
	$(PYTHON) -m venv .venv-mosaic
	.venv-mosaic/bin/python -m pip install --quiet --requirement $<
	@touch $@
