"""`refresh`: the lists again from a stored model, with the events, items and rules up to a moment of the day."""

from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparkugc.config.loading import local_date
from sparkugc.config.schema import Settings
from sparkugc.data.condensed import has_new_exclusions
from sparkugc.data.reading.inputs import reading_settings
from sparkugc.engine.frames import Frames
from sparkugc.engine.session import again_if_lost, sql_settings
from sparkugc.engine.spark import as_frame
from sparkugc.errors import InputError
from sparkugc.models.tables import Served
from sparkugc.output.manifest import MODEL, Entry, Manifest
from sparkugc.output.model_store import StoredModel, load_model
from sparkugc.output.output import Output, existing_output
from sparkugc.output.publication import Publication, publishing
from sparkugc.output.retention import REFRESHES_KEPT, UNGRADED_REFRESHES_KEPT, old_refreshes, remove_old_refreshes
from sparkugc.output.runs import new_run, read_record
from sparkugc.pipeline import gates
from sparkugc.pipeline.api import COPIED, Community, refreshed
from sparkugc.pipeline.bans import current_bans
from sparkugc.pipeline.export import exporting
from sparkugc.pipeline.grading import store_grades
from sparkugc.pipeline.item_tables import store_item_facts, store_titles
from sparkugc.pipeline.refresh_input import whole_log_tables
from sparkugc.pipeline.stored_lists import eligible_rows
from sparkugc.pipeline.takedown import remove_excluded, take_down, taking_down_if_refused
from sparkugc.pipeline.text_cache import added_text_vectors, store_added_text_vectors
from sparkugc.progress import log
from sparkugc.times import micros


@dataclass(frozen=True)
class Refresh:
    spark: SparkSession
    settings: Settings
    at: datetime
    force: bool = False


@again_if_lost
def refresh(asked: Refresh) -> None:
    output, day = existing_output(asked.spark, asked.settings), local_date(asked.at, asked.settings.timezone)
    # A first night that is still running has no model yet, but has the lock.
    if not output or not (output.manifest().current or output.storage.exists("_work")):
        raise _no_model(day.isoformat())
    with (
        output.storage.lock(is_refresh=True),
        exporting(output, asked.settings),
        taking_down_if_refused(output, asked.settings),
    ):
        publish_refresh(output, asked)


