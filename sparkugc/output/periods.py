"""Which run's lists were in service when. current.json holds these periods until the nights have graded them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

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


def followed_by(periods: Sequence[Period], new: Period, keep_from: int) -> tuple[Period, ...]:
    """Without those that ended before `keep_from`, or that the new one replaces from their start."""
    new = new._replace(since=max([new.since, *(each.since for each in periods)]))
    return tuple(period for period, _, _ in spans([*periods, new], keep_from, NEVER))
