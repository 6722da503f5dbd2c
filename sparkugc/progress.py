"""Stage times, and word of the stages while they run: a bar on a terminal, and one line for each in a log."""

__lazy_modules__ = ["tqdm"]

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("sparkugc")
stage_log = log.getChild("stages")

REDRAW_SECONDS = 0.5
BAR = "{desc}: {bar:20} {n} of {total} tasks, {elapsed}"
# What a stage does, by its name in `runs.stage_seconds`.
ACTIVITIES = {
    "read": "reading the input",
    "index": "numbering users and items",
    "checkpoint": "saving the indexed log",
    "read model": "reading the stored model",
    "popularity": "counting each item's consumers",
    "coverage": "computing user coverage",
    "role_similarity": "computing role similarity",
    "cooccurrence": "counting co-occurrence",
    "trending": "finding trending items",
    "embed": "embedding the texts",
    "content": "describing the items' content",
    "train": "training",
    "earlier_factors": "ABCPRec without the last days",
    "earlier_panel": "co-occurrence without the last days",
    "aged_popularity": "popularity without the held-out pairs",
    "factors": "ABCPRec",
    "reranker": "the reranker",
    "pool": "choosing the pool of candidates",
    "condense": "condensing the log for refreshes",
    "recommend": "ranking and writing the lists",
    "write model": "storing the model",
    "outcomes": "grading the served lists",
    "grade": "grading an earlier refresh's lists",
}


def activity(stage: str) -> str:
    parts = (ACTIVITIES.get(part, part.replace("write ", "writing ")) for part in stage.split("/"))
    return ", ".join(parts)


class Progress:
    """`count_tasks` gives the running Spark stages' finished tasks, and all. Without it, this says nothing."""

    def __init__(self, count_tasks: Callable[[], tuple[int, int]] | None = None) -> None:
        # A stage inside another is named OUTER/INNER.
        self.seconds: dict[str, float] = {}
        self._count_tasks = count_tasks

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start, finished, is_shown = time.perf_counter(), threading.Event(), self._count_tasks and "/" not in name
        bar = threading.Thread(target=self._draw, args=(name, finished), daemon=True)
        if has_bar := is_shown and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            bar.start()
        try:
            yield
        finally:
            finished.set()
            if has_bar:
                bar.join()
        elapsed = time.perf_counter() - start
        # Of the stages inside another, only the main ones are worth a line.
        if self._count_tasks and name.count("/") < 2:
            self.seconds[name] = self.seconds.get(name, 0) + elapsed
            stage_log.info("%s: done in %.1f s", activity(name), elapsed)

    def _draw(self, name: str, finished: threading.Event) -> None:
        assert self._count_tasks
        with tqdm(desc=activity(name), total=1, bar_format=BAR, leave=False) as bar:
            while not finished.wait(REDRAW_SECONDS):
                done, total = self._count_tasks()
                if total:
                    bar.n, bar.total = done, total
                bar.refresh()


class BarAwareHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes its lines above the bars."""

    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(file=self.stream):
            super().emit(record)
