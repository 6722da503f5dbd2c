"""`show`: a user's current list, or an item's similar items."""

from collections.abc import Callable, Mapping
from typing import Any

lazy from pyspark.sql import SparkSession

from sparkugc.config.loading import parse_settings
from sparkugc.config.schema import Settings
from sparkugc.errors import InputError
from sparkugc.output.lookup import Listing, Lookup, Row
lazy from sparkugc.output.output import published_output


def show(
    settings: Mapping[str, Any] | Settings,
    *,
    user: object = None,
    item: object = None,
    spark: SparkSession | None = None,
) -> list[Row]:
    """The rows of one list, in order."""
    return find_list(parse_settings(settings), user, item, lambda: spark or SparkSession.active()).rows


def find_list(settings: Settings, user: object, item: object, session: Callable[[], SparkSession]) -> Listing:
    """It asks for a session only if the output is not on this machine's disk."""
    if (user is None) == (item is None):
        raise InputError("Name either a user or an item.")
    lookup = Lookup.on_disk(settings.output.path) or Lookup.through_spark(published_output(session(), settings))
    return lookup.of_user(str(user)) if item is None else lookup.of_item(str(item))
