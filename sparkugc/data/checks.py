"""What is wrong with a log, found while it is indexed: a few bad rows are counted, many fail the run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from math import isnan
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql.types import DataType

from sparkugc.config.schema import Feed, Recommend, Settings
from sparkugc.data.log import Axis
from sparkugc.data.reading.inputs import Inputs
from sparkugc.data.rules import Rules, check_named_ids
from sparkugc.data.scan import KINDS_NAMED
from sparkugc.data.spelling import check_one_spelling, compare_spelling, example_of
from sparkugc.data.time_units import check_span, check_unit
from sparkugc.engine.blocks import of_kind, read_message
from sparkugc.engine.engine import Blocks
from sparkugc.engine.schemas import schema_of
from sparkugc.engine.spark import SparkEngine, as_rows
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
# Of the ids of the smaller of two tables: below these shares found in the other, a refusal, and a warning.
LEAST_MATCH, DOUBTFUL_MATCH = 0.05, 0.5


class Census(NamedTuple):
    """Of one input table."""

    rows: int
    faults: Counter[str]  # rows by the cause of leaving them out
    examples: dict[str, str]  # of the value that shows each cause
    unknown_kinds: Counter[str | None]
    later_files: set[str]  # those with events after the cut

    @classmethod
    def of(cls, scanned: Blocks) -> Census:
        chunks = [read_message(each) for each in of_kind(scanned.reports, "census")]
        census = cls(sum(chunk["rows"] for chunk in chunks), Counter(), {}, Counter(), set())
        for chunk in chunks:
            census.later_files.update(chunk["later_files"])
            census.unknown_kinds.update(dict(chunk["kinds"]))
            for cause, (count, example) in chunk["faults"].items():
                census.faults[cause] += count
                if example is not None:
                    census.examples[cause] = min(example, census.examples.get(cause, example))
        return census


@dataclass(frozen=True)
class Seen:
    """All ids of the input, also those that a rule leaves out. Only a doubt about them costs a Spark job."""

    engine: SparkEngine
    indexed: Blocks
    tasks: int
    id_types: Mapping[Axis, DataType]

    @property
    def users(self) -> DataFrame:
        return self._frame("seen_users", "user_id user, events long, items long")

    @property
    def items(self) -> DataFrame:
        return self._frame(
            "seen_items", "item_id item, creator_id user, other_creator_id user, listed boolean, consumed boolean"
        )

    def _frame(self, kind: str, columns: str) -> DataFrame:
        schema = schema_of(columns, user=self.id_types["user"], item=self.id_types["item"])
        return self.engine.tabulate(as_rows, schema, self.tasks, self.indexed.only(kind)).frame


def check_times_are_there(inputs: Inputs, settings: Settings) -> None:
    needing = {
        'model.name = "trending"': settings.model.name == "trending",
        "train.window_days": settings.train.window_days,
    }
    lists: dict[str, Recommend | Feed] = {f"feeds.{name}": feed for name, feed in settings.feeds.items()}
    for name, chosen in {"recommend": settings.recommend, **lists}.items():
        needing[f"{name}.active_days"], needing[f"{name}.max_idle_days"] = chosen.active_days, chosen.max_idle_days
        needing[f"{name}.max_age_days"] = chosen.max_age_days and not inputs.items_have_times
    for setting, is_set in needing.items():
        if is_set and not inputs.events_have_times:
            raise InputError(f"{setting} needs times, and the log has none. Set input.interactions.time, or drop it.")


def nothing_to_learn(dropped: dict[str, int]) -> InputError:
    causes = {
        "own_item": "an author's on their own item (check input.items.creator, or set train.own_items = true)",
        "old_or_weightless": "older than train.window_days or of weight 0",
        "excluded_user": "by or for one of input.excluded_users or input.erased_users",
    }
    found = [text for cause, text in causes.items() if cause in dropped] or [causes["excluded_user"]]
    return InputError(f"input.interactions: there is nothing to learn from. Every event is {', or '.join(found)}.")


def check_events(census: Census, cut: datetime, settings: Settings) -> tuple[dict[str, int], dict[str, int]]:
    """Gives the counts for the run's record, and the rows that were left out by cause."""
    rows, faults = census.rows, dict(census.faults)
    kept, later = rows - census.faults.total(), faults.pop("later", 0)
    if not rows:
        raise InputError(
            "input.interactions is empty: it has no rows. Check its path, table or query, and sample_users."
        )
    if "unknown_kind" in faults:
        kinds = sorted(census.unknown_kinds.items(), key=lambda kind: (-kind[1], kind[0] or ""))[:KINDS_NAMED]
        raise InputError(
            f"input.interactions.weights has no weight for {', '.join(repr(kind) for kind, _ in kinds)} in column "
            f"{settings.input.interactions.kind!r} ({faults['unknown_kind']:,} rows). "
            "Give every kind a weight; 0 only hides the item."
        )
    _check_unit("input.interactions.time", census, faults)
    # A row without a time may belong after the cut, so it is weighed against the whole log.
    among = {cause: rows if cause in ("no_time", "malformed") else rows - later for cause in faults}
    report_faults(
        "input.interactions", {cause: (count, among[cause]) for cause, count in faults.items()}, census.examples
    )
    if not kept:
        raise InputError(
            f"input.interactions is empty before {cut.isoformat()}: all {rows:,} events are later. "
            "Choose a later --date."
        )
    return {"input_rows": rows, "events": kept, "later_events": later}, faults


