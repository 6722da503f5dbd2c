"""From ranks to metrics, for all users and by slice. docs/evaluation.md defines each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.engine.blocks import NO_CREATOR, Array
from sparkugc.engine.discounts import discount, ideal_dcg

# Fixed bounds, so that a slice means the same in every split and on every site.
SLICE_BOUNDS = (0, 1, 5, 20, 100)
SLICE_RANGES = ("0", "1-4", "5-19", "20-99", "100+")
SLICES = ("all", *(f"{kind}:{span}" for kind in ("activity", "popularity") for span in SLICE_RANGES))


class Measurement(NamedTuple):
    variant: int
    slice: str
    metric: str
    value: float
    # Of a mean over users: how many, and its standard error.
    users: int | None = None
    error: float | None = None


def upper_bound(metric: str) -> float:
    """No metric is below 0."""
    return inf if metric.startswith("novelty") else 1


def tested_slice(name: str, is_mean_over_users: bool) -> str:
    """The slice whose test users a figure rests on. Shown items of any popularity come from all users' lists."""
    return name if is_mean_over_users or name.startswith("activity") else "all"


class Meter:
    """Measures ranks, rows of variant, user, item, rank and auc, against one split's training part."""

    def __init__(self, dataset: Dataset, cutoffs: Sequence[int]) -> None:
        self.dataset, self.cutoffs, keep = dataset, cutoffs, dataset.frames.keep
        self.activity = keep(dataset.pairs.groupBy("user").agg(F.count("*").alias("activity")))
        consumers = dataset.per_item(dataset.pairs.groupBy("item").agg(F.count("*").alias("popularity")))
        self.items = keep(
            dataset.items.where("shown").select("item", "creator").join(consumers, "item", "left").fillna(0)
        )
        self.consumers = self.activity.count()

    def accuracy(self, ranks: DataFrame) -> list[Measurement]:
        """Means over the users who have a test pair in the slice."""
        group, tests = ["variant", "slice", "user"], ranks.where(~F.isnan("auc"))
        by_user = self._sliced(tests).groupBy(*group).agg(F.count("*").alias("relevant"), F.avg("auc").alias("auc"))
        # Few test pairs are in a list, and only those add to any sum but AUC's.
        hits = self._sliced(tests.where(F.col("rank") > 0))
        hits = hits.withColumn("hit_number", F.row_number().over(Window.partitionBy(*group).orderBy("rank")))
        sums = {
            (name, k): F.sum(F.when(F.col("rank") <= k, term).otherwise(0))
            for k in self.cutoffs
            for name, term in self._terms()
        }
        hits = hits.groupBy(*group).agg(*(value.alias(f"{name}_{k}") for (name, k), value in sums.items()))

        relevant, metrics = F.col("relevant"), {"auc": F.col("auc")}
        for k in self.cutoffs:
            count, gain, precisions, first = (F.coalesce(f"{name}_{k}", F.lit(0)) for name, _ in self._terms())
            metrics |= {
                f"precision@{k}": count / k,
                f"recall@{k}": count / relevant,
                f"ndcg@{k}": gain / _array(ideal_dcg(np.arange(k) + 1, k))[F.least(relevant, F.lit(k)) - 1],
                f"map@{k}": precisions / relevant,
                f"mrr@{k}": first,
                f"hit_rate@{k}": F.least(count, F.lit(1)),
            }
        figures = (F.array(F.avg(value), F.stddev(value) / F.sqrt(F.count("*"))) for value in metrics.values())
        means = by_user.join(hits, group, "left").groupBy("variant", "slice").agg(F.count("*"), *figures)
        return [
            Measurement(variant, name, metric, mean, users, error)
            for variant, name, users, *found in means.collect()
            for metric, (mean, error) in zip(metrics, found, strict=True)
        ]

    def _terms(self) -> list[tuple[str, Column]]:
        """What each hit adds to its user's sums."""
        rank, number, longest = F.col("rank"), F.col("hit_number"), max(self.cutoffs)
        return [
            ("count", F.lit(1)),
            ("gain", _array(discount(np.arange(longest), longest))[rank - 1]),
            ("precisions", number / rank),
            ("first", (number == 1).cast("int") / rank),
        ]

    def exposure(self, ranks: DataFrame) -> list[Measurement]:
        """What the tested users' lists show, against all listed items and their creators."""
        # Summed before each row is repeated for its three slices.
        listed = self._with_activity(ranks.where(F.col("rank") > 0)).groupBy("variant", "item", "activity")
        shown = listed.agg(*(F.count_if(F.col("rank") <= k).alias(f"top_{k}") for k in self.cutoffs))
        times = F.create_map(*(part for k in self.cutoffs for part in (F.lit(k), F.sum(f"top_{k}"))))
        by_item = (
            self._in_slices(shown)
            .groupBy("variant", "slice", "item", "creator", "popularity")
            .agg(times.alias("times"))
        )
        by_item = by_item.select("*", F.explode("times").alias("k", "shown")).where("shown > 0")
        group = ["variant", "slice", "k"]
        surprise = -F.log2((F.col("popularity") + 1) / (self.consumers + 1))
        by_creator = by_item.groupBy(*group, "creator").agg(
            F.sum("shown").alias("shown"),
            F.count("*").alias("items"),
            F.sum(surprise * F.col("shown")).alias("surprise"),
        )
        # Creators with the same exposure share a row, which leaves few rows however many creators there are.
        histogram = by_creator.groupBy(*group, (F.col("creator") != NO_CREATOR).alias("is_creator"), "shown").agg(
            F.count("*").alias("creators"), F.sum("items").alias("items"), F.sum("surprise").alias("surprise")
        )
        groups = defaultdict(list)
        for row in sorted(histogram.collect()):
            groups[row[:3]].append(row)
        catalogue = self._catalogue()
        return [
            Measurement(variant, name, f"{metric}@{k}", value)
            for (variant, name, k), rows in groups.items()
            for metric, value in _exposure_metrics(rows, *catalogue.get(name, catalogue["all"]))
        ]

    def tested_users(self, truth: DataFrame) -> DataFrame:
        """slice, user_id, pairs. By id, since each day's split numbers the users anew."""
        return self.dataset.with_ids(self._sliced(truth).groupBy("slice", "user").agg(F.count("*").alias("pairs")))

    def _sliced(self, ranks: DataFrame) -> DataFrame:
        return self._in_slices(self._with_activity(ranks))

    def _with_activity(self, ranks: DataFrame) -> DataFrame:
        """As the name of its slice."""
        return ranks.join(self.dataset.per_user(self.activity), "user", "left").withColumn(
            "activity", _slice("activity")
        )

    def _in_slices(self, rows: DataFrame) -> DataFrame:
        described = rows.join(self.dataset.per_item(self.items), "item", "inner")
        return described.withColumn("slice", F.explode(F.array(F.lit("all"), "activity", _slice("popularity"))))

    def _catalogue(self) -> dict[str, tuple[int, int]]:
        """The listed items and their creators: in all, and in each slice by popularity."""
        sliced = self.items.withColumn("slice", F.explode(F.array(F.lit("all"), _slice("popularity"))))
        creators = F.count_distinct(F.when(F.col("creator") != NO_CREATOR, F.col("creator")))
        return {
            name: (items, made_by)
            for name, items, made_by in sliced.groupBy("slice").agg(F.count("*"), creators).collect()
        }


def _array(values: Array) -> Column:
    """As one literal, however long it is."""
    return F.from_json(F.lit(str(values.tolist())), "array<double>")


def _slice(kind: str) -> Column:
    name = F.lit(f"{kind}:{SLICE_RANGES[0]}")
    for bound, span in zip(SLICE_BOUNDS[1:], SLICE_RANGES[1:], strict=True):
        name = F.when(F.col(kind) >= bound, f"{kind}:{span}").otherwise(name)
    return name


def _exposure_metrics(rows: list[Row], items: int, creators: int) -> Iterator[tuple[str, float]]:
    """`rows` are by rising exposure."""
    yield "catalogue_coverage", sum(row["items"] for row in rows) / items
    yield "novelty", sum(row.surprise for row in rows) / sum(row.shown * row.creators for row in rows)
    if not creators:
        return
    rows = [row for row in rows if row.is_creator]
    exposed = sum(row.creators for row in rows)
    yield "creator_coverage", exposed / creators
    below, differences = creators - exposed, 0
    for row in rows:
        above = creators - below - row.creators
        differences += row.shown * row.creators * (below - above)
        below += row.creators
    if rows:
        yield "creator_gini", differences / (creators * sum(row.shown * row.creators for row in rows))
