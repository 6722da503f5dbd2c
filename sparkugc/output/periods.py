"""Which run's lists were in service when. current.json holds these periods until the nights have graded them."""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from sparkugc.times import micros

NEVER = 2**62


class Period(NamedTuple):
    """It lasts until the next one begins. Times are microseconds since 1970."""

    run_id: str
    run_date: str
    since: int
    control: float  # the share of the users in the control group
    # Of a past date on an output that has only had such, as in a first backfill. It counts from its cut.
    is_replay: bool


def spans(periods: Sequence[Period], first: int, last: int) -> Iterator[tuple[Period, int, int]]:
    """Each period that lies partly between these times, with the start and the end of that part."""
    for period, (start, end) in zip(periods, pairwise([*(each.since for each in periods), NEVER]), strict=True):
        if max(start, first) < min(end, last):
            yield period, max(start, first), min(end, last)


def periods_with(
    periods: Sequence[Period], new: Period, night_dates: Sequence[str], last_date: str, is_takedown: bool
) -> tuple[Period, ...]:
    """With that of lists which go into service now. `new` begins at their cut, which only a replay keeps."""
    is_past = (date.fromisoformat(new.run_date) + timedelta(days=1)).isoformat() < last_date
    is_replay = is_past and all(period.is_replay for period in periods)
    if is_replay and is_takedown:
        # Nothing says when in the replay it happened.
        return tuple(periods)
    since = new.since if is_replay else micros(datetime.now(UTC))
    # The last night may be run again, and would then grade from the night before it. A day covers any time zone.
    graded = [day for day in night_dates if day <= new.run_date][-2:-1]
    keep_from = micros(datetime.fromisoformat(f"{graded[0]}T00:00Z") - timedelta(days=1)) if graded else 0
    return followed_by(periods, new._replace(since=since, is_replay=is_replay), keep_from)


def followed_by(periods: Sequence[Period], new: Period, keep_from: int) -> tuple[Period, ...]:
    """Without those that ended before `keep_from`, or that the new one replaces from their start."""
    new = new._replace(since=max([new.since, *(each.since for each in periods)]))
    return tuple(period for period, _, _ in spans([*periods, new], keep_from, NEVER))
