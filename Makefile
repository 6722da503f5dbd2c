PYTHON ?= python3.15
# implicit, a peer in the benchmarks, has no build for a later one.
IMPLICIT_PYTHON ?= python3.14
BIN := .venv/bin
# Where a library has no wheel, pip is to stop and not compile it. PySpark comes only as source, but has nothing to compile.
INSTALL := -m pip install --quiet --only-binary :all: --no-binary pyspark
PYTEST_ON_4_1 := JAVA_HOME="$(CURDIR)/build/java-for-4.1" build/spark-4.1/bin/python -m pytest
SPARK_4_1 := build/spark-4.1/installed build/java-for-4.1

.PHONY: demo test test-spark-4.1 test-slow test-manual test-lake test-failures test-cluster test-installs test-trino test-system install signatures benchmark java servers python
.DELETE_ON_ERROR:

demo: .venv/installed | java
	$(BIN)/sparkugc demo

test: .venv/with-test | java servers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-spark-4.1: .venv/with-test $(SPARK_4_1) | servers
	$(PYTEST_ON_4_1) --numprocesses 2 --dist loadfile $(ARGS)

# The system tests start real components on loopback, and take too long for every change.
test-system: test-slow test-manual test-lake test-failures test-cluster test-installs test-trino

test-slow: .venv/with-test | java servers
	$(BIN)/pytest --numprocesses 2 -m slow $(ARGS)

test-manual: .venv/with-test | java
	$(BIN)/pytest tests/system/test_examples.py $(ARGS)

test-lake: .venv/with-test build/jars/4.3 build/jars/4.1 build/seaweedfs build/duckdb/installed $(SPARK_4_1) | java
	$(BIN)/pytest tests/system/lake $(ARGS)
	$(PYTEST_ON_4_1) tests/system/lake -k "iceberg or delta" $(ARGS)

test-failures: .venv/with-test | java
	$(BIN)/pytest tests/system/test_failures.py $(ARGS)

test-cluster: .venv/with-test | java
	deploy/pack-environment.sh --without-torch build/environment.tar.gz
	$(BIN)/pytest tests/system/test_standalone.py $(ARGS)

test-installs: .venv/with-test build/jars/4.1 $(SPARK_4_1) | java
	$(BIN)/pytest tests/system/test_installs.py $(ARGS)

test-trino: .venv/with-test build/jars/4.3 build/trino | java
	$(BIN)/pytest tests/system/test_trino.py $(ARGS)

install: .venv/installed | java
	$(BIN)/sparkugc compile

signatures: .venv/with-test | java servers
	-$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"
	$(BIN)/python -m sparkugc.engine.signatures

benchmark: .venv/installed build/implicit/installed | java
	$(BIN)/python -m benchmarks $(ARGS)

java:
	@sh deploy/ensure-java.sh

servers:
	@sh tests/install-servers.sh

python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' \
		|| { echo "sparkugc needs Python 3.15. Install it, or say where it is: make PYTHON=/path/to/python" >&2; exit 1; }

# An environment that another Python made cannot be upgraded in place.
.venv/installed: pyproject.toml constraints.txt | python java
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/with-test: .venv/installed
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[test]'
	@touch $@

# Only PySpark is its own. The other packages take gigabytes, so it borrows those of .venv, and the checkout.
build/spark-4.1/installed: | .venv/installed
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python $(INSTALL) --no-compile pyspark==4.1.4
	for packages in $(@D)/lib/*/site-packages; do \
		$(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"), "../../../../..", sep="\n")' \
			>$$packages/borrowed.pth; \
	done
	@touch $@

# Spark 4.1 does not start on Java 25. This links to the machine's Java 17 or 21, or else installs one.
build/java-for-4.1:
	@mkdir -p $(@D)
	@for home in $${JAVA_HOME:+"$$JAVA_HOME"} /usr/lib/jvm/* /Library/Java/JavaVirtualMachines/*/Contents/Home; do \
		if "$$home/bin/java" -version 2>&1 | grep -Eq ' version "(17|21)[."]'; then exec ln -sfn "$$home" $@; fi; \
	done; \
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/openjdk" --override-channels --channel conda-forge openjdk=21 \
		&& ln -sfn openjdk/lib/jvm $@

build/jars/%: deploy/pom.xml
	rm -rf $@
	mvn --batch-mode --quiet --file $< --activate-profiles spark-$* -DoutputDirectory="$(CURDIR)/$@" package

build/seaweedfs:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge seaweedfs

build/trino:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge trino-server

# DuckDB would download its Delta extension. This is the last release of which pip has a copy, signed by DuckDB.
build/duckdb/installed:
	$(IMPLICIT_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(INSTALL) duckdb==1.5.5 duckdb-extension-delta==1.5.5
	@touch $@

build/implicit/installed: constraints.txt
	@$(IMPLICIT_PYTHON) -c '' \
		|| { echo "implicit needs Python 3.14. Install it, or say where it is: make IMPLICIT_PYTHON=/path/to/python" >&2; exit 1; }
	$(IMPLICIT_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(INSTALL) --constraint constraints.txt implicit pandas pyarrow
	@touch $@
