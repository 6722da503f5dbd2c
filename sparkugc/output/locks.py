"""One writer at a time: a lock on a file of this machine, or a lease wherever Hadoop reaches."""

import fcntl
import os
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from sparkugc.errors import OutputBusyError
from sparkugc.output.places import unwritable
from sparkugc.progress import log

# A lease is renewed every tenth of this.
LEASE_SECONDS = 30
OF_A_REFRESH = "-refresh"
WAITING = "Waiting for a refresh of %s to end."


class Lock(ABC):
    def __init__(self, root: str) -> None:
        self.root = root

    @abstractmethod
    def held(self, is_refresh: bool) -> AbstractContextManager[None]: ...

    @abstractmethod
    def check(self) -> None:
        """Raise if it was taken, and has since gone to another run."""

    def _busy(self) -> OutputBusyError:
        return OutputBusyError(
            f"Another run is writing to {self.root}, such as the night's. Wait for it to end, or stop it."
        )

    def _lost(self) -> OutputBusyError:
        return OutputBusyError(f"This run has lost its lock on {self.root}, which another may hold now. It stops here.")


class FileLock(Lock):
    def __init__(self, root: str, folder: Path) -> None:
        super().__init__(root)
        self.folder = folder
        self._locked: os.stat_result | None = None

    @contextmanager
    def held(self, is_refresh: bool) -> Iterator[None]:
        """A refresh also holds a second lock, which another run holds only while it takes the first."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            file, second = ((self.folder / name).open("a") for name in ("_lock", "_refresh_lock"))
        except OSError as error:
            raise unwritable(self.folder, error) from None
        with second, file:
            if not _took(second):
                if is_refresh:
                    raise self._busy()
                log.info(WAITING, self.root)
                fcntl.flock(second, fcntl.LOCK_EX)
            if not _took(file):
                raise self._busy()
            if not is_refresh:
                second.close()
            self._locked = os.fstat(file.fileno())
            try:
                yield
            finally:
                self._locked = None

    def check(self) -> None:
        """Whoever deletes the lock's file lets another run lock a new one."""
        file = self.folder / "_lock"
        if self._locked and not (file.exists() and os.path.samestat(self._locked, file.stat())):
            raise self._lost()


class LeaseLock(Lock):
    def __init__(self, root: str, file_system: Any, path: Callable[[str], Any]) -> None:
        """`path` gives Hadoop's path for a name in the output."""
        super().__init__(root)
        self._files, self._path = file_system, path
        self._lease: str | None = None

    @contextmanager
    def held(self, is_refresh: bool) -> Iterator[None]:
        """Each run writes a lease of its own and then looks for others, so two never both pass."""
        lease = f"_leases/{uuid.uuid4().hex}{OF_A_REFRESH * is_refresh}"
        finished = threading.Event()

        def renew() -> None:
            while not finished.wait(LEASE_SECONDS / 10):
                # A store that fails for a moment must not end the renewals.
                with suppress(Exception):
                    if self._exists(lease):
                        self._touch(lease)

        renewer = threading.Thread(target=renew, daemon=True)
        self._touch(lease)
        renewer.start()
        try:
            self._outlast_other_leases(lease)
            self._lease = lease
            yield
        finally:
            if self._lease == lease:
                self._lease = None
            finished.set()
            renewer.join()
            self._files.delete(self._path(lease), False)

    def check(self) -> None:
        if self._lease and not self._exists(self._lease):
            raise self._lost()

    def _touch(self, name: str) -> None:
        """In place, since on some file systems a rename over a file leaves a moment without it."""
        self._files.create(self._path(name), True).close()

    def _outlast_other_leases(self, own: str) -> None:
        """A live run shows itself within seconds by renewing its lease. A killed one's is left to expire."""
        first_seen, has_said = dict[str, float](), False
        while True:
            # The store's own clock, so that two machines need not agree on the time.
            renewed = {
                f"_leases/{status.getPath().getName()}": status.getModificationTime() / 1000
                for status in self._files.listStatus(self._path("_leases"))
            }
            now = renewed.pop(own, None)
            alive = [other for other, last in renewed.items() if first_seen.setdefault(other, last) != last]
            if now is None or any(own.endswith(OF_A_REFRESH) or not other.endswith(OF_A_REFRESH) for other in alive):
                raise self._busy()
            if alive and not has_said:
                log.info(WAITING, self.root)
                has_said = True
            if all(now - last >= LEASE_SECONDS for last in renewed.values()):
                break
            time.sleep(LEASE_SECONDS / 30)
        for other in renewed:
            self._files.delete(self._path(other), True)

    def _exists(self, name: str) -> bool:
        return bool(self._files.exists(self._path(name)))


def _took(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
