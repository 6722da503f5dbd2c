"""What is wrong with a log, found while it is grouped: a few bad rows are counted, many fail the run."""

import re
from datetime import datetime

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.dataset.dataset import Dataset
from sparkugc.errors import InputError
from sparkugc.lake.inputs import Inputs
from sparkugc.progress import log

# Beyond this share, bad rows are a wrong setting or a broken export, not stray records.
MOST_BAD_SHARE = 0.2
FAULTS = {
    "no_user_id": "a null or blank user id. Check input.interactions.user",
    "no_item_id": "a null or blank item id. Check input.interactions.item",
    "no_time": "no readable time{example}. Check input.interactions.time and input.interactions.time_format",
}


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


def check_events(grouped: DataFrame, cut: datetime, settings: Settings) -> tuple[dict[str, int], dict[str, int]]:
    """The counts of the log, and of its dropped rows by cause."""
    fates = dict(map(tuple, grouped.groupBy("fate").agg(F.sum("rows")).collect()))
    rows, kept, later = sum(fates.values()), fates.pop("kept", 0), fates.pop("later", 0)
    if not rows:
        raise InputError("input.interactions is empty: it has no rows. Check its path, table or query.")
    if "unknown_kind" in fates:
        names = settings.input.interactions
        kinds = grouped.where("fate = 'unknown_kind'").orderBy(F.desc("rows"), "example").head(5)
        raise InputError(
            f"input.interactions.weights has no weight for {', '.join(repr(row.example) for row in kinds)} in column "
            f"{names.kind!r} ({fates['unknown_kind']:,} rows). Give every kind a weight; 0 only hides the item."
        )
    # A row without a time may belong after the cut, so it is weighed against the whole log.
    among = {cause: rows if cause == "no_time" else rows - later for cause in fates}
    for cause in sorted(fates, key=fates.__getitem__, reverse=True):
        unreadable = grouped.select("example").dropna().head() if cause == "no_time" else None
        fault = FAULTS[cause].format(example=f", such as {unreadable[0]!r}" if unreadable else "")
        message = f"input.interactions: {fates[cause]:,} of {among[cause]:,} rows have {fault}."
        if sum(fates[each] / among[each] for each in fates) > MOST_BAD_SHARE:
            raise InputError(message)
        log.warning("%s They are left out.", message)
    if not kept:
        raise InputError(
            f"input.interactions is empty before {cut.isoformat()}: all {rows:,} events are later. "
            "Choose a later --date."
        )
    return {"input_rows": rows, "events": kept, "later_events": later}, fates


def check_catalogue(catalogue: DataFrame) -> dict[str, int]:
    """The items table's dropped rows by cause."""
    nameless = F.col("item_id").isNull()
    disputed = ~nameless & (F.col("creator_id") != F.col("other_creator_id"))
    found = catalogue.agg(
        F.sum("rows").alias("rows"),
        F.sum(F.when(nameless, F.col("rows"))).alias("nameless"),
        F.sum(F.when(F.col("bad_time").isNotNull(), F.col("rows"))).alias("undated"),
        F.count_if(F.col("listed") & F.col("consumed")).alias("matched"),
        F.count_if(disputed).alias("disputed"),
    ).collect()[0]
    if not found.rows:
        raise InputError("input.items is empty, so no item could be recommended. Check its path, table or query.")
    if found.disputed:
        row = catalogue.where(disputed).limit(1).collect()[0]
        raise InputError(
            f"input.items gives {found.disputed:,} item(s) two creators: {row.item_id!r} has {row.creator_id!r} "
            f"and {row.other_creator_id!r}. Keep one creator for each item."
        )
    if (found.undated or 0) > MOST_BAD_SHARE * found.rows:
        example = catalogue.select("bad_time").dropna().limit(1).collect()[0][0]
        raise InputError(
            f"input.items: {found.undated:,} of {found.rows:,} rows have no readable time, such as {example!r}. "
            "Check input.items.created_at and input.items.time_format."
        )
    if not found.matched:
        consumed, listed = (catalogue.where(side).limit(1).collect()[0].item_id for side in ("consumed", "listed"))
        raise InputError(
            f"input.items lists none of the consumed items: the log has ids such as {consumed!r}, and the items "
            f"table such as {listed!r}. Check input.interactions.item and input.items.item."
        )
    return {"items_no_item_id": found.nameless} if found.nameless else {}


def check_creators(dataset: Dataset) -> None:
    """Creators who never consume are possible, but ids in another spelling are more likely."""
    creators = dataset.items.where("creator_id IS NOT NULL").select(F.col("creator").alias("user"), "creator_id")
    if dataset.pairs.join(dataset.per_item(creators), "user", "left_semi").head() or not (creator := creators.head()):
        return
    user = dataset.with_ids(dataset.pairs.select("user").limit(1)).collect()[0].user_id
    message = (
        f"input.items: no creator is also a consumer. Creators have ids such as {creator.creator_id!r}, and consumers "
        f"such as {user!r}. Both must be spelt alike: check input.items.creator."
    )
    if re.fullmatch(r"\d+\.0", str(creator.creator_id)):
        raise InputError(f"{message} Export the creators as integers, not as floats.")
    log.warning(message)
