"""Coverage w(u): minus the KL divergence between the site's consumption and one user's."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset

# Both sums stay below 64, so this scale fits a long.
FIXED_POINT = float(2**56)


def coverage(dataset: Dataset, popularity: DataFrame) -> DataFrame:
    """user, coverage: Σ p(d) ln(1 + 2 n_ud) - ln(|D| + 2 N_u) + entropy(p), for consumers."""
    consumed_items, events = popularity.agg(F.count("*"), F.sum("events")).collect()[0]
    shares = popularity.select("item", (F.col("events") / events).alias("share"))
    entropy = shares.agg(_exact_sum(-F.col("share") * F.log("share"))).collect()[0][0]
    overlap = _exact_sum(F.col("share") * F.log1p(2 * F.col("events")))
    return (
        dataset.pairs.join(dataset.per_item(shares), "item", "inner")
        .groupBy("user")
        .agg((overlap - F.log(consumed_items + 2 * F.sum("events")) + entropy).alias("coverage"))
    )


def _exact_sum(term: Column) -> Column:
    """A sum of floats depends on row order, which would then decide ties at the panel's edge."""
    return F.sum((term * FIXED_POINT).cast("long")) / FIXED_POINT
