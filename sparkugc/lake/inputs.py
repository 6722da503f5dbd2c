"""The input tables under fixed column names, with ids of one type."""

from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, NullType, StringType

from sparkugc.cluster.session import sql_settings
from sparkugc.config.schema import Interactions, Items, Settings, Source
from sparkugc.errors import InputError
from sparkugc.lake.columns import epoch_micros, id_column, require_column, time_source
from sparkugc.lake.faults import MALFORMED, explained, refusing
from sparkugc.lake.sources import open_source

RULE_COLUMNS = {
    "blocked_items": ["item_id"],
    "blocked_creators": ["user_id", "creator_id"],
    "excluded_users": ["user_id"],
    "target_users": ["user_id"],
}


@dataclass(frozen=True)
class Inputs:
    """Times are microseconds since 1970. `bad_time` holds the text of one that could not be read, and
    `bad_row` that of a row that could not be taken apart."""

    events: DataFrame  # user_id, item_id, time, bad_time, bad_row, kind, weight (null: the kind has none)
    items: DataFrame | None  # item_id, creator_id, time, bad_time, bad_row
    preferences: DataFrame | None  # user_id, smoothing
    rules: Mapping[str, DataFrame]  # those of RULE_COLUMNS that are set, with ids in the log's types
    events_have_times: bool
    items_have_times: bool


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
    }


def read_inputs(spark: SparkSession, settings: Settings, given: Mapping[str, DataFrame]) -> Inputs:
    """`given` holds the frames that a caller passes in place of sources."""
    with sql_settings(spark, reading_settings(settings)):
        frames = dict(given)
        for name, source in settings.input:
            if source and name not in frames:
                frames[name] = _open(spark, source, name)
        with explained("input.interactions"):
            events, events_have_times = _events(frames["interactions"], settings.input.interactions)
        items, items_have_times = None, False
        if "items" in frames:
            with explained("input.items"):
                items, items_have_times = _items(frames["items"], settings.input.items or Items())
            events, items = _with_shared_id_types(events, items)
        preferences = _preferences(frames["preferences"]) if "preferences" in frames else None
        rules = read_rules(frames, events.schema["user_id"].dataType, events.schema["item_id"].dataType)
    return Inputs(events, items, preferences, rules, events_have_times, items_have_times)


def read_rules(frames: Mapping[str, DataFrame], user: DataType, item: DataType) -> dict[str, DataFrame]:
    """An id that does not fit the log's type becomes null."""
    rules = {}
    for name in RULE_COLUMNS.keys() & frames.keys():
        setting, columns = f"input.{name}", RULE_COLUMNS[name]
        with explained(setting):
            frame = _whole(frames[name], setting)
            ids = frame.select(*(id_column(frame, column, setting).alias(column) for column in columns))
        rules[name] = ids.dropna().select(
            *(_as_type(column, item if column == "item_id" else user) for column in columns)
        )
    return rules


def read_bans(spark: SparkSession, settings: Settings, lists: DataFrame) -> dict[str, DataFrame]:
    """The rules that forbid something, with the ids of published lists.

    An items table adds `listed_items`, and the excluded users' as `excluded_items`.
    """
    sources = {name: source for name, source in settings.input if source}
    frames = {name: _open(spark, sources[name], name) for name in sources.keys() & RULE_COLUMNS}
    frames.pop("target_users", None)
    types = lists.schema["user_id"].dataType, lists.schema["item_id"].dataType
    bans = read_rules(frames, *types)
    if settings.input.items:
        items, _ = _items(_open(spark, settings.input.items, "items"), settings.input.items)
        ids = _as_type("item_id", types[1]), _as_type("creator_id", types[0])
        items = items.where("bad_row IS NULL").select(*ids).dropna(subset="item_id")
        bans["listed_items"] = items.select("item_id")
        if "excluded_users" in bans:
            made = items.join(bans["excluded_users"].toDF("creator_id"), "creator_id", "left_semi")
            bans["excluded_items"] = made.select("item_id")
    return bans


def _open(spark: SparkSession, source: Source, name: str) -> DataFrame:
    named = source.model_dump(include={"item", "user", "creator"}).values()
    return open_source(spark, source, f"input.{name}", list(named) or RULE_COLUMNS.get(name, ["user_id"]))


