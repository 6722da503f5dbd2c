"""The panel's co-occurrence counts C_ij, and P_s(j|i) = C_ij / C_ii."""

from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from math import ceil

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.cluster.exchange import gather, table_schema, tabulate
from sparkugc.cluster.numbering import number_rows
from sparkugc.config.schema import NaiveBayes
from sparkugc.dataset.dataset import Dataset
from sparkugc.features.counting.neighbours import count_neighbours, index_consumers, index_histories

PAIRS_PER_TASK = 20_000_000
NEIGHBOURS_PER_TASK = 16_000_000
SCHEMA = table_schema(item="int", standing="int", users="long")


@dataclass(frozen=True)
class Cooccurrence:
    counts: DataFrame  # item (j), given_item (i), users (C_ij), p_s: after pruning
    # item, consumers, panel_consumers (C_ii), companions (M_i): for consumed items, before pruning
    totals: DataFrame


def cooccurrence(
    dataset: Dataset, popularity: DataFrame, coverage: DataFrame | None, settings: NaiveBayes
) -> Cooccurrence:
    """Each task holds some items' consumers, and slices of the panel's histories stream past it.

    It counts one item at a time and keeps only the best, so unpruned pairs are never held or sent.
    `coverage` is None where the panel is everyone.
    """
    cluster = dataset.cluster
    panel = cluster.keep(_panel(dataset, coverage, settings))
    panel_pairs = dataset.pairs.join(dataset.per_user(panel), "user", "inner")
    in_panel = panel_pairs.groupBy("item").agg(
        F.count("*").alias("panel_consumers"), F.sum("others").alias("companions")
    )
    totals = popularity.select("item", "consumers").join(in_panel, "item", "left").fillna(0)
    # An item's standing settles ties in pruning: more consumers first, and then by id.
    totals, consumed_items = number_rows(cluster, totals, "standing", F.desc("consumers"), "item")

    limit = min(settings.neighbours or consumed_items, consumed_items)
    room = totals.agg(F.sum(F.least("companions", F.lit(limit)))).collect()[0][0]
    slices = ceil(dataset.pair_count / PAIRS_PER_TASK)
    parts = max(slices, ceil(room / NEIGHBOURS_PER_TASK), dataset.useful_tasks)
    ranked = panel_pairs.join(dataset.per_item(totals.select("item", "standing")), "item", "inner")
    # Dealing items out by standing gives every task its share of the popular ones.
    neighbours = tabulate(
        count_neighbours,
        SCHEMA,
        parts,
        gather(
            ranked.select("item", "standing", "user", "others"),
            F.col("standing") % parts,
            parts,
            partial(index_consumers, limit),
        ),
        streamed=[gather(ranked.select("standing", "user"), F.col("standing") % slices, slices, index_histories)],
    )
    given = totals.select("standing", F.col("item").alias("given_item"), "panel_consumers")
    counts = neighbours.join(dataset.per_item(given), "standing", "inner").select(
        "item", "given_item", "users", (F.col("users") / F.col("panel_consumers")).alias("p_s")
    )
    return Cooccurrence(counts, totals.drop("standing"))


def _panel(dataset: Dataset, coverage: DataFrame | None, settings: NaiveBayes) -> DataFrame:
    """user, others: the panel, each with the length of their history less one."""
    users = dataset.pairs.groupBy("user").agg((F.count("*") - 1).alias("others"))
    if coverage is not None:
        ranked, consumers = number_rows(dataset.cluster, coverage, "place", F.desc("coverage"), "user")
        # In floats, 0.1 × 30 is a little over 3.
        size = ceil(Fraction(str(settings.panel)) * consumers)
        users = users.join(ranked.where(F.col("place") < size), "user", "left_semi")
    return users.where(F.col("others") < settings.max_history)
