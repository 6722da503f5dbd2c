"""That the benchmark's generated site is what the docs say it is."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import timed
from benchmarks.site import Site


def test_an_items_events_fall_with_the_power_of_its_age():
    rng = np.random.default_rng(0)
    world = timed.World.drawn(2_000_000, timed.DAYS, rng)
    _, item, time = world.day(100, 200_000, rng)
    assert 100 <= time.min() <= time.max() < 101
    edges = np.array([0, 1, 3, 9, 30, 90])
    expected = -np.diff((1 + edges) ** -0.5)
    found = np.histogram(time - world.born[item], edges)[0]
    assert found / found.sum() == pytest.approx(expected / expected.sum(), rel=0.2)


def test_each_night_has_the_days_before_it_and_is_tested_on_its_own(tmp_path):
    timed.write((36_000, timed.DAYS), 0, tmp_path)
    cold, warm = Site(tmp_path, tmp_path, []).nights()
    events, longer = (pd.read_parquet(night.data / "train.parquet") for night in (cold, warm))
    items, cut = pd.read_parquet(tmp_path / "items.parquet"), pd.Timestamp(cold.date_option[1])
    assert (len(events), events.day.nunique(), longer.day.nunique()) == (36_000, 180, 181)
    assert max(events.timestamp.max(), items.created_at.max()) < cut
    assert len(items) == pytest.approx(36_000 / 20, rel=0.02)
    first = longer.sort_values("timestamp").drop_duplicates(["user_id", "item_id"]).merge(items)
    first = first[(first.timestamp >= cut) & first.user_id.isin(events.user_id) & (first.user_id != first.creator_id)]
    assert len(first) > 50
    assert set(zip(first.user_id, first.item_id, strict=True)) == set(map(tuple, cold.test.to_numpy()))
