"""The input tables under fixed column names, with ids of one type."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, IntegralType, LongType, NullType, StringType

from sparkugc.config.schema import Feed, Impressions, Interactions, Items, Settings
from sparkugc.data.log import MICROS_A_DAY
from sparkugc.data.reading.columns import (
    FILE,
    MISSING_WORDS,
    UNTYPED,
    as_type,
    epoch_micros,
    id_column,
    is_missing,
    may_be_since,
    require_column,
    time_source,
)
from sparkugc.data.reading.content_columns import content_columns
from sparkugc.data.reading.faults import MALFORMED, explained
from sparkugc.data.reading.item_rules import audience_column, feed_columns, names_in
from sparkugc.data.reading.listing import Files
from sparkugc.data.reading.parquet_files import files_since
from sparkugc.data.reading.rule_sources import BANS, EXCLUSIONS, RULE_COLUMNS, read_preferences, read_rules
from sparkugc.data.reading.sources import files_of, open_source
from sparkugc.engine.session import sql_settings
from sparkugc.errors import InputError

IDS = ("user_id", "item_id")
# What is read besides the ids: each column's setting, and its name without one.
OTHER_COLUMNS: dict[str, dict[str, str | None]] = {
    "interactions": {"time": "timestamp", "kind": None},
    "items": {"created_at": "created_at", "audience": None},
    "impressions": {"time": "timestamp"},
    "preferences": {"smoothing": "smoothing"},
}
# The other words for a missing value may be someone's name, which only the whole log can tell.
NEVER_A_NAME = ("NULL",)

# From a time to the impressions since then, with the columns of events.
type ImpressionReader = Callable[[int], DataFrame]


@dataclass(frozen=True)
class Carried:
    """A condensed log, which stands for the events before its cut."""

    events: DataFrame
    cut: int
    since: int  # the source's events are read from this time on...
    finished_files: Collection[str]  # ...and not at all from the files with these stamps
    mean_weight: float
    dropped_items: DataFrame | None
    excluded_items: DataFrame | None  # their `hash`
    # Items in the input whose consumers it lacks, so that they may not be shown.
    unshown: Sequence[DataFrame] = ()
    all_items: DataFrame | None = None  # where only a part is indexed


@dataclass(frozen=True)
class Inputs:
    """Times are microseconds since 1970. `bad_time` holds the text of one that could not be read, and
    `bad_row` that of a row that could not be taken apart."""

    events: DataFrame  # user_id, item_id, time, bad_time, bad_row, file, kind, weight (null: the kind has none)
    items: DataFrame | None  # item_id, creator_id, time, bad_time, bad_row, file, and the columns of content and rules
    preferences: DataFrame | None  # user_id, smoothing
    rules: Mapping[str, DataFrame]  # those of RULE_COLUMNS that are set, with ids in the log's types
    events_have_times: bool
    items_have_times: bool
    is_untyped: bool = False  # the log or the items come from CSV
    # For each source that is plain files, their stamps by path.
    files: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    carried: Carried | None = None
    impressions: ImpressionReader | None = None

    @property
    def excluded_users(self) -> DataFrame | None:
        """The `user_id` of the erased ones too."""
        tables = [self.rules[name].select("user_id") for name in EXCLUSIONS if name in self.rules]
        return reduce(DataFrame.union, tables) if tables else None


def reading_settings(settings: Settings) -> dict[str, str]:
    """SQL settings under which input is read."""
    return {
        "spark.sql.session.timeZone": settings.timezone,
        # pandas writes nanoseconds, which Spark otherwise refuses.
        "spark.sql.legacy.parquet.nanosAsLong": "true",
        "spark.sql.legacy.timeParserPolicy": "CORRECTED",
        "spark.sql.legacy.javaCharsets": "true",
        # Otherwise the surplus fields of a row would go unseen.
        "spark.sql.csv.parser.columnPruning.enabled": "false",
        "spark.sql.sources.partitionColumnTypeInference.enabled": "false",
        # By default there is a task for each slot, and each would send its own copy of the ids that they share.
        "spark.sql.files.minPartitionNum": "4",
        # Otherwise Spark would start a task for each file, only to look it up.
        "spark.sql.sources.parallelPartitionDiscovery.parallelism": "32",
    }


def read_inputs(
    spark: SparkSession, settings: Settings, given: Mapping[str, DataFrame], carried: Carried | None = None
) -> Inputs:
    """`given` holds the frames that a caller passes in place of sources."""
    with sql_settings(spark, reading_settings(settings)):
        frames = {name: [frame] for name, frame in given.items()}
        sources = {name: source for name, source in settings.input if source and name not in given}
        _check_sources_are_there(settings, {*given, *sources})
        listed = {name: files_of(spark, source, f"input.{name}") for name, source in sources.items()}
        if carried and (unfinished := _unfinished(spark, settings, listed.get("interactions"), carried)):
            frames["interactions"] = unfinished
        frames |= {name: _open(spark, settings, name, listed[name]) for name in sources if name not in frames}
        read = partial(_events, settings.input.interactions, since=carried.since if carried else None)
        events, events_have_times = _joined(frames["interactions"], read)
        if carried:
            types = {
                key: _shared_type(*(each.schema[key].dataType for each in (events, carried.events))) for key in IDS
            }
            events = events.withColumns({key: F.col(key).cast(kind) for key, kind in types.items()})
        items, items_have_times = None, False
        if "items" in frames:
            items, items_have_times = _joined(
                frames["items"], partial(_items, settings.input.items or Items(), settings.feeds)
            )
            events, items = _with_shared_id_types(events, items)
        preferences = read_preferences(frames["preferences"]) if "preferences" in frames else None
        rules = read_rules(frames, events.schema["user_id"].dataType, events.schema["item_id"].dataType)
    columns = (each for name in ("interactions", "items") for frame in frames.get(name, ()) for each in frame.schema)
    is_untyped = any(column.metadata.get(UNTYPED) for column in columns)
    stamps = {name: files.stamps for name, files in listed.items() if files}
    shown = None
    if "impressions" in frames:
        shown = partial(_impressions, settings, listed.get("impressions"), frames["impressions"])
    have_times = events_have_times, items_have_times
    return Inputs(events, items, preferences, rules, *have_times, is_untyped, stamps, carried, shown)


def _check_sources_are_there(settings: Settings, names: Collection[str]) -> None:
    has_audiences = bool(settings.input.items and settings.input.items.audience and "items" in names)
    if has_audiences and "memberships" not in names:
        raise InputError("input.items.audience needs input.memberships, which says who is in each audience.")
    if "memberships" in names and not has_audiences:
        raise InputError("input.memberships would hide nothing. Name the items' column in input.items.audience.")
    for name, feed in settings.feeds.items():
        if feed.reads_items and "items" not in names:
            raise InputError(f"feeds.{name}: where and group_by need an items table. Set input.items.")


def read_bans(
    spark: SparkSession, settings: Settings, user: DataType, item: DataType, with_items: bool
) -> tuple[dict[str, DataFrame], DataFrame | None]:
    """The rules that forbid something, and the items' ids, time and audiences. The ids get these types."""
    sources = {name: source for name in BANS if (source := getattr(settings.input, name))}
    _check_sources_are_there(settings, sources)
    frames = {
        name: _open(spark, settings, name, files_of(spark, source, f"input.{name}"))
        for name, source in sources.items()
        if with_items or name != "items"
    }
    if not (settings.input.items and with_items):
        return read_rules(frames, user, item), None
    items, _ = _joined(frames["items"], partial(_items, settings.input.items, {}))
    columns = [as_type("item_id", item), as_type("creator_id", user)]
    columns += [F.col(name) for name in ("time", "audiences") if name in items.columns]
    return read_rules(frames, user, item), items.where("bad_row IS NULL").select(*columns).dropna(subset="item_id")


