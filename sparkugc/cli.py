"""The `sparkugc` command. Spark is imported only once the settings have proved sound."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from sparkugc.config.loading import load_settings, run_date
from sparkugc.config.secrets import redact
from sparkugc.errors import InputError, SparkugcError
from sparkugc.progress import log

# Each command's module, and its purpose.
JOBS = {
    "run": ("pipeline", "the nightly job: features, training and lists"),
    "features": ("pipeline", "publish the four feature tables"),
    "train": ("pipeline", "fit and store the model"),
    "recommend": ("pipeline", "publish lists from the newest stored model"),
    "backfill": ("backfill", "the nightly job for each date of a range"),
    "rollback": ("rollback", "publish an earlier run's tables again"),
    "check": ("check", "validate the settings, the input and the executors, and estimate the cost"),
    "evaluate": ("studies", "compare models offline, and write a report"),
    "tune": ("studies", "search for better settings, and write them as TOML"),
    "sql": ("lake.query", "query the published tables"),
}
MAX_BACKFILL_DATES = 4000
GATED = ("run", "train", "recommend", "backfill", "rollback")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        _dispatch(options)
    except SparkugcError as error:
        print(redact(f"sparkugc: {error}"), file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        sys.stdout = None
    except Exception:
        from sparkugc.cluster.session import has_jvm_ended

        if has_jvm_ended():
            log.error("Spark's JVM has ended, most likely for lack of memory. Raise driver.memory under [spark].")
        else:
            log.exception("The run failed.")
        return 1
    return 0


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def _dispatch(options: Namespace) -> None:
    if options.command == "demo":
        from sparkugc.demo import demo

        demo(options.folder)
        return
    settings = load_settings(options.conf, options.set)
    name = options.command
    day = run_date(options.to if name == "backfill" else getattr(options, "date", None), settings.timezone)
    first = run_date(options.first, settings.timezone) if name == "backfill" else day
    if first > day:
        raise InputError(f"--from {first} is after --to {day}.")
    if (day - first).days >= MAX_BACKFILL_DATES:
        raise InputError(f"--from {first} and --to {day} span more than the limit of {MAX_BACKFILL_DATES:,} dates.")

    from sparkugc.cluster.connectors import session_defaults
    from sparkugc.cluster.session import sql_settings, start_spark

    spark = start_spark(settings.spark, session_defaults(settings))
    if name == "sql":
        from sparkugc.lake.output import open_output
        from sparkugc.lake.query import print_query

        with sql_settings(spark, {"spark.sql.session.timeZone": settings.timezone}):
            print_query(open_output(spark, settings, may_create=False), options.query, options.format, sys.stdout)
        return
    # Each command imports only what it needs: the libraries of `evaluate` alone take seconds.
    command = getattr(import_module(f"sparkugc.{JOBS[name][0]}"), name)
    if name == "rollback":
        command(spark, settings, options.to, options.force)
        return
    from sparkugc.pipeline import Night

    night = Night(spark, settings, day, getattr(options, "force", False))
    command(night, first, options.dry_run) if name == "backfill" else command(night)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="sparkugc", description="Batch recommendations for user-generated content.")
    parser.add_argument("--version", action="version", version=version("sparkugc"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, purpose) in JOBS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("conf", metavar="CONF.toml")
        if name in GATED:
            redo = ", and run finished dates again" if name == "backfill" else ""
            command.add_argument("--force", action="store_true", help=f"publish even if a gate refuses{redo}")
        if name not in ("backfill", "rollback"):
            command.add_argument("--date", metavar="YYYY-MM-DD", help="the run date; default: today")
        command.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="override a setting")
    backfill = commands.choices["backfill"]
    backfill.add_argument("--from", dest="first", metavar="YYYY-MM-DD", required=True)
    backfill.add_argument("--to", metavar="YYYY-MM-DD", required=True, help="the last date, which is included")
    backfill.add_argument("--dry-run", action="store_true", help="only print what would be run")
    commands.choices["rollback"].add_argument("--to", metavar="RUN_ID", required=True)
    sql = commands.choices["sql"]
    sql.add_argument("query", metavar="QUERY")
    sql.add_argument("--format", choices=["table", "csv"], default="table")
    demo = commands.add_parser("demo", help="run the job on a generated community")
    demo.add_argument("folder", metavar="DIR", nargs="?", default="sparkugc-demo")
    return parser
