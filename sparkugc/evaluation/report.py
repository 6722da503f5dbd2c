"""The page that compares the models of an evaluation."""

from collections.abc import Mapping

import pandas as pd

from sparkugc.evaluation.comparison import Comparison
from sparkugc.evaluation.metrics import SLICES
from sparkugc.evaluation.pages import render
from sparkugc.evaluation.plots import plots
from sparkugc.evaluation.statistics import FEWEST_TEST_USERS, SIGNIFICANCE
from sparkugc.evaluation.variants import label
from sparkugc.evaluation.verdict import counted, verdict
from sparkugc.output.manifest import Entry
from sparkugc.output.runs import RunRecord


def render_report(comparison: Comparison, run: Entry, record: RunRecord) -> str:
    summary = comparison.summary
    means = {(label(row.model, row.dimensions), row.slice, row.metric): row.mean for row in summary.itertuples()}
    differences = comparison.differences
    return render(
        "report.html",
        {"figure": _figure, "p": _p_value, "interval": _interval},
        comparison=comparison,
        run=run,
        record=record,
        verdict=verdict(comparison),
        significance=SIGNIFICANCE,
        ranking=[
            row | {"label": label(row["model"], row["dimensions"])} for row in comparison.ranking.to_dict("records")
        ],
        differences=[
            row
            | {
                "first": label(row["model"], row["dimensions"]),
                "second": label(row["other_model"], row["other_dimensions"]),
            }
            for row in differences[differences.metric == comparison.metric].to_dict("records")
        ],
        means=means,
        counted=counted,
        fewest_users=FEWEST_TEST_USERS,
        tested=comparison.tested.to_dict("index"),
        rests_on={(row.slice, row.metric): (row.test_users, row.test_pairs) for row in summary.itertuples()},
        slices=[name for name in SLICES if name in set(summary.slice)],
        metrics=sorted(
            set(summary.metric), key=lambda name: (name.partition("@")[0], int(name.partition("@")[2] or 0))
        ),
        plots=plots(comparison),
    )


def _figure(value: float | None) -> str:
    return "–" if pd.isna(value) else f"{value:.4f}"


def _interval(row: Mapping[str, float]) -> str:
    return "–" if pd.isna(row["low"]) else f"{row['low']:.4f} to {row['high']:.4f}"


def _p_value(value: float) -> str:
    return "–" if pd.isna(value) else "< 0.001" if value < 0.001 else f"{value:.3f}"
