# From the repository's root: docker build --file deploy/Dockerfile --tag sparkugc .
FROM apache/spark:4.1.4-scala2.13-java17-ubuntu AS spark

# Spark's own image is an Ubuntu whose Python, 3.10, is too old.
FROM python:3.11-slim-bookworm

# Spark's scripts call ps and tini. Debian withdraws superseded versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && ln -s /usr/lib/jvm/java-17-openjdk-* /opt/java \
    && useradd --system --uid 185 --user-group --home-dir /nonexistent spark \
    && install -d -o spark -g spark /opt/spark/work-dir

COPY --from=spark --chown=0:0 /opt/spark/bin /opt/spark/bin
COPY --from=spark --chown=0:0 /opt/spark/jars /opt/spark/jars
COPY --from=spark --chown=0:0 /opt/spark/python /opt/spark/python
COPY --from=spark --chown=0:0 /opt/spark/RELEASE /opt/spark/
COPY --from=spark --chown=0:0 /opt/entrypoint.sh /opt/decom.sh /opt/

# An index of torch's CPU wheels, given here, saves gigabytes of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
COPY . /opt/sparkugc
# pip's PySpark would be a second copy of /opt/spark.
RUN pip install --no-cache-dir --constraint /opt/sparkugc/constraints.txt /opt/sparkugc \
    && pip uninstall --yes pyspark

# Neither the package nor HOME is writable. Without a cache, each Python worker would compile numba's loops again.
ENV NUMBA_CACHE_DIR=/tmp/numba \
    MPLCONFIGDIR=/tmp/matplotlib \
    JAVA_HOME=/opt/java \
    SPARK_HOME=/opt/spark \
    PYTHONPATH=/opt/spark/python

WORKDIR /opt/spark/work-dir
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 185
ENTRYPOINT ["/opt/entrypoint.sh"]