def publish_refresh(output: Output, asked: Refresh, ends_night: bool = False) -> None:
    """The caller holds the lock. Nothing goes to `_work`, where a killed night's results may be waiting."""
    settings, storage, manifest = asked.settings, output.storage, output.manifest()
    entry, record = new_run("refresh", settings, local_date(asked.at, settings.timezone))
    day, nights = entry.run_date, manifest.without_refreshes()
    if not (origin := manifest.newest(MODEL, day)):
        raise _no_model(day)
    output.refuse_trial(settings, entry)
    # One that was given a time in the future has seen no more than this one will.
    if (served_at := refreshed_at(output, manifest, day)) and asked.at < served_at <= datetime.now(UTC):
        log.info("The lists of %s are from a later refresh, as of %s. They stay.", day, served_at.isoformat())
        return
    stored, last = load_model(storage, origin), nights.newest("recommendations", day)
    log.info("Using the %s model of %s, from run %s.", stored.name, origin.run_date, origin.run_id)
    wanted, is_tonights = whole_log_tables(settings), last and last.run_date >= origin.run_date
    needs_all_items = any(not is_tonights or nights.newest(name, day) != last for name in wanted)
    added = added_text_vectors(storage, manifest)
    with (
        refreshed(
            asked.spark, settings, stored, asked.at, {}, added, needs_all_items, output.had_members()
        ) as community,
        publishing(output, entry, record) as publication,
    ):
        community.enter_in(record)
        record.events_before, record.model, record.starting_model = asked.at, stored.name, origin.run_id
        publication.check_id_types(community.dataset.id_types)
        serving = manifest.latest().get("recommendations")
        night, current = (read_record(output.table_writer, run) for run in (last, serving))
        # The night's own gates have just passed its sources.
        current = night if ends_night else current
        faults = gates.check_sources(
            record.counts, gates.as_accepted(night, current, settings.gates), current, settings.gates
        )
        is_refreshed = not ends_night and serving and manifest.refresh_of(serving.run_date)
        if stored.log and is_refreshed and current.get("starting_model") == origin.run_id:
            faults = chain(faults, gates.check_new_events(record, current, stored.log["uncounted"], settings.gates))
        gates.enforce(faults, asked.force)
        store_titles(publication, community)
        if (days := settings.refresh.active_days) and (served := _served(output, manifest, origin, day, settings)):
            folders = {name: served.folder(name) for name in COPIED if storage.exists(served.folder(name))}
            community.served = {name: Served(storage.stored_table(folder), days) for name, folder in folders.items()}
        for table in community.list_tables:
            with community.progress.stage("recommend" if table == "recommendations" else f"write {table}"):
                if table in wanted and community.has_dropped_items:
                    assert last
                    _add_from_night(publication, community, stored, table, storage.read_table(last.folder(table)))
                else:
                    publication.add(table, community.rows(table))
        store_added_text_vectors(publication, community)
        store_item_facts(publication, community)
        community.enter_work_in(record)
        faults = gates.check_written_lists(publication, record, night, settings.gates, settings.recommend.top_n)
        gates.enforce(faults, asked.force)
        kept = UNGRADED_REFRESHES_KEPT if ends_night else REFRESHES_KEPT
        store_grades(publication, community, old_refreshes(manifest.after(entry, publication.tables), kept))
        # Now, while the lists before these are still the tables' present state, so that those stay readable.
        for table in community.list_tables if len(manifest.refreshes) >= REFRESHES_KEPT else ():
            output.table_writer.drop_history(table)
        has_exclusions = has_new_exclusions(community.dataset, stored.tables)
    remove_old_refreshes(output, kept)
    if has_exclusions:
        remove_excluded(output, settings, entry, asked.force)
    if (current_run := output.manifest().current) and current_run.run_date > day:
        log.warning("The lists of %s stay the current ones, less what is forbidden by now.", current_run.run_date)
        take_down(output, settings)


def refreshed_at(output: Output, manifest: Manifest, day: str) -> datetime | None:
    """The time of the refresh whose lists this date has."""
    return read_record(output.table_writer, manifest.refresh_of(day)).get("events_before")


def _served(output: Output, manifest: Manifest, origin: Entry, day: str, settings: Settings) -> Entry | None:
    """The lists that an idle user keeps: those being served, unless they come from an earlier model, or had
    another control group."""
    for run in (manifest.newest("recommendations", day), manifest.without_refreshes().newest("recommendations", day)):
        if run and run.run_date >= origin.run_date:
            record = read_record(output.table_writer, run)
            model = record["starting_model"] if run.command == "refresh" else origin.run_id
            if model == origin.run_id and (record.get("control") or 0) == settings.experiment.control:
                return run
    return None


def _add_from_night(
    publication: Publication, community: Community, stored: StoredModel, table: str, nightly: DataFrame
) -> None:
    inputs, settings = community.inputs, community.settings
    with closing(Frames(community.spark, settings.broadcast_rows)) as frames:
        bans = current_bans(frames, settings, [nightly, as_frame(stored.tables["kept_events"])])
        if table == "similar_items":
            new = community.table(table).join(nightly.where("rank = 1"), "item_id", "left_anti")
            rows = eligible_rows(nightly, table, bans).drop("run_id").union(new)
            rows = rows.repartitionByRange("item_id").sortWithinPartitions("item_id", "rank")
        else:
            with sql_settings(community.spark, reading_settings(settings)):
                met = inputs.events.where(F.col("time") < micros(community.cut)).select("user_id", "item_id").dropna()
                known = inputs.items and frames.keep(met.join(inputs.items, "item_id").select("user_id", "creator_id"))
            rows = eligible_rows(nightly, table, bans, known).drop("run_id")
        publication.add(table, rows)


def _no_model(day: str) -> InputError:
    return InputError(f"output: there is no model up to {day} to refresh the lists with. Start with `run`.")
