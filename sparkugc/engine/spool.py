"""Going through a stream several times, without holding it in memory or sending it again."""

import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from tempfile import TemporaryFile
from typing import IO


class Spool[Entry]:
    """Each pass must end before the next begins."""

    def __init__(self, stream: Iterator[Entry], file: IO[bytes]) -> None:
        self._stream, self._file, self._written = stream, file, 0

    def __iter__(self) -> Iterator[Entry]:
        self._file.seek(0)
        for number in count():
            if number < self._written:
                yield pickle.load(self._file)
            elif (entry := next(self._stream, None)) is None:
                return
            else:
                pickle.dump(entry, self._file, pickle.HIGHEST_PROTOCOL)
                self._written += 1
                yield entry


@contextmanager
def spooled[Entry](stream: Iterator[Entry]) -> Iterator[Iterable[Entry]]:
    """The file has no name, so only this process can reach it."""
    with TemporaryFile(dir=os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None) as file:
        yield Spool(stream, file)