def check_item_rows(census: Census) -> dict[str, int]:
    """Gives the faulty rows by cause."""
    if not census.rows:
        raise InputError("input.items is empty, so no item could be recommended. Check its path, table or query.")
    _check_unit("input.items.created_at", census, faults := dict(census.faults))
    report_faults("input.items", {cause: (count, census.rows) for cause, count in faults.items()}, census.examples)
    return {f"items_{cause}": count for cause, count in faults.items()}


def check_ids(seen: Seen, inputs: Inputs, rules: Rules, preferences: DataFrame | None, cut: int) -> None:
    """Among all ids, since the rules that would leave some out may be what is misspelt."""
    figures = seen.indexed.figures
    if figures["user"]["doubtful"]:
        check_one_spelling(seen.users.select("user_id"), inputs)
    if figures["item"]["doubtful"]:
        check_one_spelling(seen.items.select("item_id"), inputs)
    if rules.tables.keys() - {"memberships"} or preferences is not None:
        users, items = (rules.frames.keep(ids) for ids in (seen.users.select("user_id"), seen.items.select("item_id")))
        rules.check_spelling(users, items, are_all=not inputs.carried)
        if preferences is not None:
            check_named_ids("input.preferences", "user_id", preferences.select("user_id"), users)
        rules.frames.release(users, items)
    if inputs.items is not None:
        check_span("input.items.created_at", cut, *(None if isnan(age) else age for age in figures["stated_ages"]))
        _check_catalogue(seen, figures["item"])
    _check_creators(seen, figures["user"])


def _check_unit(setting: str, census: Census, faults: dict[str, int]) -> None:
    """A few times in a wrong unit count as no time."""
    if misdated := faults.pop("wrong_unit", 0):
        check_unit(setting, misdated, census.rows, int(census.examples["wrong_unit"]) / 10**6)
        faults["no_time"] = faults.get("no_time", 0) + misdated


def _check_catalogue(seen: Seen, found: Mapping[str, int]) -> None:
    if found["disputed"]:
        row = seen.items.where("creator_id != other_creator_id").head(1)[0]
        raise InputError(
            f"input.items gives {found['disputed']:,} item(s) two creators: {row.item_id!r} has {row.creator_id!r} "
            f"and {row.other_creator_id!r}. Keep one creator for each item."
        )
    # A site may list only a few of its items, or have few of them consumed, but hardly both.
    share = found["matched"] / max(min(found["consumed"], found["created"] or found["listed"]), 1)
    if share < DOUBTFUL_MATCH and found["consumed"]:
        consumed, listed = (example_of(seen.items.where(side), "item_id") for side in ("NOT listed", "NOT consumed"))
        message = (
            f"input.items lists only {found['matched']:,} of the {found['consumed']:,} consumed items: the log has ids "
            f"such as {consumed!r}, and the items table such as {listed!r}. "
            "Check input.interactions.item and input.items.item."
        )
        if share < LEAST_MATCH:
            raise InputError(message)
        _warn_unless_misspelt(message, *(seen.items.where(side).select("item_id") for side in ("consumed", "listed")))


def _check_creators(seen: Seen, found: Mapping[str, int]) -> None:
    """Creators who never consume are possible, but ids in another spelling are more likely."""
    if found["both"] >= LEAST_MATCH * min(found["creators"], found["consumers"]):
        return
    creators, consumers = (seen.users.where(f"{role} > 0") for role in ("items", "events"))
    creator = example_of(creators.where("events = 0"), "user_id")
    user = example_of(consumers.where("items = 0"), "user_id")
    message = (
        f"input.items: only {found['both']:,} of {found['creators']:,} creators are also consumers. Creators have ids "
        f"such as {creator!r}, and consumers such as {user!r}. Both must be spelt alike: check input.items.creator."
    )
    _warn_unless_misspelt(message, creators.select("user_id"), consumers.select("user_id"))


def _warn_unless_misspelt(message: str, ids: DataFrame, others: DataFrame) -> None:
    if misspelt := compare_spelling(ids, others).misspelt:
        raise InputError(f"{message} {misspelt[0]!r} and {misspelt[1]!r} look like two spellings of one id.")
    log.warning(message)


def report_faults(setting: str, faults: Mapping[str, tuple[int, int]], examples: Mapping[str, str]) -> None:
    """`faults` has the rows of each cause, and the rows that they are weighed against."""
    time = f"{setting}.{'created_at' if setting == 'input.items' else 'time'}"
    for cause, (count, among) in sorted(faults.items(), key=lambda fault: fault[1], reverse=True):
        example = examples.get(cause)
        fault = FAULTS[cause].format(setting=setting, time=time, example=f", such as {example!r}" if example else "")
        message = f"{setting}: {count:,} of {among:,} rows have {fault}."
        if sum(count / among for count, among in faults.values()) > MOST_BAD_SHARE:
            raise InputError(message)
        log.warning("%s The run goes on without them.", message)
