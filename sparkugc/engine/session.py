"""Starting Spark, and the few things that need more than its DataFrame API."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from itertools import filterfalse
from pathlib import Path
from subprocess import TimeoutExpired
from threading import Thread
from typing import Any

import psutil
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import DataFrame, SparkSession

from sparkugc.engine import class_archive
from sparkugc.engine.daemon import PRELOADED
from sparkugc.engine.versions import check_classic, check_iceberg_jar, check_installed_java, check_spark
from sparkugc.progress import log

ATTEMPTS = 3
# Dynamic allocation has no limit by default, and the driver keeps a thread for some of the slots that it awaits.
MOST_AWAITED = 64
# The rest of the machine's memory is for the Python workers.
JVM_SHARE_OF_MEMORY = 0.4
# Touching fresh memory is a large part of a short job: the JVM and malloc are told to reuse theirs.
JVM_OPTIONS = (
    "-XX:+IgnoreUnrecognizedVMOptions -XX:+UseParallelGC -XX:+UseTransparentHugePages "
    # Without these, loading Spark's classes sets off full collections.
    "-XX:MetaspaceSize=512m -XX:InitialRAMPercentage=25 "
    # Compiling would take a fifth of a short job's time, and with less inlining takes half as long.
    "-XX:MaxInlineLevel=5 -XX:FreqInlineSize=100 -XX:InlineSmallCode=500 -XX:LoopOptsCount=5 "
    # What outlives one collection is a kept result, which would be copied again at each of the next.
    "-XX:+AlwaysTenure "
    # Arrow would check the bounds of each value twice.
    "-Darrow.enable_unsafe_memory_access=true"
)
START_UP_NOISE = re.compile(
    rb"WARNING: (Using incubator modules|package sun\.\S+ not in)|Setting default log level|To adjust logging level"
)
MOST_YOUNG_MB = 768
KEPT_BY_MALLOC = str(2**30)
TUNING = {
    # Rounds, splits and trials repeat the same queries, which then need no compiling.
    "spark.sql.codegen.cache.maxEntries": "2000",
    "spark.sql.codegen.useIdInClassName": "false",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    # Otherwise a task would run its part of each side of a union in turn.
    "spark.sql.unionOutputPartitioning": "false",
    # Under any lower limit Spark measures the batch after every row, which takes three times as long as writing it.
    "spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1),
    "spark.sql.execution.arrow.maxRecordsPerBatch": "1024",
    # By default every task would clear and fill buffers of 64 MB.
    "spark.buffer.pageSize": "4m",
    "spark.sql.parquet.columnarReaderBatchSize": "1024",
    "spark.shuffle.file.buffer": "128k",
    # Otherwise a shuffle's files stay until the JVM's collector happens to free its plan.
    "spark.sql.classic.shuffleDependency.fileCleanup.enabled": "true",
}


def start_spark(
    properties: Mapping[str, str], defaults: Mapping[str, str] | None = None, preloaded: Sequence[str] = ()
) -> SparkSession:
    """The caller's session under spark-submit or in a notebook; else one sized to this machine.

    `defaults` and the tuning are for a new session, where the caller has not set them. The Python workers of
    an embedded one start with the `preloaded` modules.
    """
    check_classic(properties)
    is_new = not SparkSession.getActiveSession()
    is_embedded = is_new and "PYSPARK_GATEWAY_PORT" not in os.environ
    if is_new:
        if not is_embedded:
            SparkContext._ensure_initialized()
            given = dict(SparkConf().getAll())
        else:
            check_installed_java()
            os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
            given, properties = {}, {**_embedded_properties(properties), **_preloading(preloaded), **properties}
        check_iceberg_jar({**given, **properties})
        usual = {**TUNING, **_local_tuning({**given, **properties}.get("spark.master", "")), **(defaults or {})}
        properties = {**{name: value for name, value in usual.items() if name not in given}, **properties}
    # PySpark logs each failed query as JSON with a stack trace, before it raises the exception.
    for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
        logging.getLogger(name).disabled = True
    if is_embedded and not SparkContext._gateway:
        _launch_jvm(properties)
    spark = SparkSession.builder.config(map=dict(properties)).getOrCreate()
    check_spark(spark)
    return spark


def _launch_jvm(properties: Mapping[str, str]) -> None:
    """As PySpark would, but without the lines that every start prints and no option turns off."""
    reading, writing = os.pipe()

    def forward() -> None:
        with open(reading, "rb") as lines:
            for line in filterfalse(START_UP_NOISE.match, lines):
                os.write(2, line)

    (forwarder := Thread(target=forward, daemon=True)).start()
    conf = SparkConf(loadDefaults=False).setAll(list(properties.items()))
    try:
        try:
            gateway = launch_gateway(conf, {"stderr": writing})  # type: ignore[no-untyped-call]
        finally:
            os.close(writing)
    except PySparkRuntimeError:
        # Its last words say why it did not start.
        forwarder.join(1)
        raise
    SparkContext._ensure_initialized(gateway=gateway)


def _embedded_properties(given: Mapping[str, str]) -> dict[str, str]:
    logging_file = Path(__file__).with_name("log4j2.properties").as_uri()
    master, memory = given.get("spark.master", "local[*]"), max(int(_memory_limit() * JVM_SHARE_OF_MEMORY) >> 20, 1024)
    # In a heap of unknown size, a fixed young generation could leave no room for what Spark stores.
    young = "" if "spark.driver.memory" in given else f"-XX:MaxNewSize={min(memory // 4, MOST_YOUNG_MB)}m"
    java_options = JVM_OPTIONS, young, class_archive.java_options(), f"-Dlog4j2.configurationFile={logging_file}"
    on_loopback = dict.fromkeys(("spark.driver.host", "spark.driver.bindAddress"), "127.0.0.1")
    return (on_loopback if master.startswith("local") else {}) | {
        "spark.master": master,
        "spark.app.name": "sparkugc",
        "spark.driver.memory": f"{memory}m",
        "spark.driver.defaultJavaOptions": " ".join(java_options),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }


def _preloading(modules: Sequence[str]) -> dict[str, str]:
    daemon = {
        "spark.python.daemon.module": "sparkugc.engine.daemon",
        f"spark.executorEnv.{PRELOADED}": " ".join(modules),
    }
    return daemon if modules else {}


def _local_tuning(master: str) -> dict[str, str]:
    if not master.startswith("local"):
        return {}
    return {
        "spark.sql.shuffle.partitions": str(os.cpu_count() or 1),
        "spark.shuffle.compress": "false",
        "spark.shuffle.checksum.enabled": "false",
        # The run sizes its own stages and names its joins, so replanning them would only keep the cores waiting.
        "spark.sql.adaptive.enabled": "false",
        "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": KEPT_BY_MALLOC,
        "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": KEPT_BY_MALLOC,
    }


def _memory_limit() -> int:
    """The machine's memory, or the container's share of it."""
    cgroup = Path("/sys/fs/cgroup/memory.max")
    limit = cgroup.read_text().strip() if cgroup.exists() else "max"
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else sys.maxsize)


@contextmanager
def sql_settings(spark: SparkSession, wanted: Mapping[str, str]) -> Iterator[None]:
    """Change SQL settings for a while, and leave the caller's session as it was."""
    before = {name: spark.conf.get(name, None) for name in wanted}
    for name, value in wanted.items():
        spark.conf.set(name, value)
    try:
        yield
    finally:
        for name, old in before.items():
            spark.conf.unset(name) if old is None else spark.conf.set(name, old)


