# From the repository's root: docker build --file deploy/Dockerfile --tag sparkugc .
FROM apache/spark:4.3.0-scala2.13-java21-ubuntu AS spark
FROM eclipse-temurin:25-jre AS java

# The connectors for S3 and Delta. Fetched for each run, they would fill the Spark Operator's volume.
FROM maven:3.10-eclipse-temurin-25 AS connectors
COPY deploy/pom.xml /deploy/
RUN mvn --batch-mode --quiet --file /deploy/pom.xml --activate-profiles spark-4.3 -DoutputDirectory=/connectors package

# Spark's own image has too old a Python, so only its jars and scripts are taken. They are the same for any Java.
FROM python:3.15-slim-trixie

# Spark's scripts call ps and tini. Debian withdraws superseded versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 185 --user-group --home-dir /nonexistent spark \
    && install -d -o spark -g spark /opt/spark/work-dir

COPY --from=java /opt/java/openjdk /opt/java
COPY --from=spark --chown=0:0 /opt/spark/bin /opt/spark/bin
COPY --from=spark --chown=0:0 /opt/spark/jars /opt/spark/jars
COPY --from=connectors /connectors /opt/spark/jars
COPY --from=spark --chown=0:0 /opt/spark/python /opt/spark/python
COPY --from=spark --chown=0:0 /opt/spark/RELEASE /opt/spark/
COPY --from=spark --chown=0:0 /opt/entrypoint.sh /opt/decom.sh /opt/

# An index of torch's CPU wheels, given here, saves gigabytes of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
COPY . /opt/sparkugc
# pip's PySpark, which comes only as source, would be a second copy of /opt/spark.
RUN pip install --no-cache-dir --only-binary :all: --no-binary pyspark \
    --constraint /opt/sparkugc/constraints.txt "/opt/sparkugc[postgres,redis]" \
    && pip uninstall --yes pyspark \
    && sparkugc compile --portable

# Neither the package nor HOME is writable. This is for any loop that the image lacks.
ENV NUMBA_CACHE_DIR=/tmp/numba \
    MPLCONFIGDIR=/tmp/matplotlib \
    JAVA_HOME=/opt/java \
    SPARK_HOME=/opt/spark \
    PYTHONPATH=/opt/spark/python

WORKDIR /opt/spark/work-dir
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 185
ENTRYPOINT ["/opt/entrypoint.sh"]
