import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sparkugc.evaluation.statistics import summarise, tukey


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
    values = [0.1, 0.4, 0.2]
    rows = [("several", value, 50, 0.5) for value in values] + [("single", 0.3, 50, 0.01)]
    measured = pd.DataFrame(rows, columns=["model", "value", "users", "error"]).assign(
        dimensions=8, slice="all", metric="auc"
    )
    several, single = summarise(measured, 0).itertuples()
    assert (several.low, several.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert (single.low, single.high) == pytest.approx(stats.t.interval(0.95, 49, 0.3, 0.01))


def test_intervals_hold_their_level_although_repeats_share_test_pairs():
    rng = np.random.default_rng(0)
    rows = []
    for world in range(1000):
        pool = rng.normal(size=50)
        rows += [(world, rng.choice(pool, 20, replace=False).mean()) for _ in range(5)]
    measured = pd.DataFrame(rows, columns=["model", "value"]).assign(
        dimensions=8, slice="all", metric="auc", users=20, error=1
    )
    summary = summarise(measured, overlap=20 / 50)
    assert np.mean((summary.low < 0) & (summary.high > 0)) == pytest.approx(0.95, abs=0.02)
