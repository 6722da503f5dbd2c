"""The `sparkugc` command. Spark is imported only once the settings have proved sound."""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sparkugc.cli.arguments import build_parser
from sparkugc.config.limits import excerpt
from sparkugc.config.loading import last_run_date, load_settings, run_date
from sparkugc.config.schema import Output, Settings
from sparkugc.config.secrets import redact
from sparkugc.engine.outages import disk_full, is_disk_full, unavailable
from sparkugc.errors import InputError, SparkugcError
from sparkugc.progress import BarAwareHandler, log

# Each command loads only what it needs: Spark takes a second, and the libraries of `evaluate` several.
lazy from sparkugc.cli.check import check
lazy from sparkugc.cli.demo import demo
lazy from sparkugc.cli.evaluate import evaluate
lazy from sparkugc.cli.tune import tune
lazy from sparkugc.engine.connectors import session_defaults
lazy from sparkugc.engine.session import has_jvm_ended, sql_settings, start_spark
lazy from sparkugc.models.factors.equations import factor_model_of
lazy from sparkugc.output.output import open_output
lazy from sparkugc.output.query import print_query
lazy from sparkugc.pipeline import night as pipeline
lazy from sparkugc.pipeline.backfill import backfill
lazy from sparkugc.pipeline.executors import start_workers
lazy from sparkugc.pipeline.rollback import rollback

MAX_BACKFILL_DATES = 4000
# Spark's messages may quote a whole query.
LONGEST_LINE = 1500


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    handler = BarAwareHandler()
    handler.setFormatter(RedactingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        if options.command == "demo":
            with _outages_explained(Settings(output=Output(path=options.folder))):
                demo(options.folder)
        else:
            settings = load_settings(options.conf, options.set)
            with _outages_explained(settings):
                _dispatch(options, settings)
    except SparkugcError as error:
        print(
            "\n".join(excerpt(line, LONGEST_LINE) for line in redact(f"sparkugc: {error}").splitlines()),
            file=sys.stderr,
        )
        return error.exit_status
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        sys.stdout = None
    except Exception:
        if has_jvm_ended():
            log.error("Spark's JVM has ended, most likely for lack of memory. Raise driver.memory under [spark].")
        else:
            log.exception("The run failed.")
        return 1
    return 0


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@contextmanager
def _outages_explained(settings: Settings) -> Iterator[None]:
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


def _dispatch(options: Namespace, settings: Settings) -> None:
    name = options.command
    day = run_date(options.to if name == "backfill" else getattr(options, "date", None), settings.timezone)
    first = run_date(options.first, settings.timezone) if name == "backfill" else day
    if name != "sql" and day > (last := last_run_date(settings.timezone)):
        raise InputError(
            f"The date {day} is past tomorrow, {last}. No later night could become current after it. "
            "Check the date, the clock and `timezone`."
        )
    if first > day:
        raise InputError(f"--from {first} is after --to {day}.")
    if (day - first).days >= MAX_BACKFILL_DATES:
        raise InputError(f"--from {first} and --to {day} span more than the limit of {MAX_BACKFILL_DATES:,} dates.")

    trains = name in ("run", "train", "backfill", "evaluate", "tune") and factor_model_of(settings.model.name)
    spark = start_spark(settings.spark, session_defaults(settings), "sparkugc.pipeline.daemon" if trains else None)
    start_workers(spark)
    if name == "sql":
        with sql_settings(spark, {"spark.sql.session.timeZone": settings.timezone}):
            print_query(open_output(spark, settings, may_create=False), options.query, options.format, sys.stdout)
        return
    night = pipeline.Night(spark, settings, day, getattr(options, "force", False))
    match name:
        case "backfill":
            backfill(night, first, options.dry_run)
        case "rollback":
            rollback(spark, settings, options.to, options.force)
        case "check":
            check(night)
        case "evaluate":
            evaluate(night)
        case "tune":
            tune(night)
        case _:
            getattr(pipeline, name)(night)
