# Every target sets up .venv first. To use an environment that already holds checksame: make check BIN=/its/bin
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN ?= .venv/bin
READY := $(if $(filter .venv/bin,$(BIN)),.venv/ready)

.PHONY: check test lint cubins

check: $(READY)
	$(BIN)/checksame check

test: $(READY)
	$(BIN)/python -m pytest -n 2 -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs nvcc, but no GPU.
cubins: $(READY)
	$(BIN)/python -m checksame_kernels.prebuild --arch sm_80 --arch sm_90a

.venv/ready: pyproject.toml
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install -q '$(TORCH)'
	.venv/bin/pip install -q -e '.[dev]'
	touch $@
