"""The commands and their arguments."""

from argparse import ArgumentParser
from importlib.metadata import version

JOBS = {
    "run": "the nightly job: features, training and lists",
    "refresh": "publish the lists again from the newest model, with the events, items and rules of now",
    "features": "publish the four feature tables",
    "train": "fit and store the model",
    "recommend": "publish lists from the newest stored model",
    "backfill": "the nightly job for each date of a range",
    "rollback": "publish an earlier run's tables again",
    "erase": "remove the users of input.erased_users, and their items, from all that is stored",
    "check": "validate the settings, the input and the executors, and estimate the cost",
    "evaluate": "compare models offline, and write a report",
    "tune": "search for better settings, and write them as TOML",
    "report": "write one page for the site's owner: are the lists used, and are the runs healthy?",
    "show": "print a user's current list, or an item's similar items",
    "export": "copy the current lists to the servers of [export]",
    "sql": "query the published tables",
}
STAGES = ("run", "features", "train", "recommend")
GATED = (*STAGES, "refresh", "backfill", "rollback")
DATED = (*STAGES, "check", "evaluate", "tune", "sql")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="sparkugc", description="Batch recommendations for user-generated content.")
    parser.add_argument("--version", action="version", version=version("sparkugc"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in JOBS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(module="night" if name in STAGES else name)
        command.add_argument("conf", metavar="CONF.toml")
        if name in GATED:
            redo = ", and run finished dates again" if name == "backfill" else ""
            command.add_argument("--force", action="store_true", help=f"publish even if a gate refuses{redo}")
        if name in DATED:
            command.add_argument("--date", metavar="YYYY-MM-DD", help="the run date; default: today")
        command.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="override a setting")
    commands.choices["refresh"].add_argument(
        "--at", metavar="TIME", help="use what happened before this time, such as 2024-03-01T12:00; default: now"
    )
    backfill = commands.choices["backfill"]
    backfill.add_argument("--from", dest="first", metavar="YYYY-MM-DD", required=True)
    backfill.add_argument(
        "--to", dest="date", metavar="YYYY-MM-DD", required=True, help="the last date, which is included"
    )
    backfill.add_argument("--dry-run", action="store_true", help="only print what would be run")
    commands.choices["rollback"].add_argument("--to", metavar="RUN_ID", required=True)
    commands.choices["erase"].add_argument("--dry-run", action="store_true", help="only count what would be removed")
    subject = commands.choices["show"].add_mutually_exclusive_group(required=True)
    subject.add_argument("--user", metavar="ID")
    subject.add_argument("--item", metavar="ID")
    sql = commands.choices["sql"]
    sql.add_argument("query", metavar="QUERY")
    sql.add_argument("--format", choices=["table", "csv", "jsonl"], default="table")
    demo = commands.add_parser("demo", help="run the job on a generated community")
    demo.add_argument("folder", metavar="DIR", nargs="?", default="sparkugc-demo")
    demo.set_defaults(module="demo")
    compiling = commands.add_parser(
        "compile", help="compile the numeric loops and archive Spark's classes, so that runs start sooner"
    )
    compiling.add_argument("--portable", action="store_true", help="for other machines than this one, as in an image")
    compiling.set_defaults(module="compile")
    return parser
