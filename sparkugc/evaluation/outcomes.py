"""The table `outcomes`: what users did with the lists that were served, by day. docs/outcomes.md defines it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import partial
from math import hypot
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.data.log import Partition
from sparkugc.data.reading.inputs import ImpressionReader
from sparkugc.engine.blocks import Array, Arrays, Block, message, of_kind, read_message, select_rows
from sparkugc.engine.discounts import discount
from sparkugc.engine.ids import places_among
from sparkugc.engine.serialization import from_column
from sparkugc.evaluation.grades import CUTOFF, Window, age_at
from sparkugc.evaluation.metrics import SLICE_BOUNDS, SLICE_RANGES
from sparkugc.retrieval.control import CONTROL, control_fractions

HITS, NDCG, CREATORS = (f"{name}@{CUTOFF}" for name in ("hit", "ndcg", "creator_coverage"))
EVENTS, EFFECT, CLICKS = "events_per_user", "events_per_user_effect", "click_rate"
SCHEMA = pa.schema(
    {"served_date": pa.date32()}
    | dict.fromkeys(("list", "slice", "metric"), pa.string())
    | {"value": pa.float64(), "error": pa.float64(), "users": pa.int64()}
)
# A pair's time is rounded, and a click may be logged with the same time as its impression.
CLICK_LEEWAY_MICROS = 10**6


class Estimate(NamedTuple):
    value: float
    error: float | None
    users: int


@dataclass(frozen=True)
class Sums:
    """Over users, of each one's y and x. They add up across partitions, and give Σy / Σx with its standard error."""

    moments: Array  # users, Σy, Σx, Σy², Σxy, Σx²

    @staticmethod
    def of(y: Array, x: Array) -> list[float]:
        return [len(y), *(float(each.sum()) for each in (y, x, y * y, x * y, x * x))]

    def estimate(self) -> Estimate:
        users, y, x, yy, xy, xx = self.moments.tolist()
        ratio = y / x
        squares = max(yy - 2 * ratio * xy + ratio**2 * xx, 0)
        return Estimate(ratio, (squares * users / (users - 1)) ** 0.5 / x if users > 1 else None, int(users))


def clicks_by_user(dataset: Dataset, window: Window, events: DataFrame, read: ImpressionReader) -> DataFrame:
    """For each day, the distinct items that a user was `shown`, and those of them that they then `clicked`."""
    assert dataset.log.cut is not None
    time, keys = F.col("time"), ["user_id", "item_id", "served_date"]
    shown = dataset.typed(read(window.start).where(F.col("bad_row").isNull() & (time < dataset.log.cut)))
    shown = shown.withColumn("served_date", F.timestamp_micros(time).cast("date").cast("string")).dropna(subset=keys)
    shown = shown.groupBy(*keys).agg(F.min(time).alias("shown_at")).join(events, keys, "left")
    clicked = F.count_if(time + CLICK_LEEWAY_MICROS >= F.col("shown_at"))
    return shown.groupBy("user_id", "served_date").agg(F.count("*").alias("shown"), clicked.alias("clicked"))


def outcomes(
    dataset: Dataset, window: Window, events: DataFrame, grades: DataFrame, clicks: DataFrame | None
) -> pa.Table:
    """A refresh cannot tell every repeat from a first interaction, so only the grades of these `events` count."""
    graded = grades.join(events, ["run_id", "user_id", "item_id"], "left_semi")
    graded = graded.select("user_id", "served_date", "rank", "fallback_rank").fillna(
        CUTOFF + 1, ["rank", "fallback_rank"]
    )
    inputs = dataset.log.only("users", "pairs", "works") + dataset.addressed(graded, "user", "graded")
    inputs += dataset.addressed(clicks, "user", "clicks") if clicks is not None else inputs.only()
    summed = dataset.log.keep("outcomes", partial(_sum_up, window), inputs)

    moments: dict[tuple[str, ...], Array] = defaultdict(lambda: np.zeros(6))
    for report in of_kind(summed.reports, "sums"):
        for *key, values in read_message(report):
            moments[tuple(key)] += values
    found = {key: Sums(values).estimate() for key, values in moments.items()}
    found |= dict(_effects(found))
    creators = summed.totals("creators")
    for day, name, shown in grades.groupBy("served_date", "list").agg(F.count_distinct("creator_id")).collect():
        if (graded_on := found.get((day, name, "all", HITS))) and creators[day]:
            found[day, name, "all", CREATORS] = Estimate(min(shown / creators[day], 1), None, graded_on.users)
    rows = ((date.fromisoformat(day), *key, *estimate) for (day, *key), estimate in sorted(found.items()))
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def _effects(found: dict[tuple[str, ...], Estimate]) -> Iterator[tuple[tuple[str, ...], Estimate]]:
    for (day, name, group, metric), control in found.items():
        if (name, metric) == (CONTROL, EVENTS) and (others := found.get((day, "recommendations", group, metric))):
            error = None if control.error is None or others.error is None else hypot(control.error, others.error)
            effect = Estimate(others.value - control.value, error, others.users + control.users)
            yield (day, "recommendations", group, EFFECT), effect


