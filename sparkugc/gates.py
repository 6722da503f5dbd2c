"""The checks between a run and its publication. Each yields what is wrong, in a line for whoever is on call."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from math import ceil
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Gates
from sparkugc.dataset.dataset import MICROS_A_DAY, Dataset
from sparkugc.errors import GateError
from sparkugc.lake.inputs import RULE_COLUMNS
from sparkugc.progress import log

Record = Mapping[str, Any]

# The days that show what is ordinary for the site. Its quietest tenth may have been outages.
HISTORY_DAYS = 28
# How many standard errors a fall must exceed, so that chance alone seldom stops a small site.
NOISE = 3


def enforce(faults: Iterable[str], force: bool) -> None:
    if not (found := list(faults)):
        return
    if not force:
        raise GateError(
            "\n".join([*found, "The last good run stays in place. If this is as it should be, add --force."])
        )
    for fault in found:
        log.warning("Overridden by --force: %s", fault)


def check_rules(sizes: Mapping[str, int], current: Record, gates: Gates) -> Iterator[str]:
    for name in RULE_COLUMNS:
        if gates.empty_rules and sizes.get(name) == 0 and current.get(name):
            yield f"gates.empty_rules: input.{name} is empty. It had {current[name]:,} rows in run {current['run_id']}."


def check_volume(dataset: Dataset, last: Record, gates: Gates, window_days: float | None) -> Iterator[str]:
    """`last` is the last good run of an earlier date."""
    if not last:
        return
    if dataset.cut is None:
        if dataset.counts["events"] < (1 - gates.max_volume_drop) * last["events"]:
            yield (
                f"gates.max_volume_drop: the log has {dataset.counts['events']:,} events, "
                f"and had {last['events']:,} in run {last['run_id']}."
            )
        return
    silent = ceil(dataset.last_event_age) - 1
    # At the edge of a window, pairs that began before it look new.
    reach = int(min(silent + HISTORY_DAYS + 1, (window_days or 10**9) - 1))
    counted = dict(map(tuple, dataset.pairs.groupBy(F.ceil(F.least("age", F.lit(reach + 1.0)))).count().collect()))
    # The log's first day may be only a part of one.
    history = [counted.get(day, 0) for day in range(silent + 2, min(max(counted), reach + 1))]
    if not history:
        return
    longest_silence = max((len(list(days)) for active, days in groupby(history, bool) if not active), default=0)
    since_last = (
        (dataset.cut - last["events_before"].timestamp() * 10**6) / MICROS_A_DAY if last["events_before"] else 0
    )
    low, today = sorted(history)[len(history) // 10], counted.get(1, 0)
    is_stale = 0 < since_last < dataset.last_event_age
    if is_stale and not gates.new_events:
        return
    if is_stale and silent > 2 * longest_silence and silent * sum(history) / len(history) >= NOISE:
        yield (
            f"gates.new_events: the log has no event since run {last['run_id']}. "
            f"Its last is {dataset.last_event_age:.1f} days old. Is the input still being written?"
        )
    elif today < (1 - gates.max_volume_drop) * low and low - today > NOISE * low**0.5:
        yield (
            f"gates.max_volume_drop: the last day has {today:,} new pairs, and a quiet one has {low:,}. "
            "Is a partition late?"
        )


def check_quality(found: Mapping[str, float], is_warm: bool, records: list[Record], gates: Gates) -> Iterator[str]:
    """Each figure against the newest of the records that has it."""
    # A warm night validates a factor model on new pairs alone, which is another test than a cold one's.
    alike = [record for record in records if bool(record["starting_model"]) == is_warm]
    for figure, cases, comparable in (("blend_ndcg@10", "blend_lists", records), ("ndcg@100", "validated", alike)):
        last = next((record for record in comparable if cases in dict(record["validation"])), None)
        if last is None or cases not in found:
            continue
        earlier = dict(last["validation"])
        # A figure from 0 to 1 varies by no more than this.
        error = (earlier[figure] * (1 / found[cases] + 1 / earlier[cases])) ** 0.5
        if found[figure] < min((1 - gates.max_quality_drop) * earlier[figure], earlier[figure] - NOISE * error):
            yield (
                f"gates.max_quality_drop: validation {figure} is {found[figure]:.4f}, and was {earlier[figure]:.4f} "
                f"in run {last['run_id']}. Check the input{', or try train.warm_start = false' * is_warm}."
            )


def measure_lists(lists: DataFrame) -> dict[str, int]:
    broken = F.col("score").isNull() | F.isnan("score") | (F.abs("score") == float("inf"))
    found = lists.agg(
        F.count("*").alias("list_rows"),
        F.count_if(F.col("rank") == 1).alias("lists"),
        F.count_if(broken).alias("broken"),
    )
    return found.collect()[0].asDict()


def check_lists(found: Mapping[str, int], top_n: int, last: Record, gates: Gates) -> Iterator[str]:
    if found["broken"]:
        yield f"{found['broken']:,} scores are not finite. Lower train.learning_rate."
    if not found["lists"]:
        yield "No user has a list. Check the rules, the items table and recommend.max_age_days."
    elif last.get("lists"):
        length, earlier = found["list_rows"] / found["lists"], min(last["list_rows"] / last["lists"], top_n)
        if length < (1 - gates.max_length_drop) * earlier:
            yield (
                f"gates.max_length_drop: a list has {length:.1f} items on average, and had {earlier:.1f} in run "
                f"{last['run_id']}. Check the rules and the items table."
            )
