PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
CORE := tests/core tests/report/test_style.py tests/tasks/test_testbed.py tests/test_kl_penalties.py \
	tests/estimators/test_functions.py tests/estimators/test_resolver.py tests/analyses/test_positions.py \
	$(addprefix tests/exact/test_,reference.py theory.py closed_forms.py rounding.py extremes.py)

.PHONY: demo check test test-all lint docs bench

# The library alone: no torch.
demo: .venv/.core
	$(BIN)/rl4llm compare reinforce rloo grpo dapo examples/my_advantage.py:advantage --task eos --out out/demo

test: .venv/.trainers
	$(PYTEST) $(ARGS)

# Adds the long matrices, old releases of the trainers, and installs from a wheel and a git URL.
test-all: .venv/.trainers scripts/build-trl-envs.sh
	bash scripts/build-trl-envs.sh $(BIN)/python
	$(PYTEST) --slow $(ARGS)
	scripts/check-install.sh $(BIN)/python

check: lint
	$(PYTEST) $(CORE)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.trainers
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/.trainers
	$(BIN)/python scripts/reference.py

.venv/.core: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rl4llm needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

.venv/.trainers: .venv/.dev scripts/install-trainers.sh
	bash scripts/install-trainers.sh $(BIN)/python
	touch $@
