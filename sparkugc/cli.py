"""The `sparkugc` command. Spark is imported only once the settings have proved sound."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib.metadata import version

from sparkugc.config.loading import load_settings, run_date
from sparkugc.config.secrets import redact
from sparkugc.errors import SparkugcError
from sparkugc.progress import log

JOBS = {
    "run": "the nightly job: features, training and lists",
    "features": "publish the four feature tables",
    "train": "fit and store the model",
    "recommend": "publish lists from the newest stored model",
    "evaluate": "compare models offline, and write a report",
    "tune": "search for better settings, and write them as TOML",
    "sql": "query the published tables",
}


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
    day = run_date(options.date, settings.timezone)

    from sparkugc.cluster.session import sql_settings, start_spark

    spark = start_spark(settings.spark)
    if options.command == "sql":
        from sparkugc.lake.query import print_query
        from sparkugc.lake.storage import open_storage

        with sql_settings(spark, {"spark.sql.session.timeZone": settings.timezone}):
            print_query(open_storage(spark, str(settings.output.path)), options.query, options.format, sys.stdout)
    elif options.command in ("evaluate", "tune"):
        from sparkugc import studies

        getattr(studies, options.command)(spark, settings, day)
    else:
        from sparkugc import pipeline

        getattr(pipeline, options.command)(spark, settings, day)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="sparkugc", description="Batch recommendations for user-generated content.")
    parser.add_argument("--version", action="version", version=version("sparkugc"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in JOBS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("conf", metavar="CONF.toml")
        command.add_argument("--date", metavar="YYYY-MM-DD", help="the run date; default: today")
        command.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="override a setting")
    sql = commands.choices["sql"]
    sql.add_argument("query", metavar="QUERY")
    sql.add_argument("--format", choices=["table", "csv"], default="table")
    demo = commands.add_parser("demo", help="run the job on a generated community")
    demo.add_argument("folder", metavar="DIR", nargs="?", default="sparkugc-demo")
    return parser
