"""The panel's co-occurrence counts C_ij, and P_s(j|i) = C_ij / C_ii."""

from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from math import ceil

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import NaiveBayes
from sparkugc.data.dataset import Dataset
from sparkugc.engine.exchange import collect_blocks, exchange, gather, only, rows_of, table_schema
from sparkugc.engine.numbering import number_rows
from sparkugc.features.neighbours import count_neighbours, index_items

PAIRS_PER_TASK = 20_000_000
NEIGHBOURS_PER_TASK = 16_000_000
SCHEMA = table_schema(item="int", given_item="int", users="long", p_s="double")
TOTALS_SCHEMA = table_schema(item="int", consumers="long", panel_consumers="long", companions="long")


@dataclass(frozen=True)
class Cooccurrence:
    blocks: DataFrame  # the columns of `counts`, with item j in part j % parts
    parts: int
    # item, consumers, panel_consumers (C_ii), companions (M_i): for consumed items, before pruning
    totals: DataFrame
    sums: dict[str, int]  # neighbours: the rows of `counts`; and the sums of the last two columns of `totals`

    @property
    def counts(self) -> DataFrame:
        """item (j), given_item (i), users (C_ij), p_s: after pruning."""
        return rows_of(self.blocks, SCHEMA, self.parts)


def cooccurrence(
    dataset: Dataset, popularity: DataFrame, coverage: DataFrame | None, settings: NaiveBayes
) -> Cooccurrence:
    """Each task holds some items' consumers, and slices of the panel's histories stream past it.

    It counts one item at a time and keeps only the best, so unpruned pairs are never held or sent.
    `coverage` is None where the panel is everyone.
    """
    cluster = dataset.cluster
    panel = cluster.keep(_panel(dataset, coverage, settings))
    # An item's standing settles ties in pruning: more consumers first, and then by id.
    items, consumed = number_rows(
        cluster, popularity.select("item", "consumers"), "standing", F.desc("consumers"), "item"
    )
    limit = min(settings.with_neighbours().neighbours or consumed, consumed)
    unpruned = panel.agg(F.sum(F.col("others") * (F.col("others") + 1))).collect()[0][0] or 0
    room = min(unpruned, limit * consumed)
    parts = max(ceil(dataset.pair_count / PAIRS_PER_TASK), ceil(room / NEIGHBOURS_PER_TASK), dataset.useful_tasks)

    pairs = (
        dataset.pairs.join(dataset.per_user(panel), "user", "left")
        .join(dataset.per_item(items), "item", "inner")
        .select("item", "standing", "user", F.coalesce("others", F.lit(-1)).cast("int").alias("others"))
    )
    indexed = cluster.keep(gather(pairs, F.col("item") % parts, parts, partial(index_items, limit)))
    step = partial(count_neighbours, consumed)
    counted = cluster.keep(exchange(step, parts, only(indexed, "consumers"), streamed=[only(indexed, "histories")]))
    reports = collect_blocks(only(counted.union(indexed), "sums"))
    sums = {
        name: sum(int(report[name]) for report in reports if name in report.arrays)
        for name in ("neighbours", "panel_consumers", "companions")
    }
    totals = cluster.keep(rows_of(only(indexed, "totals"), TOTALS_SCHEMA, parts))
    return Cooccurrence(only(counted, "neighbours"), parts, totals, sums)


def _panel(dataset: Dataset, coverage: DataFrame | None, settings: NaiveBayes) -> DataFrame:
    """user, others: the panel, each with the length of their history less one."""
    users = dataset.pairs.groupBy("user").agg((F.count("*") - 1).alias("others"))
    if coverage is not None:
        ranked, consumers = number_rows(dataset.cluster, coverage, "place", F.desc("coverage"), "user")
        # In floats, 0.1 × 30 is a little over 3.
        size = ceil(Fraction(str(settings.panel)) * consumers)
        users = users.join(ranked.where(F.col("place") < size), "user", "left_semi")
    return users.where(F.col("others") < settings.max_history)