def _unfinished(spark: SparkSession, settings: Settings, files: Files | None, carried: Carried) -> list[DataFrame]:
    """The log's files that may hold an event which the condensed log lacks. None, if all must be opened."""
    if not files or not files.paths:
        return []
    names, paths = (
        settings.input.interactions,
        [p for p in files.paths if files.stamps[p] not in carried.finished_files],
    )
    if not paths:
        columns = filter(None, (names.user, names.item, names.time or "timestamp", names.kind))
        return [spark.range(0, 0, 1, 1).withColumns({name: F.lit(None) for name in columns})]
    # A few files by themselves may lack a column, as one without rows can. All together show what is really wrong.
    with suppress(InputError):
        frames = _open(spark, settings, "interactions", files.only(paths))
        return frames if _joined(frames, partial(_events, names))[1] else []
    return []


def _open(spark: SparkSession, settings: Settings, name: str, files: Files | None) -> list[DataFrame]:
    source = getattr(settings.input, name)
    named = source.model_dump(include={"item", "user", "creator"}).values()
    keys, usual = list(named) or RULE_COLUMNS.get(name, ["user_id"]), OTHER_COLUMNS.get(name, {})
    others = [column for key, default in usual.items() if (column := getattr(source, key, None) or default)]
    if isinstance(source, Items):
        others += [name for names in source.content_columns.values() for name in names]
        others += [name for feed in settings.feeds.values() for name in names_in(feed)]
    return open_source(spark, source, files, f"input.{name}", keys, others)


def _joined(frames: list[DataFrame], read: Callable[[DataFrame], tuple[DataFrame, bool]]) -> tuple[DataFrame, bool]:
    """One table from a source's frames, and whether it has times."""
    tables, have_times = [], []
    for frame in frames:
        try:
            table, has_times = read(frame)
        except InputError as error:
            if len(frames) == 1:
                raise
            raise InputError(f"{error} The files differ, and this is about {frame.inputFiles()[0]}.") from None
        tables.append(table)
        have_times.append(has_times)
    ids = [name for name in tables[0].columns if name.endswith("_id")]
    types = {name: _shared_type(*(table.schema[name].dataType for table in tables)) for name in ids}
    alike = (table.withColumns({name: F.col(name).cast(kind) for name, kind in types.items()}) for table in tables)
    return reduce(DataFrame.union, alike), any(have_times)


