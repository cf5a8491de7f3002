PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint bench residue schedules clean

demo: $(VENV)/.core
	@$(BIN)/unghost demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests bench examples
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python bench/store.py
	$(BIN)/python bench/search.py
	$(BIN)/python bench/lifecycle.py
	$(BIN)/python bench/mentions.py
	$(BIN)/python bench/scan.py
	PYTHONPATH=tests $(BIN)/python bench/guard.py

residue: $(VENV)/.dev
	@PYTHONPATH=tests $(BIN)/python bench/residue.py

schedules: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m support.schedules 10000

clean:
	rm -rf $(VENV) build dist

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[all,dev]"
	@touch $@
