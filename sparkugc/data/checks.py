"""What is wrong with a log, found while it is grouped: a few bad rows are counted, many fail the run."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from sparkugc.config.schema import Settings
from sparkugc.data.log import SECONDS_A_DAY
from sparkugc.data.reading.inputs import Inputs
from sparkugc.data.spelling import compare_spelling
from sparkugc.data.time_units import check_span, check_unit
from sparkugc.errors import InputError
from sparkugc.progress import log

# Beyond this share, bad rows are a wrong setting or a broken export, not stray records.
MOST_BAD_SHARE = 0.2
FAULTS = {
    "malformed": "a broken record, or more fields than the header{example}. Check the quoting, and {setting}.options",
    "no_user_id": "a null or blank user id. Check {setting}.user",
    "no_item_id": "a null or blank item id. Check {setting}.item",
    "no_time": "no readable time{example}. Check {time}, and give any format but ISO 8601 in {setting}.time_format",
}
# For each cause of leaving a row out, the column that shows it.
EXAMPLES = {"malformed": "bad_row", "no_time": "bad_time", "unknown_kind": "kind"}
# Of the ids of the smaller of two tables: below these shares found in the other, a refusal, and a warning.
LEAST_MATCH, DOUBTFUL_MATCH = 0.05, 0.5


class Census(NamedTuple):
    counts: dict[str, int]
    dropped: dict[str, int]  # rows by cause
    id_bytes: float  # of a pair's ids, on average


class ItemCensus(NamedTuple):
    listed: int  # distinct items
    dropped: dict[str, int]  # rows by cause
    early: int  # items that were consumed before they were created


def check_times_are_there(inputs: Inputs, settings: Settings) -> None:
    needing = {
        'model.name = "trending"': settings.model.name == "trending",
        "train.window_days": settings.train.window_days,
        "recommend.active_days": settings.recommend.active_days,
        "recommend.max_age_days": settings.recommend.max_age_days and not inputs.items_have_times,
    }
    for setting, is_set in needing.items():
        if is_set and not inputs.events_have_times:
            raise InputError(f"{setting} needs times, and the log has none. Set input.interactions.time, or drop it.")


def nothing_to_learn(dropped: dict[str, int]) -> InputError:
    causes = {
        "own_item": "an author's on their own item (check input.items.creator, or set train.own_items = true)",
        "old_or_weightless": "older than train.window_days or of weight 0",
        "excluded_user": "by or for one of input.excluded_users",
    }
    found = [text for cause, text in causes.items() if cause in dropped] or [causes["excluded_user"]]
    return InputError(f"input.interactions: there is nothing to learn from. Every event is {', or '.join(found)}.")


def check_events(grouped: DataFrame, cut: datetime, settings: Settings) -> Census:
    sizes = (F.octet_length(name) for name in ("user_id", "item_id") if grouped.schema[name].dataType == StringType())
    found = grouped.groupBy("fate").agg(F.sum("rows"), F.avg(sum(sizes, F.lit(0)))).collect()
    fates, id_bytes = {fate: rows for fate, rows, _ in found}, max((size or 0 for _, _, size in found), default=0)
    rows, kept, later = sum(fates.values()), fates.pop("kept", 0), fates.pop("later", 0)
    if not rows:
        raise InputError(
            "input.interactions is empty: it has no rows. Check its path, table or query, and sample_users."
        )
    if "unknown_kind" in fates:
        names = settings.input.interactions
        kinds = grouped.where("fate = 'unknown_kind'").orderBy(F.desc("rows"), "example").head(5)
        raise InputError(
            f"input.interactions.weights has no weight for {', '.join(repr(row.example) for row in kinds)} in column "
            f"{names.kind!r} ({fates['unknown_kind']:,} rows). Give every kind a weight; 0 only hides the item."
        )
    if misdated := fates.pop("wrong_unit", 0):
        age = example_of(grouped.where("fate = 'wrong_unit'"), "earliest")
        check_unit("input.interactions.time", misdated, rows, cut.timestamp() - age * SECONDS_A_DAY)
        fates["no_time"] = fates.get("no_time", 0) + misdated
    # A row without a time may belong after the cut, so it is weighed against the whole log.
    _report_faults(
        "input.interactions",
        {cause: (count, rows if cause in ("no_time", "malformed") else rows - later) for cause, count in fates.items()},
        lambda cause: example_of(grouped.where(F.col("fate") == cause), "example"),
    )
    if not kept:
        raise InputError(
            f"input.interactions is empty before {cut.isoformat()}: all {rows:,} events are later. "
            "Choose a later --date."
        )
    return Census({"input_rows": rows, "events": kept, "later_events": later}, fates, id_bytes)


def check_catalogue(catalogue: DataFrame, cut: int) -> ItemCensus:
    nameless, is_misdated = F.col("item_id").isNull(), F.col("wrong_unit").isNotNull()
    disputed = ~nameless & (F.col("creator_id") != F.col("other_creator_id"))
    found = catalogue.agg(
        F.sum("rows").alias("rows"),
        F.sum("malformed").alias("malformed"),
        F.sum(F.when(nameless, F.col("rows") - F.col("malformed"))).alias("no_item_id"),
        F.sum(F.when(F.col("bad_time").isNotNull() | is_misdated, F.col("rows"))).alias("no_time"),
        F.sum(F.when(is_misdated, F.col("rows"))).alias("misdated"),
        F.max("wrong_unit").alias("wrong_unit"),
        F.count_if(F.col("listed") & ~nameless).alias("listed"),
        F.count_if("is_early").alias("early"),
        F.count_if(F.col("listed") & F.col("consumed")).alias("matched"),
        F.count_if(F.col("consumed")).alias("consumed"),
        F.count_if(F.col("created")).alias("created"),
        F.count_if(disputed).alias("disputed"),
        F.max("stated_age").alias("oldest"),
        F.min("stated_age").alias("youngest"),
    ).collect()[0]
    if not found.rows:
        raise InputError("input.items is empty, so no item could be recommended. Check its path, table or query.")
    if found.misdated:
        check_unit("input.items.created_at", found.misdated, found.rows, found.wrong_unit / 10**6)
    check_span("input.items.created_at", cut, found.oldest, found.youngest)
    if found.disputed:
        row = catalogue.where(disputed).limit(1).collect()[0]
        raise InputError(
            f"input.items gives {found.disputed:,} item(s) two creators: {row.item_id!r} has {row.creator_id!r} "
            f"and {row.other_creator_id!r}. Keep one creator for each item."
        )
    faults = {cause: found[cause] for cause in FAULTS if cause in found.asDict() and found[cause]}
    _report_faults(
        "input.items",
        {cause: (count, found.rows) for cause, count in faults.items()},
        lambda cause: example_of(catalogue, EXAMPLES[cause]) if cause in EXAMPLES else None,
    )
    # A site may list only a few of its items, or have few of them consumed, but hardly both.
    if (share := found.matched / max(min(found.consumed, found.created or found.rows), 1)) < DOUBTFUL_MATCH:
        consumed, listed = (example_of(catalogue.where(side), "item_id") for side in ("NOT listed", "consumed IS NULL"))
        message = (
            f"input.items lists only {found.matched:,} of the {found.consumed:,} consumed items: the log has ids such "
            f"as {consumed!r}, and the items table such as {listed!r}. "
            "Check input.interactions.item and input.items.item."
        )
        if share < LEAST_MATCH and found.consumed:
            raise InputError(message)
        _warn_unless_misspelt(message, *(catalogue.where(side).select("item_id") for side in ("consumed", "listed")))
    return ItemCensus(found.listed, {f"items_{cause}": count for cause, count in faults.items()}, found.early)


def check_creators(accounts: DataFrame, summary: Row) -> None:
    """Creators who never consume are possible, but ids in another spelling are more likely."""
    if summary.both >= LEAST_MATCH * min(summary.creators, summary.consumers):
        return
    creator, user = (example_of(accounts.where(f"{lacking} = 0"), "user_id") for lacking in ("events", "items"))
    message = (
        f"input.items: only {summary.both:,} of {summary.creators:,} creators are also consumers. Creators have ids "
        f"such as {creator!r}, and consumers such as {user!r}. Both must be spelt alike: check input.items.creator."
    )
    _warn_unless_misspelt(message, *(accounts.where(f"{role} > 0").select("user_id") for role in ("items", "events")))


def _warn_unless_misspelt(message: str, ids: DataFrame, others: DataFrame) -> None:
    if misspelt := compare_spelling(ids, others).misspelt:
        raise InputError(f"{message} {misspelt[0]!r} and {misspelt[1]!r} look like two spellings of one id.")
    log.warning(message)


def _report_faults(setting: str, faults: Mapping[str, tuple[int, int]], example_for: Callable[[str], Any]) -> None:
    """`faults` has the rows of each cause, and the rows that they are weighed against."""
    time = f"{setting}.{'created_at' if setting == 'input.items' else 'time'}"
    for cause, (count, among) in sorted(faults.items(), key=lambda fault: fault[1], reverse=True):
        example = example_for(cause)
        fault = FAULTS[cause].format(setting=setting, time=time, example=f", such as {example!r}" if example else "")
        message = f"{setting}: {count:,} of {among:,} rows have {fault}."
        if sum(count / among for count, among in faults.values()) > MOST_BAD_SHARE:
            raise InputError(message)
        log.warning("%s The run goes on without them.", message)


def example_of(frame: DataFrame, column: str) -> Any:
    return frame.agg(F.min(column)).collect()[0][0]
