"""What the tasks of every export have in common."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from sparkugc.config.schema import Server
from sparkugc.config.secrets import note_secrets

# For a server that has stopped answering, which would otherwise hold a run and its lock for hours.
PATIENCE_SECONDS = 60
FAILURE = "The server failed: "


def password_for(server: Server) -> str | None:
    """From the driver's environment. Tasks get it with their code, since Spark would log it as a property."""
    password = os.environ.get(server.password_variable)
    note_secrets({"password": password or ""})
    return password


@contextmanager
def in_one_line() -> Iterator[None]:
    """So that the driver can find the cause in Spark's report of the task."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"{FAILURE}{describe(error)}") from None


def describe(error: Exception) -> str:
    return " ".join(str(error).strip().splitlines()[:1]) or type(error).__name__