def task_slots(spark: SparkSession) -> int:
    """Those that the application has, or will have once the executors that it may ask for have come."""
    conf, executors = spark.sparkContext.getConf(), 0
    if not str(spark.sparkContext.master).startswith("local"):
        is_dynamic = str(conf.get("spark.dynamicAllocation.enabled")).lower() == "true"
        executors = int(
            conf.get("spark.dynamicAllocation.maxExecutors") or MOST_AWAITED
            if is_dynamic
            else conf.get("spark.executor.instances") or 0
        )
    awaited = min(executors, MOST_AWAITED) * int(conf.get("spark.executor.cores") or 1)
    return max(1, max(spark.sparkContext.defaultParallelism, awaited) // cores_per_task(spark))


def cores_per_task(spark: SparkSession) -> int:
    return max(1, int(float(spark.conf.get("spark.task.cpus", "1") or 1)))


def count_tasks(spark: SparkSession) -> tuple[int, int]:
    """Of the running stages: the finished ones, and all."""
    tracker = spark.sparkContext.statusTracker()
    stages = [info for stage in tracker.getActiveStageIds() if (info := tracker.getStageInfo(stage))]
    return sum(stage.numCompletedTasks for stage in stages), sum(stage.numTasks for stage in stages)


def has_jvm_ended() -> bool:
    """Of the embedded Spark."""
    process = getattr(SparkContext._gateway, "proc", None)
    with suppress(TimeoutExpired):
        return process is not None and process.wait(timeout=1) is not None
    return False


def again_if_lost[Given](command: Callable[[Given], None]) -> Callable[[Given], None]:
    """The input is first read into local checkpoints, which Spark cannot recompute once their executor is gone."""

    @wraps(command)
    def attempts(given: Given) -> None:
        for left in reversed(range(ATTEMPTS)):
            try:
                command(given)
                return
            except Exception as error:
                if not left or not re.search(r"Checkpoint block \S+ not found", str(error)):
                    raise
                log.warning("An executor was lost. Reading the input again.")

    return attempts


def drop_checkpoint(frame: DataFrame) -> None:
    """Free a local checkpoint now. `unpersist` does not, and the JVM's collector may take hours."""
    plan: Any = frame._jdf.queryExecution().logical()
    plan.rdd().unpersist(False)
