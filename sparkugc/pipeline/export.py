"""`export`: the current lists to the servers of [export]. Every publication of new lists ends with it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from pyspark.sql import SparkSession

from sparkugc.config.loading import parse_settings
from sparkugc.config.schema import Server, Settings
from sparkugc.config.secrets import redact
from sparkugc.engine.session import count_tasks, sql_settings
from sparkugc.engine.spark import SparkEngine
from sparkugc.errors import ExportError, GateError, InputError
from sparkugc.output.export.tasks import FAILURE, describe
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.manifest import Entry
from sparkugc.output.output import Output, published_output
from sparkugc.output.runs import read_record, sample_share
from sparkugc.output.storage import FILE_BY_FILE
from sparkugc.progress import Progress, log


def export(settings: Mapping[str, Any] | Settings, *, spark: SparkSession | None = None) -> None:
    """Copy the current lists to the servers of `export`."""
    if not servers(settings := parse_settings(settings)):
        sections = " or ".join(f"[export.{name}]" for name, _ in settings.export)
        raise InputError(f"There is nowhere to export to. Add {sections}.")
    output = published_output(spark or SparkSession.active(), settings)
    # Like a refresh, it makes a night wait and not fail.
    with output.storage.lock(is_refresh=True):
        export_lists(output, settings)


def servers(settings: Settings) -> dict[str, tuple[ModuleType, Server]]:
    """Asked for before any work, so that a missing library is found then."""
    found: dict[str, tuple[ModuleType, Server]] = {}
    for name, server in settings.export:
        try:
            found |= {name: (import_module(f"sparkugc.output.export.{name}"), server)} if server else {}
        except ImportError as error:
            raise InputError(
                f"export.{name}: {describe(error)}. Install the extra `{name}` on the driver and on every executor."
            ) from None
    return found


def check_servers(settings: Settings) -> None:
    for name, (module, server) in servers(settings).items():
        try:
            module.check(server)
        except Exception as error:
            raise ExportError(_explanation(name, error)) from None


@contextmanager
def exporting(output: Output, settings: Settings) -> Iterator[None]:
    """Export when the block has put other lists into service. The caller holds the lock."""
    if not servers(settings):
        yield
        return
    before = _served(output)
    try:
        yield
    except Exception as error:
        # After a refusal too, in case the export of an earlier takedown has failed.
        if isinstance(error, GateError) or _served(output) != before:
            try:
                export_lists(output, settings)
            except ExportError as failure:
                raise ExportError(f"{error}\n{failure}") from None
        raise
    if _served(output) != before:
        export_lists(output, settings)


def export_lists(output: Output, settings: Settings) -> None:
    """One server's failure does not keep the others from their lists. The caller holds the lock."""
    storage, failures = output.storage, []
    if not (targets := servers(settings)) or not (served := _served(output)):
        return
    if sample_share(read_record(output.table_writer, served["recommendations"])) < 1:
        log.warning("These are the lists of a trial, with input.interactions.sample_users, so they are not exported.")
        return
    tables = {name: storage.stored_table(run.folder(name)) for name, run in served.items()}
    progress = Progress(partial(count_tasks, storage.spark))
    for name, (module, server) in targets.items():
        try:
            with (
                progress.stage(f"export to {name}"),
                sql_settings(storage.spark, FILE_BY_FILE),
                closing(SparkEngine(storage.spark)) as engine,
            ):
                module.export(engine, server, tables)
        except Exception as error:
            failures.append(_explanation(name, error))
    if failures:
        advice = "The lists are published, and each user there has a whole one. Repeat this with `sparkugc export`."
        raise ExportError("\n".join([*failures, advice]))


def _served(output: Output) -> dict[str, Entry]:
    return {name: run for name, run in output.manifest().latest().items() if name in LIST_TABLES}


def _explanation(name: str, error: Exception) -> str:
    in_task = re.findall(f"Error: {FAILURE}(.*)", str(error))
    return redact(f"export.{name}: {in_task[-1] if in_task else describe(error)}")
