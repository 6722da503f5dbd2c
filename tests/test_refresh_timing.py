"""The time that a refresh is given, and its lock beside a night's."""

import threading
import time

import pandas as pd
import pytest

from sparkugc.config.loading import run_time
from sparkugc.output.storage import open_storage


@pytest.mark.parametrize("scheme", ["", "hadoop"])
def test_a_night_waits_for_a_refresh_and_a_refresh_gives_way(spark, tmp_path, monkeypatch, scheme):
    from sparkugc.engine.jvm import hadoop_path
    from sparkugc.errors import OutputBusyError
    from sparkugc.output.storage import HadoopStorage

    monkeypatch.setattr("sparkugc.output.locks.LEASE_SECONDS", 6)

    def storage():
        return (
            HadoopStorage(spark, *hadoop_path(spark, str(tmp_path))[::-1])
            if scheme
            else open_storage(spark, str(tmp_path))
        )

    def run_night():
        with storage().lock():
            order.append("night")

    order, waiting = [], threading.Thread(target=run_night)
    with storage().lock(is_refresh=True):
        with pytest.raises(OutputBusyError), storage().lock(is_refresh=True):
            pass
        waiting.start()
        time.sleep(2 if scheme else 0.2)
        order.append("refresh")
    waiting.join()
    assert order == ["refresh", "night"]
    with storage().lock(), pytest.raises(OutputBusyError), storage().lock(is_refresh=True):
        pass


@pytest.mark.parametrize(
    ("given", "utc"),
    [
        ("2024-03-10T01:30", "2024-03-10 06:30"),
        ("2024-03-10T03:00", "2024-03-10 07:00"),
        ("2024-11-03T01:30", "2024-11-03 05:30"),
        ("2024-11-03T01:30-05:00", "2024-11-03 06:30"),
        ("2024-11-03T23:30", "2024-11-04 04:30"),
        ("2024-11-03", "2024-11-03 04:00"),
        ("2024-11-03T12:00Z", "2024-11-03 12:00"),
    ],
)
def test_a_time_is_the_sites_own(given, utc):
    assert run_time(given, "America/New_York") == pd.Timestamp(utc, tz="UTC")
