PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lake test-failures test-cluster test-installs test-system install benchmark java

demo: install
	$(BIN)/sparkugc demo

test: .venv/with-test | java
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The system tests start real components on loopback, and take too long for every change.
test-system: test-lake test-failures test-cluster test-installs

test-lake: .venv/with-test build/jars build/seaweedfs | java
	$(BIN)/pytest tests/system/test_lake.py

test-failures: .venv/with-test | java
	$(BIN)/pytest tests/system/test_failures.py

test-cluster: .venv/with-test | java
	deploy/pack-environment.sh build/environment.tar.gz
	$(BIN)/pytest tests/system/test_standalone.py

test-installs: .venv/with-test | java
	$(BIN)/pytest tests/system/test_installs.py

build/jars: tests/system/pom.xml
	mvn --batch-mode --quiet --file $< dependency:copy-dependencies -DincludeScope=runtime -DoutputDirectory=$(CURDIR)/$@ \
		-DincludeGroupIds=io.delta,io.unitycatalog,org.apache.iceberg,org.apache.hadoop,software.amazon \
		-DexcludeArtifactIds=hadoop-client-api,hadoop-client-runtime
	@touch $@

build/seaweedfs:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge seaweedfs

install: .venv/installed | java

benchmark: .venv/with-benchmark | java
	$(BIN)/python -m benchmarks $(ARGS)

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
