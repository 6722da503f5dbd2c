"""`report`: gathers what the owner's page shows, and stores the page."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import pandas as pd
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from sparkugc.config.loading import parse_settings
from sparkugc.config.schema import Settings
from sparkugc.evaluation.outcomes import SCHEMA
from sparkugc.evaluation.site_report import render_site_report
from sparkugc.output.layout import ITEM_FACTS, OUTCOMES, SITE_REPORT
from sparkugc.output.lookup import Lookup, Row
from sparkugc.output.manifest import Entry
from sparkugc.output.output import Output, published_output
from sparkugc.output.runs import read_record, recorded_runs, start_date

OUTCOME_DAYS, RUN_DAYS, SAMPLED_USERS = 90, 14, 3


def report(settings: Mapping[str, Any] | Settings, *, spark: SparkSession | None = None) -> str:
    """Write the page for the site's owner, and give its path. It takes no lock, so the runs go on."""
    settings = parse_settings(settings)
    output = published_output(spark or SparkSession.active(), settings)
    storage, lists = output.storage, output.manifest().latest()["recommendations"]
    lookup = Lookup.on_disk(storage.root) or Lookup.through_spark(output)
    samples = {user: _with_publicity(lookup, user) for user in _sampled_users(output, lists)}
    days = recorded_runs(output.table_writer)
    runs, began = _recent_runs(output, lists, days), start_date(min(days))
    page = render_site_report(lists, _outcomes(output, lists), runs, samples, began, settings.timezone)
    storage.write(SITE_REPORT, page.encode())
    return str(storage.local_folder(SITE_REPORT) or storage.url(SITE_REPORT))


def _with_publicity(lookup: Lookup, user: str) -> list[Row]:
    """A row `is_public` unless its item or its reason has an audience."""
    rows = lookup.of_user(user).rows
    named = [{str(row["item_id"]), str(row["because_item_id"])} for row in rows]
    private = {item for item, facts in lookup.of_items(ITEM_FACTS, set().union(*named)).items() if facts["audiences"]}
    return [row | {"is_public": not items & private} for row, items in zip(rows, named, strict=True)]


def _days_before(run: Entry, days: int) -> str:
    return (date.fromisoformat(run.run_date) - timedelta(days=days)).isoformat()


def _outcomes(output: Output, lists: Entry) -> pd.DataFrame:
    first = _days_before(lists, OUTCOME_DAYS)
    if not any(OUTCOMES in tables for day, tables in output.manifest().dates.items() if day > first):
        return SCHEMA.empty_table().to_pandas()
    rows = output.table_writer.read(OUTCOMES).where(F.col("run_date") > first)
    return rows.select(*SCHEMA.names).toArrow().to_pandas()


def _recent_runs(output: Output, lists: Entry, days: Mapping[str, str]) -> list[dict[str, Any]]:
    recent = (Entry(run_id, day, "") for run_id, day in days.items() if day > _days_before(lists, RUN_DAYS))
    return [read_record(output.table_writer, run) | {"run_date": run.run_date} for run in recent]


def _sampled_users(output: Output, lists: Entry) -> list[str]:
    """Those whom the model knows come first. A hash keeps them the same from one day to the next."""
    firsts = output.storage.read_table(lists.folder("recommendations")).where("rank = 1")
    firsts = firsts.orderBy(F.col("source").isin("fallback", "control"), F.xxhash64("user_id")).limit(SAMPLED_USERS)
    return [str(row.user_id) for row in firsts.collect()]