def _bad_row(frame: DataFrame) -> Column:
    return (F.col(MALFORMED) if MALFORMED in frame.columns else F.lit(None).cast("string")).alias("bad_row")


def _whole(frame: DataFrame, setting: str) -> DataFrame:
    """For a table of which no row may be lost: a ban that is not read would be a leak."""
    if MALFORMED not in frame.columns:
        return frame
    row, message = F.col(MALFORMED), f"{setting}: the row {{}} does not fit the file's format. Mend it."
    return frame.where(refusing(F.lit(True), row.isNotNull(), message, row))


def _as_type(column: str, kind: DataType) -> Column:
    """`column` is a fixed name. pandas writes 17.0 for 17 as soon as one id is missing."""
    text = (
        f"cast({column} AS string)"
        if kind == StringType()
        else rf"regexp_replace(cast({column} AS string), '[.]0+$', '')"
    )
    return F.expr(f"try_cast({text} AS {kind.simpleString()})").alias(column)


def _events(frame: DataFrame, names: Interactions) -> tuple[DataFrame, bool]:
    setting = "input.interactions"
    user = id_column(frame, names.user, f"{setting}.user")
    item = id_column(frame, names.item, f"{setting}.item")
    if names.user.lower() == names.item.lower():
        raise InputError(f"{setting}.user and {setting}.item both name column {names.user!r}.")
    time = time_source(frame, names.time, "timestamp", f"{setting}.time", [names.user, names.item])
    times = _times(frame, time, names.time_format, f"{setting}.time")
    kind, weight = F.lit(None).cast("string"), F.lit(1.0)
    if names.kind:
        kind = F.trim(require_column(frame, names.kind, f"{setting}.kind").cast("string"))
        weight = F.coalesce(*(F.when(kind == name, float(value)) for name, value in names.weights.items()))
    ids = user.alias("user_id"), item.alias("item_id")
    return frame.select(*ids, *times, _bad_row(frame), kind.alias("kind"), weight.alias("weight")), time is not None


def _items(frame: DataFrame, names: Items) -> tuple[DataFrame, bool]:
    setting = "input.items"
    item = id_column(frame, names.item, f"{setting}.item")
    creator = id_column(frame, names.creator, f"{setting}.creator")
    time = time_source(frame, names.created_at, "created_at", f"{setting}.created_at", [names.item, names.creator])
    times = _times(frame, time, names.time_format, f"{setting}.created_at")
    return frame.select(item.alias("item_id"), creator.alias("creator_id"), *times, _bad_row(frame)), time is not None


def _times(frame: DataFrame, source: Column | None, time_format: str | None, setting: str) -> list[Column]:
    if source is None:
        return [F.lit(None).cast("long").alias("time"), F.lit(None).cast("string").alias("bad_time")]
    time = epoch_micros(frame, source, time_format, setting)
    return [time.alias("time"), F.when(time.isNull(), source.cast("string")).alias("bad_time")]


def _preferences(frame: DataFrame) -> DataFrame:
    setting = "input.preferences"
    with explained(setting):
        chosen = (
            _whole(frame, setting)
            .select(
                id_column(frame, "user_id", setting).cast("string").alias("user_id"),
                require_column(frame, "smoothing", setting).cast("string").alias("text"),
            )
            .where("user_id IS NOT NULL AND trim(text) != ''")
        )
        chosen = chosen.withColumn("smoothing", F.expr("try_cast(text AS double)"))
        by_user = chosen.groupBy("user_id").agg(
            F.min("smoothing").alias("smoothing"),
            F.max("smoothing").alias("highest"),
            F.max(F.expr("CASE WHEN smoothing BETWEEN 0 AND 1 THEN NULL ELSE text END")).alias("wrong"),
        )
        fault = by_user.where("wrong IS NOT NULL OR smoothing != highest").head()
    if fault:
        found = repr(fault.wrong) if fault.wrong else f"both {fault.smoothing} and {fault.highest}"
        raise InputError(
            f"{setting}: user {fault.user_id!r} has smoothing {found}. Give each user one number from 0 to 1."
        )
    return by_user.select("user_id", "smoothing")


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
