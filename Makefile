PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

# For twistd in `make run`, for pytest in `make test`, and for the other runs.
FLAGS ?=

.PHONY: run run-cassandra test test-cluster lint bench soak fuzz constraints

$(VENV)/installed: setup.cfg constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pbtwist needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable '.[dev]'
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
	$(BIN)/pytest --numprocesses 2 -m thorough
	$(BIN)/python -m testbed.soak $(FLAGS)
	$(BIN)/python -m testbed.consumer_group
	$(BIN)/python -m testbed.year
	$(BIN)/python -m benchmarks.endurance

fuzz: $(VENV)/installed-dev
	$(INSTALL) atheris
	$(BIN)/python -m testbed.fuzz $(FLAGS)

constraints:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	sed '/make constraints/q' constraints.txt > $(VENV)/constraints.txt
	$(BIN)/pip freeze --exclude-editable --exclude numpy --exclude ptars >> $(VENV)/constraints.txt
	mv $(VENV)/constraints.txt constraints.txt
