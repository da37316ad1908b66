# Every target sets up .venv first. To use an environment that already holds checksame: make check BIN=/its/bin
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN ?= .venv/bin
READY := $(if $(filter .venv/bin,$(BIN)),.venv/ready)
LOWEST_TESTS := tests/released tests/recording tests/examples/test_real_model.py tests/plugin/test_fixtures.py \
	tests/backends/test_triton_interpreter.py tests/bench/test_figures.py tests/test_settings.py

.PHONY: check test test-gpu lint cubins nvcc lowest

check: $(READY)
	$(BIN)/checksame check

test: nvcc
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile -q --durations 10

test-gpu: $(READY)
	$(BIN)/python -m pytest -q -m gpu --checksame-require

# A short test with every dependency but torch at its lower bound. They shadow .venv's from a folder of their own.
lowest: $(READY)
	rm -rf build/lowest
	$(BIN)/python .ci/lowest.py | xargs $(BIN)/python -m pip install -q --no-compile --no-warn-conflicts --target build/lowest
	PYTHONPATH=$(CURDIR)/build/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_PLUGINS=checksame.plugin \
		OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q $(LOWEST_TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the extra where there is no CUDA toolkit.
nvcc: $(READY)
	$(BIN)/python -c 'from checksame_kernels.runtime.toolchain import cuda_compiler; cuda_compiler()' 2>/dev/null \
		|| $(BIN)/python -m pip install -q -e '.[nvcc]'

# Needs no GPU.
cubins: nvcc
	$(BIN)/python -m checksame_kernels.prebuild --arch sm_80 --arch sm_90a

.venv/ready: pyproject.toml
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install -q '$(TORCH)'
	.venv/bin/pip install -q -e '.[dev]'
	touch $@
