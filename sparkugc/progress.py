"""Stage times, and word of long stages while they run."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("sparkugc")

HEARTBEAT_SECONDS = 15


class Progress:
    """Without `describe_tasks` it says nothing, for stages inside a larger one."""

    def __init__(self, describe_tasks: Callable[[], str] | None = None) -> None:
        self.seconds: dict[str, float] = {}
        # What the stages estimated in place of computing it, for the run's record.
        self.figures: dict[str, float] = {}
        self._describe_tasks = describe_tasks

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if (describe_tasks := self._describe_tasks) is None:
            yield
            return
        start = time.perf_counter()
        finished = threading.Event()

        def beat() -> None:
            while not finished.wait(HEARTBEAT_SECONDS):
                log.info("%s: %.0f s so far%s", name, time.perf_counter() - start, describe_tasks())

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            finished.set()
        elapsed = time.perf_counter() - start
        self.seconds[name] = self.seconds.get(name, 0) + elapsed
        log.info("%s: done in %.1f s", name, elapsed)
