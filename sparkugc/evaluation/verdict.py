"""In words: which model is best and by how much, or that the test is too small to say."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pandas as pd

from sparkugc.evaluation.comparison import Comparison
from sparkugc.evaluation.statistics import FEWEST_TEST_USERS, SIGNIFICANCE
from sparkugc.evaluation.variants import label


def counted(users: int, pairs: int) -> str:
    return f"{pairs:,} test pair{'s' * (pairs != 1)} of {users:,} user{'s' * (users != 1)}"


def verdict(comparison: Comparison) -> str:
    tested, repeats = counted(*comparison.tested.loc["all"]), len(comparison.splits)
    if comparison.is_too_small:
        finding = (
            f"This is too little to judge the models on: {tested}, where it takes {FEWEST_TEST_USERS} users. "
            f"{comparison.remedy}"
        )
    else:
        finding = f"{_lead(comparison.ranking.to_dict('records'), comparison.metric)} This rests on {tested}."
    if empty := repeats - comparison.measured.repeat.nunique():
        return f"{finding} Left out for having no test pairs: {empty} of {repeats} repeats."
    return finding


def _lead(ranking: Sequence[Mapping[Hashable, Any]], metric: str) -> str:
    best, *others = ranking
    if others and best[metric] == others[-1][metric]:
        return f"All models have the same {metric}, {best[metric]:.4f}, so none is best."
    text = f"{label(best['model'], best['dimensions'])} has the highest {metric}, {best[metric]:.4f}."
    if not others:
        return text
    second = others[0]
    text += f" It leads {label(second['model'], second['dimensions'])} by {best[metric] - second[metric]:.4f}."
    if any(pd.isna(row["p_value"]) for row in others):
        return f"{text} It takes two splits with different results to show whether that is more than noise."
    level = [label(row["model"], row["dimensions"]) for row in others if row["p_value"] >= SIGNIFICANCE]
    if level:
        return f"{text} Tukey's test at {SIGNIFICANCE} cannot tell it from: {'; '.join(level)}."
    return f"{text} Its lead over every other model is significant in Tukey's test at {SIGNIFICANCE}."
