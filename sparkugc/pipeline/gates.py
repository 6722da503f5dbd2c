"""The checks between a run and its publication. Each yields what is wrong, in a line for whoever is on call."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import groupby
from math import ceil
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import MAX_TOP_N, Gates, Settings
from sparkugc.data.assembly import QUARTERS_A_DAY
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import MICROS_A_DAY
from sparkugc.data.reading.rule_sources import RULE_COLUMNS
from sparkugc.engine.blocks import Array
from sparkugc.engine.schemas import schema_of
from sparkugc.errors import GateError
from sparkugc.output.publication import Publication
from sparkugc.output.runs import RunRecord
from sparkugc.progress import log

Record = Mapping[str, Any]

# The days that show what is ordinary for the site. Its quietest tenth may have been outages.
HISTORY_DAYS = 28
# How many standard errors a fall must exceed, so that chance alone seldom stops a small site.
NOISE = 3
# Each source's count in `runs`, and what it counts.
SOURCE_SIZES = {
    "interactions": ("events", "events"),
    "items": ("listed_items", "items"),
    "items.audience": ("restricted_items", "items with one"),
    **{name: (name, "rows") for name in (*RULE_COLUMNS, "preferences")},
}
UNMATCHED = {
    "restricted_items": "input.items.audience is empty for every item",
    "matched_audiences": "input.memberships names none of the items' audiences",
    "known_members": "input.memberships names no known user_id",
}
# A few bans that end are no broken export.
FEWEST_LOST_ROWS = 5
# A site's own maintenance is shorter than a gap. A week shows the quiet weekdays.
SHORTEST_GAP_HOURS, FEWEST_DAYS_FOR_GAPS = 4, 7
# Many stretches of a day are tried, so each must be far beyond chance: this share of a quiet day's count, or less.
GAP_SHARE, FEWEST_IN_A_GAP = 0.05, 12


def enforce(faults: Iterable[str], force: bool) -> None:
    if not (found := list(faults)):
        return
    if not force:
        raise GateError(
            "\n".join([*found, "The last good run stays in place. If this is as it should be, add --force."])
        )
    for fault in found:
        log.warning("Overridden by --force: %s", fault)


def check_sources(sizes: Mapping[str, int], newest: Record, current: Record, gates: Gates) -> Iterator[str]:
    """`newest` is the last good run up to the date. The rules know no dates, so they go by the `current` run."""
    for source, (count, unit) in SOURCE_SIZES.items():
        last = current if source in RULE_COLUMNS else newest
        if (now := sizes.get(count)) is None or not (then := last.get(count)):
            continue
        if not now and source in RULE_COLUMNS:
            if gates.empty_rules:
                yield f"gates.empty_rules: input.{source} is empty. It had {then:,} rows in run {last['run_id']}."
        elif _has_shrunk(now, then, gates):
            yield (
                f"gates.max_rows_drop: input.{source} has {now:,} {unit}, and had {then:,} in run {last['run_id']}. "
                "Is its export whole?"
            )
    # A rollback's record, or an earlier release's, may lack a count. Only a 0 there says that it was accepted.
    for count, fault in UNMATCHED.items() if current.get("memberships") is not None else ():
        if sizes.get(count) == 0 != current.get(count) and gates.empty_rules:
            yield f"gates.empty_rules: {fault}, unlike in run {current['run_id']}."


def as_accepted(night: Record, served: Record, gates: Gates) -> Record:
    """The night's record, with the sizes to which `--force` has let a source shrink since."""
    counts = (count for count, _ in SOURCE_SIZES.values() if served.get(count) is not None)
    return {**served, **night} | {
        each: served[each] for each in counts if _has_shrunk(served[each], night.get(each) or 0, gates)
    }


def check_new_events(record: RunRecord, earlier: Record, of_model: Mapping[str, int], gates: Gates) -> Iterator[str]:
    """Those since the model's cut, against an earlier refresh's. Beside the condensed log their loss would not show."""
    now, then = (counts["events"] - of_model["events"] for counts in (record.counts, earlier))
    if record.events_before >= earlier["events_before"] and _has_shrunk(max(now, 0), then, gates):
        yield (
            f"gates.max_rows_drop: input.interactions has {max(now, 0):,} events since the night, and had {then:,} in "
            f"run {earlier['run_id']}. Is its export whole?"
        )


def _has_shrunk(now: int, then: int, gates: Gates) -> bool:
    return now < (1 - gates.max_rows_drop) * then and then - now >= FEWEST_LOST_ROWS


