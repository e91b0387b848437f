# Each target sets up what it needs in .venv. Pass flags with: make run FLAGS=--config.seed=1
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONFIG ?= configs/retrieval.py

.PHONY: run smoke test test-slow lint

run: $(VENV)/.installed
	$(BIN)/python -m comem_jax.main --config=$(CONFIG) $(FLAGS)

smoke: $(VENV)/.installed
	$(BIN)/python -m comem_jax.main --config=$(CONFIG):smoke $(FLAGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(FLAGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m slow $(FLAGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "comem-jax needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.installed
