"""`show`: a user's current list, or an item's similar items."""

import sys
from argparse import Namespace

from sparkugc.config.schema import Settings
from sparkugc.output.printing import print_rows
from sparkugc.pipeline.show import find_list
lazy from sparkugc.cli.session import start_session

COLUMNS = ("rank", "item_id", "title", "source", "because_item_id", "because_title")


def main(options: Namespace, settings: Settings) -> None:
    run, rows, is_fallback = find_list(settings, options.user, options.item, lambda: start_session(settings, ()))
    if options.item is not None:
        subject = f"The items similar to {options.item!r}" if rows else f"No item is similar to {options.item!r}"
    else:
        subject = (
            f"{options.user!r} has no list, and gets the fallback" if is_fallback else f"The list of {options.user!r}"
        )
    print(f"{subject}, in run {run.run_id} of {run.run_date}.")
    if columns := [name for name in COLUMNS if any(row[name] is not None for row in rows)]:
        print_rows(columns, (["" if row[name] is None else row[name] for name in columns] for row in rows), sys.stdout)
