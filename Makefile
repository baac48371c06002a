PYTHON ?= python3
BIN := .venv/bin

WITH_RAY := tests/end_to_end tests/nodes
OF_DATABASES := tests/connectors/mysql tests/connectors/postgres tests/connectors/middleware tests/moves
PARTS := tests-with-ray tests-of-the-rest tests-of-databases tests-of-actors

.PHONY: demo test lint soak bench $(PARTS)

demo: .venv/ready
	$(BIN)/wakeline demo

test: FIRST := lint
soak: export CHOICE := -m soak --timeout 7200
test soak: .venv/ready
	@$(BIN)/python -m compileall -q actors connectors runtime  # once, and not in each process that a test starts
	@$(MAKE) --no-print-directory --jobs 3 --keep-going --output-sync $(FIRST) $(PARTS)

# Three at a time keep two cores busy, since each often waits for a server. The last is short, and evens them out.
tests-with-ray:
	$(BIN)/pytest -q $(CHOICE) $(WITH_RAY)

tests-of-databases:
	$(BIN)/pytest -q $(CHOICE) $(OF_DATABASES)

tests-of-the-rest:
	$(BIN)/pytest -q $(CHOICE) $(addprefix --ignore ,$(WITH_RAY) $(OF_DATABASES) tests/actors)

tests-of-actors:
	$(BIN)/pytest -q $(CHOICE) tests/actors

bench: .venv/ready
	@$(BIN)/python -m compileall -q actors connectors runtime
	$(BIN)/python -m tests.benchmarks

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy cannot follow three folders installed under one name, so it reads links laid out as they are installed.
	@rm -rf build/links && mkdir -p build/links/wakeline
	@ln -s "$(CURDIR)"/runtime/* "$(CURDIR)"/actors "$(CURDIR)"/connectors build/links/wakeline/
	$(BIN)/mypy -p wakeline
	$(BIN)/mypy cluster

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q actors connectors runtime  # uv leaves out what is editable
	touch $@
