"""Confidence intervals and Tukey's test, over a pandas table of the repeats' measurements."""

from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from sparkugc.evaluation.metrics import upper_bound

CONFIDENCE = 0.95
SIGNIFICANCE = 0.01
VARIANT_KEY = ["model", "dimensions"]
TEST_COUNTS = ["test_users", "test_pairs"]
# Most users score 0, so a mean over fewer is far from normal, and a test that assumes so misleads.
FEWEST_TEST_USERS = 30
# A smaller standard error is the rounding of equal values.
LEAST_ERROR = 1e-12


def widening(repeats: Any, overlap: float) -> Any:
    """By how much a standard error over repeats must grow, because they share test pairs.

    What they share does not show in their spread. This is Nadeau and Bengio's correction.
    """
    return np.sqrt(1 + repeats * overlap / (1 - overlap))


def summarise(measured: pd.DataFrame, overlap: float, tested: pd.DataFrame) -> pd.DataFrame:
    """mean, low, high, repeats and the test counts, which `tested` has for each slice over all repeats.

    The interval is Student's: over the repeats, or over the users of a single one. A mean over few users, or
    without any spread, is given at least Wilson's interval, which needs no estimate of the spread.
    """
    groups = measured.groupby([*VARIANT_KEY, "slice", "metric"], dropna=False, sort=False)
    summary = groups.agg(
        mean=("value", "mean"), repeats=("value", "size"), spread=("value", "sem"),
        users=("users", "mean"), error=("error", "first"), tested_slice=("tested_slice", "first"),
    ).reset_index().join(tested, "tested_slice")  # fmt: skip
    # Repeats that all test the same pairs are as good as one.
    several = (summary.repeats > 1) & (overlap < 1)
    summary["spread"] *= widening(summary.repeats, overlap % 1)
    freedom = np.where(several, summary.repeats, summary.users) - 1
    error = summary.spread.where(several, summary.error)
    has_spread = error > LEAST_ERROR
    reach = stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * error.where(has_spread)
    is_doubtful = summary.users.notna() & ((summary.test_users < FEWEST_TEST_USERS) | ~has_spread)
    most = summary.metric.map(upper_bound)
    # Rounding can take a perfect score, or an end of its interval, just past the bound.
    mean = summary["mean"].clip(upper=most)
    low, high = _wilson(mean.where(is_doubtful), summary.test_users)
    return summary.assign(
        mean=mean, low=np.fmin(mean - reach, low).clip(0, mean), high=np.fmax(mean + reach, high).clip(mean, most)
    ).drop(columns=["spread", "error", "tested_slice"])


def _wilson(mean: pd.Series, users: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Values from 0 to 1 vary the most when each is 0 or 1, so a proportion's interval is wide enough for any."""
    pull = stats.norm.ppf((1 + CONFIDENCE) / 2) ** 2 / users
    centre, reach = mean + pull / 2, np.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)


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
    error = np.sqrt(np.sum(residuals**2) / freedom / repeats) * widening(repeats, overlap)
    first, second = np.array(list(combinations(range(models), 2))).T
    differences = means[first] - means[second]
    if error > LEAST_ERROR:
        reach = _critical_range(models, freedom) * error
        p_values = stats.studentized_range(models, freedom).sf(np.abs(differences) / error)
    else:
        # Without any noise to hold it against, a difference can be neither bounded nor tested.
        reach, p_values = np.nan, np.where(np.abs(differences) > LEAST_ERROR, np.nan, 1)
    found = [first, second, differences, differences - reach, differences + reach, p_values]
    return pd.DataFrame(dict(zip(columns, found, strict=True)))


def compare(measured: pd.DataFrame, metrics: list[str], overlap: float, tested: pd.DataFrame) -> pd.DataFrame:
    """Tukey's test among all variants, over all users, for each of these metrics. Too few users get no test."""
    names = measured.drop_duplicates("variant").set_index("variant")[VARIANT_KEY]
    found = []
    for metric in metrics:
        overall = measured[(measured.slice == "all") & (measured.metric == metric)]
        values = overall.pivot_table("value", "repeat", "variant")
        found += [
            (metric, *names.loc[values.columns[first]], *names.loc[values.columns[second]], *figures)
            for first, second, *figures in tukey(values, overlap).itertuples(index=False)
        ]
    columns = ["metric", *VARIANT_KEY, "other_model", "other_dimensions", "difference", "low", "high", "p_value"]
    pairs = pd.DataFrame(found, columns=columns).astype({"dimensions": "Int32", "other_dimensions": "Int32"})
    # These metrics all run from 0 to 1.
    pairs[["low", "high"]] = pairs[["low", "high"]].clip(-1, 1)
    if tested.test_users["all"] < FEWEST_TEST_USERS:
        pairs[["low", "high", "p_value"]] = np.nan
    return pairs.assign(repeats=measured.repeat.nunique(), **tested.loc["all"])


@cache
def _critical_range(models: int, freedom: int) -> float:
    return float(stats.studentized_range.isf(SIGNIFICANCE, models, freedom))