def _shared_type(*types: DataType) -> DataType:
    """Of one source's files. Their integers may differ in width from day to day."""
    known = set(types) - {NullType()} or {NullType()}
    if len(known) == 1:
        return known.pop()
    return LongType() if all(isinstance(kind, IntegralType) for kind in known) else StringType()


def _origin(frame: DataFrame) -> list[Column]:
    return [
        (F.col(column) if column in frame.columns else F.lit(None).cast("string")).alias(name)
        for column, name in ((MALFORMED, "bad_row"), (FILE, "file"))
    ]


def _impressions(settings: Settings, files: Files | None, frames: list[DataFrame], since: int) -> DataFrame:
    names = settings.input.impressions or Impressions()
    if files and names.format in (None, "parquet"):
        recent = files_since(files, str(names.time or "timestamp"), since)
        frames = frames if recent == files else _open(files.spark, settings, "impressions", recent)
    read = partial(_events, Interactions(**names.model_dump()), since=since, setting="input.impressions")
    return _joined(frames, read)[0]


def _events(
    names: Interactions, frame: DataFrame, since: int | None = None, setting: str = "input.interactions"
) -> tuple[DataFrame, bool]:
    with explained(setting):
        return _event_columns(names, frame, since, setting)


def _event_columns(names: Interactions, frame: DataFrame, since: int | None, setting: str) -> tuple[DataFrame, bool]:
    user = id_column(frame, names.user, f"{setting}.user", NEVER_A_NAME)
    item = id_column(frame, names.item, f"{setting}.item", MISSING_WORDS)
    if names.user.lower() == names.item.lower():
        raise InputError(f"{setting}.user and {setting}.item both name column {names.user!r}.")
    time = time_source(frame, names.time, "timestamp", f"{setting}.time", [names.user, names.item])
    times = _times(frame, time, names.time_format, f"{setting}.time")
    if since is not None and time is not None:
        is_recent = may_be_since(frame, time, names.time_format, since) & F.coalesce(times[0] >= since, F.lit(True))
        frame = (_without_old_files(frame, since) if names.table else frame).where(is_recent)
    kind, weight = F.lit(None).cast("string"), F.lit(1.0)
    if names.kind:
        kind = F.trim(require_column(frame, names.kind, f"{setting}.kind").cast("string"))
        weight = F.coalesce(*(F.when(kind == name, float(value)) for name, value in names.weights.items()))
    ids = user.alias("user_id"), item.alias("item_id")
    return frame.select(*ids, *times, *_origin(frame), kind.alias("kind"), weight.alias("weight")), time is not None


def _without_old_files(frame: DataFrame, since: int) -> DataFrame:
    """Of a catalog's table. Spark's own Parquet files have no statistics of their times, by which to skip them."""
    with suppress(AnalysisException):
        written = frame.metadataColumn("_metadata")["file_modification_time"]
        return frame.where(written >= F.timestamp_micros(F.lit(since - MICROS_A_DAY)))
    return frame


@explained("input.items")
def _items(names: Items, feeds: Mapping[str, Feed], frame: DataFrame) -> tuple[DataFrame, bool]:
    setting = "input.items"
    item = id_column(frame, names.item, f"{setting}.item", MISSING_WORDS)
    creator = id_column(frame, names.creator, f"{setting}.creator", NEVER_A_NAME)
    time = time_source(frame, names.created_at, "created_at", f"{setting}.created_at", [names.item, names.creator])
    times = _times(frame, time, names.time_format, f"{setting}.created_at")
    ids = item.alias("item_id"), creator.alias("creator_id")
    others = [*content_columns(names, frame), *([audience_column(frame, names.audience)] if names.audience else [])]
    for number, (name, feed) in enumerate(feeds.items()):
        others += feed_columns(frame, number, name, feed)
    return frame.select(*ids, *times, *_origin(frame), *others), time is not None


def _times(frame: DataFrame, source: Column | None, time_format: str | None, setting: str) -> list[Column]:
    if source is None:
        return [F.lit(None).cast("long").alias("time"), F.lit(None).cast("string").alias("bad_time")]
    time = epoch_micros(frame, source, time_format, setting)
    text = source.cast("string")
    return [time.alias("time"), F.when(time.isNull() & ~is_missing(text), text).alias("bad_time")]


def _with_shared_id_types(events: DataFrame, items: DataFrame) -> tuple[DataFrame, DataFrame]:
    def shared(first: DataType, second: DataType) -> DataType:
        return first if first == second or second == NullType() else StringType()

    user = shared(events.schema["user_id"].dataType, items.schema["creator_id"].dataType)
    item = shared(events.schema["item_id"].dataType, items.schema["item_id"].dataType)
    item_id = {"item_id": F.col("item_id").cast(item)}
    return (
        events.withColumns({"user_id": F.col("user_id").cast(user), **item_id}),
        items.withColumns({"creator_id": F.col("creator_id").cast(user), **item_id}),
    )