def check_volume(dataset: Dataset, last: Record, settings: Settings) -> Iterator[str]:
    """`last` is the last good run of an earlier date."""
    gates = settings.gates
    if not last:
        return
    if dataset.log.cut is None:
        if dataset.counts["events"] < (1 - gates.max_volume_drop) * last["events"]:
            yield (
                f"gates.max_volume_drop: the log has {dataset.counts['events']:,} events, "
                f"and had {last['events']:,} in run {last['run_id']}."
            )
        return
    silent = ceil(dataset.last_event_age) - 1
    # At the edge of a window, pairs that began before it look new.
    reach = max(int(min(silent + HISTORY_DAYS + 1, (settings.train.window_days or 10**9) - 1)), 0)
    hourly = _new_pairs_by_hour(dataset, reach + 1, settings.timezone)
    # The oldest day that has any may be only a part of one.
    usual_hours = hourly[silent + 1 : np.flatnonzero(hourly.any(axis=1))[-1]]
    history = usual_hours.sum(axis=1).tolist()
    if not history:
        return
    longest_silence = max((len(list(days)) for active, days in groupby(history, bool) if not active), default=0)
    since_last = (
        (dataset.log.cut - last["events_before"].timestamp() * 10**6) / MICROS_A_DAY if last["events_before"] else 0
    )
    low, today = _quiet(np.array(history)), hourly[0].sum()
    is_stale = 0 < since_last < dataset.last_event_age
    if is_stale and not gates.new_events:
        return
    if is_stale and silent > 2 * longest_silence and silent * sum(history) / len(history) >= NOISE**2:
        yield (
            f"gates.new_events: the log has no event since run {last['run_id']}. "
            f"Its last is {dataset.last_event_age:.1f} days old. Is the input still being written?"
        )
    elif today < (1 - gates.max_volume_drop) * low and low - today > NOISE * low**0.5:
        yield (
            f"gates.max_volume_drop: the last day has {today:,} new pairs, and a quiet one has {low:,}. "
            "Is a partition late?"
        )
    elif gates.max_volume_drop < 1 and (gap := longest_gap(hourly[0], usual_hours, _export_lag(last))):
        yield (
            f"gates.max_volume_drop: from {gap.start:02}:00 to {gap.stop:02}:00 the last day has "
            f"{hourly[0, gap].sum():,} new pairs, and a quiet one has {_quiet(usual_hours[:, gap].sum(axis=1)):,}. "
            "Did the export of the events stop?"
        )


def longest_gap(today: Array, history: Array, lag_hours: int) -> slice | None:
    """Hours of the day in which the site is always busy, and today nearly silent. `history` has a row for each day."""
    if len(history) < FEWEST_DAYS_FOR_GAPS:
        return None
    is_busy, end = np.median(history, axis=0) > 0, 24 - lag_hours
    for length in range(end, SHORTEST_GAP_HOURS - 1, -1):
        for hours in (slice(start, start + length) for start in range(end - length + 1)):
            low = _quiet(history[:, hours].sum(axis=1))
            if is_busy[hours].mean() > 0.5 and low >= FEWEST_IN_A_GAP and today[hours].sum() <= GAP_SHARE * low:
                return hours
    return None


def _quiet(counts: Array) -> int:
    return int(np.sort(counts)[len(counts) // 10])


def _export_lag(last: Record) -> int:
    """The hours that the last run lacked too, as where the log is exported each evening. Any, if it does not say."""
    if not last.get("last_event_at"):
        return 24
    lag = last["events_before"] - last["last_event_at"]
    return lag // timedelta(hours=1) if lag < timedelta(days=1) else 0


def _new_pairs_by_hour(dataset: Dataset, days: int, timezone: str) -> Array:
    """A row for each day from the last one back, by the site's own clock. The last row also has all earlier days."""

    def on_clock(quarters_back: int) -> datetime:
        assert dataset.log.cut is not None
        cut = datetime.fromtimestamp(dataset.log.cut // 10**6, UTC)
        return (
            (cut - quarters_back * timedelta(days=1) / QUARTERS_A_DAY)
            .astimezone(ZoneInfo(timezone))
            .replace(tzinfo=None)
        )

    counts = np.zeros(24 * days, np.int64)
    for quarters_back, count in dataset.new_pairs.items():
        # A placeholder for an unknown time may lie before the year 1.
        hours_back = ceil(
            (on_clock(0) - on_clock(min(quarters_back, (days + 1) * QUARTERS_A_DAY))) / timedelta(hours=1)
        )
        counts[min(max(hours_back, 1), len(counts)) - 1] += count
    return counts.reshape(days, 24)[:, ::-1]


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


def check_written_lists(
    publication: Publication, record: RunRecord, last: Record, gates: Gates, top_n: int = MAX_TOP_N
) -> Iterator[str]:
    """Also enters their counts in the run's record."""
    # Finding out the schema would take a job of its own.
    columns = schema_of("rank int, score float")
    found = measure_lists(publication.storage.read_table(publication.run.folder("recommendations"), schema=columns))
    record.counts = record.counts | found
    return check_lists(found, top_n, last, gates)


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
