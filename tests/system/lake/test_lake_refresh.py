"""Refreshes that read and write each format."""

import pytest
from commands import command, latest, run_on
from lake import DAYS, ICEBERG, LOG, TABLE_NAMES, configuration

from sparkugc.config.loading import load_settings
from sparkugc.output.output import open_output
from sparkugc.output.query import query_tables


@pytest.mark.parametrize("table_format", ["delta", pytest.param("iceberg", marks=ICEBERG)])
def test_a_refresh_reads_the_new_rows_of_a_table(spark, tmp_path, table_format):
    name, out = {"delta": "default.growing", "iceberg": "ice.site.growing"}[table_format], tmp_path / "out"
    conf, source = configuration(tmp_path, path=str(out)), {"input__interactions__table": name}
    events = spark.read.parquet(str(conf.with_name("events.parquet")))
    events.where(is_old := f"timestamp < '{DAYS[0]}T00:00:00Z'").writeTo(name).using(table_format).create()
    assert command("run", conf, date=DAYS[0], **source) == 0
    events.where(f"NOT {is_old}").writeTo(name).append()
    assert command("refresh", conf, "--at", f"{DAYS[0]}T12:00", **source) == 0
    record, seen = run_on(out, DAYS[0]), LOG.events[LOG.events.timestamp < f"{DAYS[0]}T12:00Z"]
    assert record.input_rows - record.later_events < record.events == len(seen)
    assert latest(out, "recommendations").merge(seen).empty


@pytest.mark.parametrize(
    ("table_format", "place"),
    [
        ("parquet", {"database": "fresh", "path": "s3a://lake/fresh"}),
        ("delta", {}),
        pytest.param("iceberg", {}, marks=ICEBERG),
    ],
)
def test_refreshes_replace_the_date_and_leave_no_old_files(spark, tmp_path, table_format, place):
    conf, files = configuration(tmp_path, format=table_format, **place or {"path": f"{tmp_path}/fresh"}), []
    settings = {"model__name": "blend", "input__items__category": "creator_id", "refresh__active_days": 0.2}
    assert command("run", conf, date=DAYS[2], **settings) == 0
    for hour in range(10, 15):
        assert command("refresh", conf, "--at", f"{DAYS[2]}T{hour}:00", **settings) == 0
        files.append(len(list((tmp_path / "fresh/recommendations").rglob("run_date=*/*.parquet"))))
    output = open_output(spark, load_settings(conf))
    manifest = output.manifest()
    for name in TABLE_NAMES:
        found = query_tables(output, f"SELECT run_id, count(*) FROM {name} GROUP BY run_id").collect()
        assert list(map(tuple, found)) == [(manifest.current.run_id, 90)]
    # An object store may go on showing an empty folder.
    stored = {run for run in output.storage.children("_runs") if output.storage.children(f"_runs/{run}/fallback")}
    assert stored == {manifest.latest()["model"].run_id, *manifest.refreshes[-2:]}
    assert files[-1] == files[-2] in ((0,) if place else (2, 3))
