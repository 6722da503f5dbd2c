PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test install benchmark java

demo: install
	$(BIN)/sparkugc demo

test: .venv/with-test | java
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

install: .venv/installed | java

benchmark: .venv/with-benchmark | java
	$(BIN)/python -m benchmarks.side_by_side $(ARGS)

java:
	@sh deploy/ensure-java.sh

.venv/installed: pyproject.toml constraints.txt | java
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sparkugc needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/with-%: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
