"""The report's figures, each as an SVG image."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sparkugc.evaluation.comparison import Comparison
from sparkugc.evaluation.metrics import SLICE_RANGES
from sparkugc.evaluation.overlaps import MOST_SHARED
from sparkugc.evaluation.pages import STYLE, Plot, as_svg, new_axes
from sparkugc.evaluation.statistics import FEWEST_TEST_USERS
from sparkugc.evaluation.variants import label
from sparkugc.evaluation.verdict import counted

MARKERS = "osD^v"


def plots(comparison: Comparison) -> list[Plot]:
    with matplotlib.rc_context(STYLE):
        drawn = (*_of_models(comparison), *_of_naive_bayes(comparison), *_of_the_log(comparison))
        return [Plot(title, caption, as_svg(axes)) for title, caption, axes in drawn]


def _of_models(comparison: Comparison) -> Iterator[tuple[str, str, Axes]]:
    summary, metric, ranking = comparison.summary, comparison.metric, comparison.ranking[::-1]
    models, tested = list(dict.fromkeys(summary.model)), comparison.tested
    basis = _basis(*tested.loc["all"])

    def style(model: str) -> dict[str, Any]:
        number = models.index(model)
        return {"color": f"C{number % 10}", "marker": MARKERS[number % len(MARKERS)], "label": model}

    axes = new_axes(metric, "", height=1 + 0.24 * len(ranking))
    reach = [ranking[metric] - ranking.low, ranking.high - ranking[metric]]
    axes.errorbar(ranking[metric], range(len(ranking)), xerr=reach, fmt="o", capsize=3)
    axes.set_yticks(range(len(ranking)), list(map(label, ranking.model, ranking.dimensions, strict=True)))
    yield "Against other methods", f"The mean over the repeats, with its 95% interval. {basis}", _in_range(axes, "x")

    if comparison.protocol == "all_day":
        return
    if summary.dimensions.nunique() > 1:
        axes = new_axes("dimensions K", "auc")
        for model, rows in (
            summary[(summary.metric == "auc") & (summary.slice == "all")].dropna(subset="dimensions").groupby("model")
        ):
            rows = rows.sort_values("dimensions")
            axes.plot(rows.dimensions.astype(int), rows["mean"], **style(model))
        axes.set_xticks(sorted(summary.dimensions.dropna().unique()))
        yield "AUC against K", f"How much each factor model gains from longer vectors. {basis}", _in_range(axes)

    # One line for each model, at its best size.
    best = comparison.ranking.drop_duplicates("model")[["model", "dimensions"]]
    lines = {
        model: rows.set_index(["slice", "metric"])["mean"]
        for model, rows in summary.merge(best).groupby("model", sort=False)
    }
    axes = new_axes("list length N", "precision@N")
    for model, values in lines.items():
        axes.plot(comparison.cutoffs, [values["all", f"precision@{k}"] for k in comparison.cutoffs], **style(model))
    axes.set_xticks(comparison.cutoffs)
    caption = f"Hits divided by N, with the whole unseen catalogue as candidates. {basis}"
    yield "Precision against N", caption, _in_range(axes)

    for kind, title, unit in (
        ("popularity", "Popular against unpopular items", "consumers of the test item"),
        ("activity", "Active against quiet users", "items in the user's history"),
    ):
        axes = new_axes(f"{unit}, in training", metric)
        spans = [
            span for span in SLICE_RANGES if any((f"{kind}:{span}", metric) in values for values in lines.values())
        ]
        for model, values in lines.items():
            axes.plot(spans, [values.get((f"{kind}:{span}", metric)) for span in spans], **style(model))
        groups = tested.loc[[f"{kind}:{span}" for span in spans]]
        axes.set_xticks(spans, list(map("{}\nusers: {:,}\npairs: {:,}".format, spans, *groups.T.values, strict=True)))
        caption = "The same lists, judged on each group's test pairs alone, which are counted under it."
        if groups.test_users.min() < FEWEST_TEST_USERS:
            caption += f" Fewer than {FEWEST_TEST_USERS} users are too few to judge on."
        yield title, caption, _in_range(axes)

    for figure in ("auc", "ndcg@100", "loss"):
        axes = new_axes("epochs trained" if figure != "loss" else "epoch", figure)
        validated = set[int]()
        for model, size in best.itertuples(index=False):
            # The last point is the closing epoch, which starts again from the chosen one.
            curve = [point for point in comparison.histories[label(model, size)].curve[:-1] if figure in point]
            validated |= {int(point["validated"]) for point in curve if "validated" in point}
            if curve:
                axes.plot([point["epoch"] for point in curve], [point[figure] for point in curve], **style(model))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if axes.lines:
            if figure == "loss":
                caption = f"For each positive of {comparison.first_split['training pairs']:,} training pairs"
            else:
                counts = " to ".join(f"{count:,}" for count in sorted({min(validated), max(validated)}))
                caption, axes = f"On {counts} validation pairs", _in_range(axes)
            yield f"Learning curves: {figure}", f"{caption}, in repeat {comparison.first_split['repeat']}.", axes


def _of_naive_bayes(comparison: Comparison) -> Iterator[tuple[str, str, Axes]]:
    for setting, title, unit in (
        ("naive_bayes.smoothing", "Naive Bayes: precision against λ and N", "smoothing λ"),
        ("naive_bayes.panel", "Naive Bayes: the panel against all users", "panel: share of users, by highest coverage"),
    ):
        if not comparison.sweeps.empty:
            axes, swept = new_axes(unit, "precision@N"), comparison.sweeps
            for k in comparison.cutoffs:
                rows = swept[
                    (swept.setting == setting) & (swept.slice == "all") & (swept.metric == f"precision@{k}")
                ].sort_values("at")
                axes.plot(rows["at"], rows.value, marker="o", label=f"N = {k}")
            split = comparison.first_split
            caption = f"Varying {swept.model.iloc[0]}, in repeat {split['repeat']}. To choose a value, use tune."
            yield title, f"{caption} {_basis(split['test users'], split['test pairs'])}", _in_range(axes)


def _of_the_log(comparison: Comparison) -> Iterator[tuple[str, str, Axes]]:
    if comparison.similarity:
        users = sum(comparison.similarity["H1"])
        tenths = ["0", *(f"≤{tenth / 10:g}" for tenth in range(1, 11))]
        yield (
            "Role similarity",
            f"All {users:,} users by sim(u), in tenths with 0 apart.",
            _bars("sim(u)", "share of users", tenths, comparison.similarity),
        )
    if comparison.shared_items:
        counts = [*map(str, range(MOST_SHARED)), f"{MOST_SHARED}+"]
        yield (
            "Items that two users share",
            "For pairs inside one C_u, the users who share an item with u, and inside one P_u, the audience of u. "
            "From a sample of users.",
            _bars("items that both consumed", "share of pairs", counts, comparison.shared_items),
        )


def _basis(users: int, pairs: int) -> str:
    return f"From {counted(users, pairs)}{', too few to judge on' if users < FEWEST_TEST_USERS else ''}."


def _in_range(axes: Axes, direction: str = "y") -> Axes:
    """The margins around a metric from 0 to 1 would show values that it cannot take."""
    low, high = axes.get_xlim() if direction == "x" else axes.get_ylim()
    axes.set(**{f"{direction}lim": (max(low, 0), min(high, 1))})
    for line in axes.lines:
        line.set(clip_on=False, in_layout=False)
    return axes


def _bars(across: str, up: str, names: list[str], series: Mapping[str, Sequence[float]]) -> Axes:
    axes = new_axes(across, up)
    for number, (name, counts) in enumerate(series.items()):
        axes.bar(np.arange(len(names)) + 0.4 * number - 0.2, np.divide(counts, sum(counts)), 0.4, label=name)
    axes.set_xticks(range(len(names)), names)
    return axes
