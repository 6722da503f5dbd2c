"""Asking a task something, since the driver seldom has the executors' hardware or their Python."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import Any

from pyspark.sql import SparkSession

from sparkugc.engine.blocks import Block, message, read_message
from sparkugc.engine.spark import SparkEngine
from sparkugc.engine.tasks import Batches


def start_workers(spark: SparkSession) -> None:
    """While the driver lists the input. Whatever fails here fails again in the first stage, which reports it."""

    def first_task() -> None:
        with suppress(Exception):
            ask(spark, int, 1)

    if spark.conf.get("spark.python.daemon.module", None):
        Thread(target=first_task, daemon=True).start()


def ask(spark: SparkSession, question: Callable[[], Any], tasks: int) -> list[Any]:
    engine = SparkEngine(spark)
    answers = engine.keep("answers", engine.read(partial(_answer, question), spark.range(0, tasks, 1, tasks)))
    engine.close()
    return list(map(read_message, answers.reports))


def _answer(question: Callable[[], Any], task: int, batches: Batches) -> Iterator[Block]:
    for _ in batches:
        yield message("answer", question(), task)
