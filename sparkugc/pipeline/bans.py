"""Applying today's bans to tables that an earlier run made."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import date
from itertools import groupby

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from sparkugc.config.schema import Settings
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import BANS, Inputs, read_bans, reading_settings
from sparkugc.data.reading.sources import files_of
from sparkugc.data.rules import Rules, keep_rules
from sparkugc.engine.frames import Frames
from sparkugc.engine.session import sql_settings
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.manifest import MODEL, Entry
from sparkugc.output.output import Output
from sparkugc.output.publication import Publication, publishing
from sparkugc.output.runs import new_run, read_record
from sparkugc.pipeline import gates
from sparkugc.progress import log

USER_COLUMNS, ITEM_COLUMNS = ("user_id", "creator_id"), ("item_id", "given_item_id", "similar_item_id")
EXCLUSIONS = ("excluded_users", "excluded_items")


def current_bans(frames: Frames, settings: Settings, tables: Iterable[DataFrame]) -> Rules:
    """With ids of the types that these tables have. An items table adds `listed_items` and `excluded_items`."""
    types = {field.name: field.dataType for table in tables for field in table.schema}
    with sql_settings(frames.spark, reading_settings(settings)):
        bans = read_bans(frames.spark, settings, *(types.get(name, StringType()) for name in ("user_id", "item_id")))
        rules = keep_rules(frames, bans.rules)
        if bans.items is None:
            return rules
        with explained("input.items"):
            items = frames.keep(bans.items)
    derived = {"listed_items": items}
    if "excluded_users" in rules.tables:
        derived["excluded_items"] = rules.within("excluded_users", items, "creator_id")
    derived = {name: table.select("item_id").distinct() for name, table in derived.items()}
    sizes = {name: table.count() for name, table in derived.items()}
    return replace(rules, tables=rules.tables | derived, sizes=rules.sizes | sizes)


def without_banned(frame: DataFrame, table: str, rules: Rules, others: DataFrame | None = None) -> DataFrame:
    """A list also loses the rows that match one of the `others`."""
    given, frame = frame, _allowed_rows(frame, table in LIST_TABLES, rules)
    if table not in LIST_TABLES:
        return frame
    if others is not None:
        frame = frame.join(others, others.columns, "left_anti").select(*given.columns)
    is_changed = frame is not given
    # A reason may name an item that is banned by now. Lists of release 0.4.0 and before may lack the column.
    if table == "recommendations" and (is_changed or "because_item_id" not in frame.columns):
        frame = without_reasons(frame)
        frame = frame.select(*(name for name in frame.columns if name != "run_id"), "run_id")
    if not is_changed:
        return frame
    keys = LIST_TABLES[table].keys
    ranked = frame.withColumn("rank", F.row_number().over(Window.partitionBy(*keys or ["run_id"]).orderBy("rank")))
    return ranked.orderBy(*keys, "rank")


def apply_new_bans(publication: Publication, settings: Settings, read: Inputs) -> bool:
    """Take out of a run's lists what has been banned since it `read` its input. Gives whether there was any."""
    storage, changed = publication.storage, False
    sources = {name: source for name in BANS if (source := getattr(settings.input, name))}
    listed = {name: files_of(storage.spark, source, f"input.{name}") for name, source in sources.items()}
    if all(files and files.stamps == read.files.get(name) for name, files in listed.items()):
        return False
    lists = {
        name: storage.read_table(publication.run.folder(name)) for name in publication.tables if name in LIST_TABLES
    }
    with closing(Frames(storage.spark, settings.broadcast_rows)) as frames:
        rules = current_bans(frames, settings, lists.values())
        for table, frame in lists.items():
            named = [frame]
            if settings.recommend.explain and table == "recommendations":
                named.append(frame.select(F.col("because_item_id").alias("item_id")).dropna())
            if any(_allowed_rows(each, True, rules).count() < each.count() for each in named):
                log.info("Taking out of %s what has been banned since the run began.", table)
                publication.rewrite(table, without_banned(frame, table, rules))
                changed = True
    return changed


def remove_excluded(output: Output, settings: Settings, just_published: Entry, force: bool) -> None:
    """Earlier runs' tables that are still the latest may hold a user who has been excluded since.

    Each such run's tables are published again without them, under their own date. The caller holds the lock.
    """
    if not settings.input.excluded_users:
        return
    storage, latest = output.storage, output.manifest().latest()
    earlier = {
        table: storage.read_table(run.folder(table))
        for table, run in sorted(latest.items(), key=lambda entry: entry[1].run_id)
        if table != MODEL and run != just_published and run.command != "evaluate"
    }
    if not earlier:
        return
    with closing(Frames(storage.spark, settings.broadcast_rows)) as frames:
        rules = current_bans(frames, settings, earlier.values())
        rules = replace(rules, tables={name: rules.tables[name] for name in EXCLUSIONS if name in rules.tables})
        for run, names in groupby(earlier, latest.__getitem__):
            tables = {name: earlier[name] for name in names}
            if not any(_holds_excluded(frame, rules) for frame in tables.values()):
                continue
            entry, record = new_run("exclude", settings, date.fromisoformat(run.run_date))
            original = read_record(output.table_writer, run)
            record.inherit(original, {"excluded_users": rules.sizes["excluded_users"]})
            with publishing(output, entry, record) as publication:
                for name, frame in tables.items():
                    publication.add(name, without_banned(frame, name, rules))
                if "recommendations" in tables:
                    # A broken export of bans could empty the lists.
                    gates.enforce(gates.check_written_lists(publication, record, original, settings.gates), force)


def _allowed_rows(frame: DataFrame, is_list: bool, rules: Rules) -> DataFrame:
    for rule, column in _exclusions(frame, rules, ITEM_COLUMNS):
        frame = rules.without(rule, frame, column)
    for column in set(ITEM_COLUMNS).intersection(frame.columns) if is_list else ():
        frame = rules.within("listed_items", rules.without("blocked_items", frame, column), column)
    if is_list and set(USER_COLUMNS) <= set(frame.columns):
        frame = rules.without("blocked_creators", frame)
    return frame


def _holds_excluded(frame: DataFrame, rules: Rules) -> bool:
    named = _exclusions(frame, rules, (*ITEM_COLUMNS, "because_item_id"))
    return any(not rules.within(rule, frame.select(column), column).isEmpty() for rule, column in named)


def _exclusions(frame: DataFrame, rules: Rules, item_columns: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each of the frame's columns that an exclusion applies to, after the exclusion's name."""
    for rule, columns in zip(EXCLUSIONS, (USER_COLUMNS, item_columns), strict=True):
        yield from ((rule, column) for column in columns if rule in rules.tables and column in frame.columns)


def without_reasons(lists: DataFrame) -> DataFrame:
    """The column stays, since a table whose dates differ in their columns cannot be read whole by every engine."""
    return lists.withColumn("because_item_id", F.lit(None).cast(lists.schema["item_id"].dataType))
