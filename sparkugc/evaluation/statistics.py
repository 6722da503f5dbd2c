"""Confidence intervals and Tukey's test, over a pandas table of the repeats' measurements."""

from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

CONFIDENCE = 0.95
SIGNIFICANCE = 0.01
CONTENDER = ["model", "dimensions"]


def widening(repeats: Any, overlap: float) -> Any:
    """By how much a standard error over repeats must grow, because they share test pairs.

    What they share does not show in their spread. This is Nadeau and Bengio's correction.
    """
    return np.sqrt(1 + repeats * overlap / (1 - overlap))


def summarise(measured: pd.DataFrame, overlap: float) -> pd.DataFrame:
    """mean, low, high and repeats. The interval is Student's: over the repeats, or over the users of a single one."""
    groups = measured.groupby([*CONTENDER, "slice", "metric"], dropna=False, sort=False)
    summary = groups.agg(
        mean=("value", "mean"), repeats=("value", "size"), spread=("value", "sem"),
        users=("users", "mean"), error=("error", "first"),
    ).reset_index()  # fmt: skip
    # Repeats that all test the same pairs are as good as one.
    several = (summary.repeats > 1) & (overlap < 1)
    summary["spread"] *= widening(summary.repeats, overlap % 1)
    freedom = np.where(several, summary.repeats, summary.users) - 1
    reach = stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * np.where(several, summary.spread, summary.error)
    summary = summary.assign(low=summary["mean"] - reach, high=summary["mean"] + reach)
    return summary.drop(columns=["spread", "error"])


def tukey(values: pd.DataFrame, overlap: float) -> pd.DataFrame:
    """Every pair of columns, with one row of `values` for each repeat.

    All models meet the same splits, so a split is a block: what makes it easy or hard for all of
    them does not count as noise. The intervals hold together, at 1 - SIGNIFICANCE.
    """
    repeats, models = values.shape
    columns = ["first", "second", "difference", "low", "high", "p_value"]
    if repeats < 2 or models < 2 or overlap >= 1:
        return pd.DataFrame(columns=columns)
    table = values.to_numpy(float)
    means = table.mean(axis=0)
    residuals = table - means - table.mean(axis=1, keepdims=True) + table.mean()
    freedom = (repeats - 1) * (models - 1)
    error = max(np.sqrt(np.sum(residuals**2) / freedom / repeats) * widening(repeats, overlap), 1e-12)
    first, second = np.array(list(combinations(range(models), 2))).T
    differences = means[first] - means[second]
    ranges = stats.studentized_range(models, freedom)
    reach = _critical_range(models, freedom) * error
    found = [
        first,
        second,
        differences,
        differences - reach,
        differences + reach,
        ranges.sf(np.abs(differences) / error),
    ]
    return pd.DataFrame(dict(zip(columns, found, strict=True)))


def compare(measured: pd.DataFrame, metrics: list[str], overlap: float) -> pd.DataFrame:
    """Tukey's test among all contenders, over all users, for each of these metrics."""
    names = measured.drop_duplicates("contender").set_index("contender")[CONTENDER]
    found = []
    for metric in metrics:
        overall = measured[(measured.slice == "all") & (measured.metric == metric)]
        values = overall.pivot_table("value", "repeat", "contender")
        found += [
            (metric, *names.loc[values.columns[first]], *names.loc[values.columns[second]], *figures)
            for first, second, *figures in tukey(values, overlap).itertuples(index=False)
        ]
    columns = ["metric", *CONTENDER, "other_model", "other_dimensions", "difference", "low", "high", "p_value"]
    return pd.DataFrame(found, columns=columns).astype({"dimensions": "Int32", "other_dimensions": "Int32"})


@cache
def _critical_range(models: int, freedom: int) -> float:
    return float(stats.studentized_range.isf(SIGNIFICANCE, models, freedom))
