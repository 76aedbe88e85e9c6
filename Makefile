PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# For twistd in `make run`, for pytest in `make test`, and for the other runs.
FLAGS ?=

.PHONY: run run-cassandra test test-cluster lint bench soak fuzz

$(VENV)/installed: setup.cfg
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pbtwist needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

run: $(VENV)/installed
	@$(BIN)/python examples/run_demo.py $(FLAGS)

run-cassandra: $(VENV)/installed-dev
	@$(BIN)/python -m testbed.cassandra -- $(BIN)/python examples/run_demo.py --cassandra 127.0.0.1 $(FLAGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist loadgroup $(FLAGS)

test-cluster: $(VENV)/installed-dev
	$(BIN)/pytest tests/stores/three_nodes.py $(FLAGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks $(FLAGS)

soak: $(VENV)/installed-dev
	$(BIN)/python -m testbed.soak $(FLAGS)
	$(BIN)/python -m testbed.consumer_group
	$(BIN)/python -m benchmarks.endurance

fuzz: $(VENV)/installed-dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m testbed.fuzz $(FLAGS)
