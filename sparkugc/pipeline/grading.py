"""When the served lists are graded: by the next night, or by a refresh just before it deletes their files."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date
from functools import reduce

from pyspark.sql import DataFrame

from sparkugc.config.schema import Settings
from sparkugc.data.dataset import Dataset
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import reading_settings
from sparkugc.engine.schemas import schema_of
from sparkugc.engine.session import sql_settings
from sparkugc.engine.spark import SparkEngine
from sparkugc.evaluation.grades import GRADE_COLUMNS, Window, first_interactions, grade
from sparkugc.evaluation.outcomes import clicks_by_user, outcomes
from sparkugc.output.layout import GRADES, OUTCOMES
from sparkugc.output.periods import NEVER, Period, spans
from sparkugc.output.publication import Publication
from sparkugc.output.storage import Storage
from sparkugc.pipeline.api import Community
from sparkugc.progress import log
from sparkugc.times import micros, start_of


def add_outcomes(publication: Publication, community: Community) -> None:
    """For the days since the night before. A date that is run again keeps its outcomes if it can no longer grade."""
    storage, manifest, day = publication.storage, publication.before, publication.run.run_date
    earlier, settings = manifest.dates.get(day, {}).get(OUTCOMES), community.settings
    nights = [other for other in manifest.night_dates() if other < day]
    window, stored, unread = None, [], []
    last_night = manifest.without_refreshes().newest("recommendations", publication.output.last_date)
    if nights and last_night and last_night.run_date <= day:
        window = Window.of(_cut_of(nights[-1], settings), micros(community.cut), manifest.periods, settings)
        stored = [period for period in window.periods if _is_graded(storage, period.run_id)]
        unread = [period for period in window.periods if period not in stored and _has_lists(storage, period)]
    if earlier and not (window and 0 < len(stored + unread) == len(window.periods)):
        publication.add(OUTCOMES, storage.read_table(earlier.folder(OUTCOMES)))
    elif window and stored + unread:
        if lost := len(window.periods) - len(stored + unread):
            log.warning(
                "The lists of %d run(s) were deleted before they were graded, so outcomes lack their hours.", lost
            )
        with community.progress.stage(OUTCOMES), _apart(community.dataset) as dataset:
            events, schema = first_interactions(dataset, window), schema_of(GRADE_COLUMNS, **dataset.named_types)
            grades = [storage.read_table(_folder(period.run_id), schema=schema) for period in stored]
            grades += [grade(dataset, storage, events, unread)] if unread else []
            clicks = None
            if read := community.inputs.impressions:
                with sql_settings(storage.spark, reading_settings(settings)), explained("input.impressions"):
                    clicks = dataset.frames.keep(clicks_by_user(dataset, window, events, read))
            publication.add_rows(OUTCOMES, outcomes(dataset, window, events, reduce(DataFrame.union, grades), clicks))


def store_grades(publication: Publication, community: Community, run_ids: Collection[str]) -> None:
    """Of those of these refreshes that were in service since the last night."""
    storage, manifest, settings = publication.storage, publication.before, community.settings
    if not (
        community.dataset.log.has_times
        and (nights := [day for day in manifest.night_dates() if day <= publication.run.run_date])
    ):
        return
    for period, start, end in spans(manifest.periods, _cut_of(nights[-1], settings), micros(community.cut)):
        if period.run_id in run_ids and not _is_graded(storage, period.run_id) and _has_lists(storage, period):
            with community.progress.stage("grade"), _apart(community.dataset) as dataset:
                events = first_interactions(dataset, Window.of(start, end, [period], settings))
                storage.write_table(grade(dataset, storage, events, [period]).coalesce(1), _folder(period.run_id))


def remove_used_grades(publication: Publication, community: Community) -> None:
    """Those that a night has just published as outcomes, if it has any."""
    if OUTCOMES not in publication.tables:
        return
    output = publication.output
    waiting = {period.run_id for period, _, _ in spans(output.manifest().periods, micros(community.cut), NEVER)}
    for run_id in set(output.storage.children(GRADES)) - waiting:
        output.storage.delete(f"{GRADES}/{run_id}")


def remove_unfinished_grades(storage: Storage) -> None:
    """Those of a refresh that was killed as it wrote them. The lists are still there, for the next one to grade."""
    for run_id in storage.children(GRADES):
        if not _is_graded(storage, run_id):
            storage.delete(f"{GRADES}/{run_id}")


def _cut_of(night: str, settings: Settings) -> int:
    return micros(start_of(date.fromisoformat(night), settings.timezone))


def _folder(run_id: str) -> str:
    return f"{GRADES}/{run_id}/grades"


def _is_graded(storage: Storage, run_id: str) -> bool:
    return storage.exists(f"{_folder(run_id)}/_SUCCESS")


def _has_lists(storage: Storage, period: Period) -> bool:
    folders = (f"_runs/{period.run_id}/{table}" for table in ("recommendations", "fallback"))
    return all(any(name.endswith(".parquet") for name in storage.children(folder)) for folder in folders)


@contextmanager
def _apart(dataset: Dataset) -> Iterator[Dataset]:
    """With results that a resumed run does not take up, since other lists may have been served by then."""
    with closing(dataset.frames.scope()) as frames, closing(SparkEngine(frames.spark)) as engine:
        yield replace(dataset, frames=frames, log=replace(dataset.log, engine=engine))
