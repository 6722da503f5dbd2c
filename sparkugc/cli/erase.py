"""`erase`: remove the erased users and their items from all that is stored."""

from argparse import Namespace

from sparkugc.cli.session import start_session
from sparkugc.config.schema import Settings
from sparkugc.pipeline.erase import erase


def main(options: Namespace, settings: Settings) -> None:
    counts = erase(settings, dry_run=options.dry_run, spark=start_session(settings))
    if not counts:
        print("No stored row names an erased user or one of their items.")
        return
    print("Rows that would go or change:" if options.dry_run else "Rows that have gone or changed:")
    for table, rows in counts.items():
        print(f"  {table:<28}{rows:>14,}")
