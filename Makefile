PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# Many tests wait for a server, so workers may outnumber cores. In the files' own order the long ones start early.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
SLOW_ON_SERVERS := backups crashes holds lineage policy_in_force search_following

.PHONY: demo test soak fuzz mutate lint bench residue schedules cluster cluster-stop test-all-sides clean

demo: $(VENV)/.core
	@$(BIN)/unghost demo

test: $(VENV)/.dev
	$(PYTEST)
	$(PYTEST) tests/store --sides=postgres+vault $(SLOW_ON_SERVERS:%=--ignore=tests/store/test_%.py)

test-all-sides: $(VENV)/.dev
	$(PYTEST) tests/store --sides=postgres+vault
	$(PYTEST) tests/store --sides=postgres+folder
	$(PYTEST) tests/store --sides=sqlite+vault
	$(PYTEST) tests/store --sides=sqlite+bucket
	$(PYTEST) tests/store --sides=postgres+bucket

soak: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m support.model.running 1000000
	$(PYTEST) tests/faults --thorough

fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet atheris
	PYTHONPATH=tests $(BIN)/python -m fuzz

mutate: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet coverage
	PYTHONPATH=tests $(BIN)/pytest -p mutation.plugin -q -s tests/rules tests/store tests/guard tests/cluster tests/integrations

cluster: $(VENV)/.cluster
	@$(BIN)/python deploy/cluster.py start $(CLUSTER) $(KEYS:%=--keys %)

cluster-stop: $(VENV)/.cluster
	@$(BIN)/python deploy/cluster.py stop $(CLUSTER)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests bench deploy examples
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet matplotlib
	$(BIN)/python bench/headline.py
	$(BIN)/python bench/search.py
	$(BIN)/python bench/conversations.py
	$(BIN)/python bench/lifecycle.py
	$(BIN)/python bench/mentions.py
	$(BIN)/python bench/waiting.py
	$(BIN)/python bench/threads.py
	$(BIN)/python bench/scan.py
	PYTHONPATH=tests $(BIN)/python bench/guard.py
	PYTHONPATH=tests $(BIN)/python bench/people.py
	PYTHONPATH=tests $(BIN)/python bench/cluster.py
	PYTHONPATH=tests $(BIN)/python bench/bucket.py
	PYTHONPATH=tests $(BIN)/python bench/waiting.py --cluster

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

$(VENV)/.cluster: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[postgres,s3,vault]" psutil
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[all,dev]"
	@touch $@
