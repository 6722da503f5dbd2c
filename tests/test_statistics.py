import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sparkugc.evaluation.statistics import compare, summarise, tukey


def measurements(rows, metric="auc"):
    """Rows of model, value, users and error, in the order of the repeats."""
    table = pd.DataFrame(rows, columns=["model", "value", "users", "error"]).astype({"users": float, "error": float})
    numbers = {"variant": table.groupby("model").ngroup(), "repeat": table.groupby("model").cumcount()}
    return table.assign(dimensions=8, slice="all", tested_slice="all", metric=metric, **numbers)


def counts(users):
    return pd.DataFrame({"test_users": users, "test_pairs": 2 * users}, index=["all"])


def test_tukeys_test_of_two_models_is_the_paired_t_test():
    rng = np.random.default_rng(0)
    values = pd.DataFrame(rng.normal(size=(6, 1)) * 10 + rng.normal(size=(6, 2)) + [1, 0])
    (row,) = tukey(values, 0).itertuples()
    paired = stats.ttest_rel(values[0], values[1])
    assert (row.p_value, row.low, row.high) == pytest.approx(
        (paired.pvalue, *paired.confidence_interval(0.99)), rel=1e-4
    )


def test_tukeys_test_uses_the_residuals_of_a_fit_of_models_and_splits():
    values = np.random.default_rng(1).normal(size=(5, 4)) + np.arange(4)
    design = np.hstack([np.repeat(np.eye(5), 4, axis=0), np.tile(np.eye(4), (5, 1))[:, 1:]])
    error = np.sqrt(np.linalg.lstsq(design, values.ravel())[1][0] / 12 / 5)
    found = tukey(pd.DataFrame(values), 0)
    assert len(found) == 6
    for row in found.itertuples():
        difference = values[:, row.first].mean() - values[:, row.second].mean()
        assert row.p_value == pytest.approx(stats.studentized_range.sf(abs(difference) / error, 4, 12))
        # 5.50 is the tabulated 1% point for 4 means and 12 degrees of freedom.
        assert row.high - difference == pytest.approx(5.50 * error, rel=0.002)


def test_identical_models_do_not_differ_and_one_repeat_gives_no_test():
    assert list(tukey(pd.DataFrame([[0.1, 0.1], [0.3, 0.3]]), 0).p_value) == [1]
    assert tukey(pd.DataFrame([[0.1, 0.2]]), 0).empty


def test_intervals_are_over_repeats_or_else_over_users():
    values = [0.5, 0.6, 0.45]
    rows = [("several", value, 50, 0.5) for value in values] + [("single", 0.3, 50, 0.01)]
    several, single = summarise(measurements(rows), 0, counts(50)).itertuples()
    assert (several.low, several.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert (single.low, single.high) == pytest.approx(stats.t.interval(0.95, 49, 0.3, 0.01))


def test_intervals_hold_their_level_although_repeats_share_test_pairs():
    rng = np.random.default_rng(0)
    rows = []
    for world in range(1000):
        pool = rng.normal(0.5, 0.1, size=50)
        rows += [(world, rng.choice(pool, 20, replace=False).mean(), 20, 1) for _ in range(5)]
    summary = summarise(measurements(rows), 20 / 50, counts(50))
    assert np.mean((summary.low < 0.5) & (summary.high > 0.5)) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(
    ("values", "users", "error"), [([1], 1, None), ([0], 500, 0), ([0.1] * 3, 500, 0.01), ([0.5, 0.501], 4, 0.01)]
)
def test_few_users_or_equal_values_get_the_interval_of_a_proportion(values, users, error):
    rows = [("model", value, users, error) for value in values]
    (row,) = summarise(measurements(rows), 0, counts(users)).itertuples()
    wilson = stats.binomtest(round(values[0] * users), users).proportion_ci(method="wilson")
    assert (row.low, row.high) == pytest.approx(tuple(wilson), abs=1e-3)


@pytest.mark.parametrize(
    ("metric", "values", "interval"),
    [
        ("ndcg@10", [0.2, 0.9], (0, 1)),
        ("novelty@10", [2, 4], (0, 3 + stats.t.ppf(0.975, 1))),
        ("catalogue_coverage@10", [0.3, 0.3], (np.nan, np.nan)),
    ],
)
def test_an_interval_stays_in_its_metrics_range_and_is_never_a_point(metric, values, interval):
    rows = [("model", value, None, None) for value in values]
    (row,) = summarise(measurements(rows, metric), 0, counts(100)).itertuples()
    assert (row.low, row.high) == pytest.approx(interval, nan_ok=True)


def test_differences_stay_in_range_and_are_tested_only_with_enough_users_and_some_noise():
    def compared(second, users):
        rows = [("a", 0.1, 9, 0.1), ("a", 0.6, 9, 0.1), *(("b", value, 9, 0.1) for value in second)]
        return compare(measurements(rows), ["auc"], 0, counts(users)).iloc[0]

    assert list(compared([0.9, 0.2], 100)[["low", "high", "test_users", "test_pairs"]]) == [-1, 1, 100, 200]
    for found in (compared([0.9, 0.2], 4), compared([0.3, 0.8], 100)):
        assert found.difference == pytest.approx(-0.2)
        assert found[["low", "high", "p_value"]].isna().all()
