"""Bad nights are refused, and quiet ones are not."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from commands import command, current
from logs import Log, forum

from sparkugc.config.loading import parse_settings
from sparkugc.config.schema import Gates
from sparkugc.data.assembly import new_pairs_by_quarter
from sparkugc.pipeline import gates

CUT = datetime(2024, 1, 1, tzinfo=UTC)


def volume_faults(ages, cut=CUT, lag_hours=0, **settings):
    new_pairs = dict(zip(*new_pairs_by_quarter(np.array(ages)), strict=True))
    dataset = SimpleNamespace(
        new_pairs=new_pairs, log=SimpleNamespace(cut=int(cut.timestamp()) * 10**6), last_event_age=min(ages)
    )
    before = cut - timedelta(days=1)
    last = {"run_id": "r", "events_before": before, "last_event_at": before - timedelta(hours=lag_hours)}
    return list(gates.check_volume(dataset, last, parse_settings(settings)))


@pytest.mark.parametrize(
    ("daily", "gate"),
    [
        ([100] * 20 + [70], None),
        ([100, 100, 100, 100, 100, 10, 10] * 4, None),
        ([3, 0, 1, 0, 0, 2, 4, 0, 1, 0, 0], None),
        ([8] * 20 + [1], None),
        ([4] * 20 + [0], None),
        ([100] * 20 + [10], "max_volume_drop"),
        ([100] * 9 + [0] + [100] * 10 + [10], "max_volume_drop"),
        ([100] * 9 + [0] + [100] * 10 + [0], "max_volume_drop"),
        ([10] * 20 + [0], "new_events"),
        ([100] * 20 + [0] * 40, "new_events"),
        ([3, 0, 1, 0, 0, 2, 4, 0, 1] + [0] * 9, "new_events"),
    ],
)
def test_ordinary_quiet_days_pass_and_outages_do_not(daily, gate):
    ages = [day + 0.5 for day, count in enumerate(reversed(daily)) for _ in range(count)]
    assert [fault.split(":")[0] for fault in volume_faults(ages)] == [f"gates.{gate}"] * bool(gate)


@pytest.mark.parametrize(
    ("missing", "open_hours", "lag_hours", "named"),
    [
        ((9.6, 24), (0, 24), 0, "from 10:00 to 24:00"),
        ((9.6, 23.8), (0, 24), 0, "from 10:00"),
        ((6, 15), (0, 24), 0, "from 06:00 to 15:00"),
        ((13, 24), (8, 18), 6, "to 18:00"),
        ((12, 14), (0, 24), 0, None),
        ((18, 24), (8, 18), 0, None),
        ((18, 24), (0, 24), 6, None),
    ],
)
def test_hours_that_are_missing_from_a_busy_day_are_noticed(missing, open_hours, lag_hours, named):
    rng = np.random.default_rng(0)
    day, hour = rng.integers(40, size=4800), rng.uniform(*open_hours, 4800)
    is_kept = (day > 0) | (hour < missing[0]) | (hour >= missing[1])
    faults = volume_faults((day + 1 - hour / 24)[is_kept], lag_hours=lag_hours)
    assert [named in fault for fault in faults] == [True] * bool(named)


def test_chance_and_daily_batches_make_no_gap():
    rng = np.random.default_rng(0)
    for rate in (0.5, 2, 5, 20):
        for _ in range(15):
            days = rng.poisson(rate * rng.lognormal(0, 0.3, (29, 1)), (29, 24))
            assert gates.longest_gap(days[0], days[1:], 0) is None
    batches = np.zeros((29, 24), int)
    batches[1:, 2] = batches[0, 14] = 1000
    assert gates.longest_gap(batches[0], batches[1:], 0) is None


def test_a_log_of_dates_passes_on_the_day_that_has_25_hours():
    cut = datetime(2023, 10, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    ages = [(cut.timestamp() - (cut - timedelta(days=day)).timestamp()) / 86_400 for day in range(1, 20)] * 100
    assert max(ages) % 1 > 0
    assert volume_faults(ages, cut, timezone="Europe/Berlin") == []


@pytest.mark.parametrize("source", gates.SOURCE_SIZES)
@pytest.mark.parametrize(("then", "now", "refused"), [(320, 32, True), (10, 4, True), (320, 170, False), (3, 1, False)])
def test_any_source_that_has_lost_most_of_its_rows_is_named_with_both_counts(source, then, now, refused):
    count, unit = gates.SOURCE_SIZES[source]
    last = {"run_id": "r", count: then}
    faults = list(gates.check_sources({count: now}, last, last, Gates()))
    assert [f"input.{source} has {now} {unit}, and had {then}" in fault for fault in faults] == [True] * refused
    assert not list(gates.check_sources({count: now}, last, last, Gates(max_rows_drop=1.0)))


@pytest.mark.slow
def test_broken_exports_are_refused_after_a_good_night_and_a_rolling_window_is_not(spark, tmp_path, capsys):
    log, brief = forum(users=80, days=40, posts_a_day=8, events_a_day=120), "[model]\nname = 'popularity'"
    times, end = log.events.timestamp, pd.Timestamp(CUT)
    conf = log.write(tmp_path, brief)
    assert command("run", conf, date="2023-12-31") == 0
    good = current(tmp_path / "out")
    Log(log.events, log.items[::10]).write(tmp_path, brief)
    # Also for the same date again, which no earlier one precedes.
    assert command("run", conf, date="2023-12-31") == 3
    assert "input.items has 32 items, and had 320" in capsys.readouterr().err
    cut_short = times.between(end - pd.Timedelta(days=10), end - pd.Timedelta(hours=14.4))
    Log(log.events[cut_short], log.items).write(tmp_path, brief)
    assert command("recommend", conf) == 3
    told = capsys.readouterr().err
    assert (
        f"input.interactions has {cut_short.sum():,} events, and had {(times < end - pd.Timedelta(days=1)).sum():,}"
        in told
    )
    assert "to 24:00 the last day has" in told
    assert current(tmp_path / "out") == good
    Log(log.events[times > end - pd.Timedelta(days=39)], log.items).write(tmp_path, brief)
    assert command("run", conf) == 0