def _sum_up(window: Window, partition: Partition) -> Iterator[Block]:
    log, ids, count = partition.log, partition["users"]["user_id"], partition.size("user")
    pairs, works, new = partition.ragged("pairs"), partition.ragged("works"), window.first_interactions(partition)
    has_control = any(period.control for period in window.periods)
    fractions = control_fractions(ids) if has_control else np.zeros(count)
    graded = _by_day(window, partition, "graded", "rank", "fallback_rank")
    clicks = _by_day(window, partition, "clicks", "shown", "clicked")
    found, creators, ones = [], {}, np.ones(count)

    def total(rows: Arrays, values: Array | None = None) -> Array:
        return np.bincount(rows["user"], values, count).astype(float)

    for number, (day, (start, end)) in enumerate(window.days.items()):
        served = [
            (period.control, since)
            for period, (since, until) in window.periods.items()
            if since < end and until > start
        ]
        if not served:
            continue
        # Whoever was in the control group for only a part of the day is in neither group.
        shares = [share for share, _ in served] + [0] * (served[0][1] > start)
        is_treated, is_control = fractions >= max(shares), fractions < min(shares)
        activity = np.searchsorted(SLICE_BOUNDS, pairs.total(pairs.columns["age"] > age_at(log, start)), "right") - 1
        has_posted = works.total(works.columns["age"] > age_at(log, end)) > 0
        # Idle users count too: whether someone comes at all is a part of the effect.
        is_known = has_posted | (pairs.total(pairs.columns["age"] > age_at(log, end)) > 0)
        creators[day] = np.count_nonzero(has_posted)
        today, shown, events = (select_rows(rows, rows["day"] == number) for rows in (graded, clicks, new))
        graded_events = total(today)

        # For each list and metric: the users who count, and their y and x.
        measures = {}
        for name, members, rank in (
            ("recommendations", is_treated, today["rank"]),
            ("fallback", is_treated, today["fallback_rank"]),
            (CONTROL, is_control, today["rank"]),
        ):
            for metric, gains in {HITS: rank <= CUTOFF, NDCG: discount(rank - 1, CUTOFF)}.items():
                means = total(today, gains) / np.maximum(graded_events, 1)
                measures[name, metric] = members & (graded_events > 0), means, ones
            if name != "fallback":
                measures[name, EVENTS] = members & is_known, total(events), ones
                items = total(shown, shown["shown"])
                measures[name, CLICKS] = members & (items > 0), total(shown, shown["clicked"]), items
        groups = {"all": ones > 0} | {f"activity:{span}": activity == place for place, span in enumerate(SLICE_RANGES)}
        for (name, metric), (members, y, x) in measures.items():
            for group, is_inside in groups.items():
                if (counted := members & is_inside).any():
                    found.append([day, name, group, metric, Sums.of(y[counted], x[counted])])
    yield message("sums", found, partition.number)
    yield partition.report("creators", **creators)


def _by_day(window: Window, partition: Partition, kind: str, *columns: str) -> Arrays:
    """Rows with their `user` and `day` as numbers. Those of a user whom the log lacks are left out."""
    if not partition.received(kind):
        return dict.fromkeys(("user", "day", *columns), np.empty(0, np.int64))
    given = partition[kind]
    rows = {name: from_column(given[name]) for name in columns}
    rows["user"] = places_among(given["user_id"], partition["users"]["user_id"])
    rows["day"] = places_among(given["served_date"], pa.array(list(window.days)))
    return select_rows(rows, rows["user"] >= 0)
