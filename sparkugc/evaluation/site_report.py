"""The page for a site's owner: are the lists used, do they beat the hot list, and are the runs healthy?"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import matplotlib
import pandas as pd
from matplotlib.dates import AutoDateLocator, DateFormatter, DayLocator
from matplotlib.ticker import PercentFormatter
from scipy import stats

from sparkugc.evaluation.metrics import SLICE_RANGES
from sparkugc.evaluation.outcomes import CLICKS, CREATORS, EFFECT, EVENTS, HITS
from sparkugc.evaluation.pages import STYLE, Plot, as_svg, new_axes, render
from sparkugc.evaluation.statistics import CONFIDENCE, FEWEST_TEST_USERS
from sparkugc.output.manifest import Entry

LISTS = {"recommendations": "Personal lists", "fallback": "The hot list", "control": "Control group"}
RECENT_DAYS, SAMPLE_LENGTH, MOST_FAILURES = 7, 5, 10
ERRORS_IN_AN_INTERVAL = float(stats.norm.ppf((1 + CONFIDENCE) / 2))
# Each plot's metric, title, caption and unit.
PLOTTED = (
    (
        HITS,
        "Opened from the top 10",
        "The share of what a user opened that was in their top 10 at that moment.",
        "share",
    ),
    (EFFECT, "The effect", "How many more posts a user opened than one in the control group.", "posts per user"),
    (CLICKS, "Clicks", "The share of the posts that the site showed which the user then opened.", "share"),
    (CREATORS, "Creators who were shown", "The share of all creators who were in an active user's top 10.", "share"),
)


class Average(NamedTuple):
    """Over some days."""

    value: float
    reach: float  # half of its interval, or NaN
    users: int  # on an average day
    days: int

    @property
    def is_telling(self) -> bool:
        return self.users >= FEWEST_TEST_USERS and self.reach > 0


def render_site_report(
    lists: Entry,
    outcomes: pd.DataFrame,
    runs: Sequence[Mapping[str, Any]],
    samples: Mapping[str, list[dict[str, Any]]],
    began: date,
    timezone: str,
) -> str:
    """Nobody has seen the lists of the days before the job `began` to run."""
    days = sorted(set(outcomes.served_date))
    recent, overall = outcomes[outcomes.served_date.isin(days[-RECENT_DAYS:])], outcomes[outcomes.slice == "all"]
    experiment = overall[overall.served_date.isin(overall.served_date[overall.metric == EFFECT])]
    if is_live := (experiment.served_date >= began).any():
        experiment = experiment[experiment.served_date >= began]
    groups = {span: recent[recent.slice == f"activity:{span}"] for span in SLICE_RANGES}
    failures = sorted(
        (run for run in runs if run["status"] != "published"), key=itemgetter("finished_at"), reverse=True
    )
    with matplotlib.rc_context(STYLE):
        plots = list(_plots(overall))
    return render(
        "site_report.html",
        {
            "share": "{:.1%}".format,
            "number": "{:.3g}".format,
            "clock": lambda time: f"{time.astimezone(ZoneInfo(timezone)):%Y-%m-%d %H:%M}",
        },
        lists=lists,
        names=LISTS,
        last_day=days[-1] if days else None,
        hits=_averages(recent[recent.slice == "all"], HITS),
        groups={span: found for span, rows in groups.items() if (found := _averages(rows, HITS))},
        effect=_averages(experiment, EFFECT).get("recommendations"),
        events=_averages(experiment, EVENTS),
        is_live=is_live,
        plots=plots,
        figures={(row.served_date, row.list, row.metric): row for row in overall.itertuples()},
        days=days[::-1],
        hit_metric=HITS,
        health=list(_health(runs)),
        failures=failures[:MOST_FAILURES],
        samples={user: rows[:SAMPLE_LENGTH] for user, rows in samples.items()},
        fewest_users=FEWEST_TEST_USERS,
    )


def _averages(rows: pd.DataFrame, metric: str) -> dict[str, Average]:
    """The same people come back each day, so the days are not independent. The mean of their errors covers that."""
    found = {}
    for name, own in rows[rows.metric == metric].groupby("list"):
        value, error = ((own[column] * own.users).sum(skipna=False) / own.users.sum() for column in ("value", "error"))
        found[name] = Average(value, ERRORS_IN_AN_INTERVAL * error, round(own.users.mean()), len(own))
    return found


def _plots(overall: pd.DataFrame) -> Iterator[Plot]:
    for metric, title, caption, unit in PLOTTED:
        if (rows := overall[overall.metric == metric].sort_values("served_date")).empty:
            continue
        axes = new_axes("", unit)
        for number, (name, label) in enumerate(LISTS.items()):
            if len(own := rows[rows.list == name]):
                label = f"{'Both groups' if metric == EFFECT else label}\n{round(own.users.mean()):,} users a day"
                reach = ERRORS_IN_AN_INTERVAL * own.error.fillna(0)
                axes.errorbar(own.served_date, own.value, reach, marker="o", capsize=2, color=f"C{number}", label=label)
        first, last = (pd.Timestamp(day) for day in (rows.served_date.min(), rows.served_date.max()))
        axes.set_xlim(first - pd.Timedelta(hours=12), last + pd.Timedelta(hours=12))
        axes.xaxis.set_major_locator(DayLocator() if (last - first).days < 6 else AutoDateLocator(3, 6))  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(DateFormatter("%b %d"))  # type: ignore[no-untyped-call]
        axes.axhline(0, color="#888", linewidth=0.8)
        if unit == "share":
            axes.set_ylim(0, min(axes.get_ylim()[1], 1))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        yield Plot(title, caption, as_svg(axes))


def _health(runs: Sequence[Mapping[str, Any]]) -> Iterator[tuple[date, Mapping[str, Any] | None, int, int]]:
    """For each date, the newest first: its last night, a good one if there is any, and its good and bad refreshes."""
    in_order = sorted(runs, key=lambda run: (run["run_date"], run["status"] == "published", run["finished_at"]))
    for day, of_day in groupby(reversed(in_order), itemgetter("run_date")):
        own = list(of_day)
        refreshes = [run["status"] == "published" for run in own if run["command"] == "refresh"]
        night = next((run for run in own if run["command"] in ("run", "recommend")), None)
        yield day, night, sum(refreshes), len(refreshes) - sum(refreshes)
