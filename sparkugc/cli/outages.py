"""Telling a full disk, or a store that is down, in a few lines."""

from collections.abc import Iterator
from contextlib import contextmanager

from sparkugc.config.schema import Settings
from sparkugc.engine.outages import disk_full, is_disk_full, unavailable
from sparkugc.errors import SparkugcError
lazy from sparkugc.engine.session import has_jvm_ended


@contextmanager
def outages_explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except SparkugcError, BrokenPipeError:
        raise
    except Exception as error:
        if is_disk_full(error):
            raise disk_full(error, settings) from None
        # A JVM that has ended refuses connections too.
        if (outage := unavailable(error)) and not has_jvm_ended():
            raise outage from None
        raise
