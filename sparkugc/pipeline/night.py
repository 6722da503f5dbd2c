"""The commands that publish a night's work, and the order of their stages."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import cached_property, partial
from hashlib import sha256
from importlib.metadata import version

from pyspark.sql import DataFrame, SparkSession

from sparkugc.config.schema import Settings
from sparkugc.data.reading.inputs import Inputs
from sparkugc.engine.connectors import warn_of_object_store
from sparkugc.engine.outages import is_disk_full
from sparkugc.engine.session import again_if_lost
from sparkugc.engine.spark import Table
from sparkugc.engine.stores import finish_deleting
from sparkugc.errors import InputError, TrainingError
from sparkugc.features.cache import FEATURE_TABLES
from sparkugc.models.registry import recommender_for
from sparkugc.output.layout import JOURNAL, TABLES
from sparkugc.output.manifest import MODEL, SIDE_COMMANDS, Entry, Manifest
from sparkugc.output.model_store import load_model, store_model
from sparkugc.output.output import Output, create_database, existing_output, open_output
from sparkugc.output.publication import Publication, publishing
from sparkugc.output.retention import remove_expired
from sparkugc.output.runs import RunRecord, new_run, read_record, sample_share
from sparkugc.output.workspace import Workspace
from sparkugc.pipeline import gates
from sparkugc.pipeline.api import Community
from sparkugc.pipeline.executors import check_device
from sparkugc.pipeline.export import exporting
from sparkugc.pipeline.grading import add_outcomes, remove_used_grades
from sparkugc.pipeline.item_tables import store_item_facts, store_titles
from sparkugc.pipeline.refresh import Refresh, publish_refresh, refreshed_at
from sparkugc.pipeline.stored_models import start_from, to_stored, use_model, use_text_vectors
from sparkugc.pipeline.takedown import apply_new_bans, remove_excluded, taking_down_if_refused
from sparkugc.pipeline.text_cache import added_text_vectors, store_added_text_vectors, stored_text_vectors
from sparkugc.progress import log
from sparkugc.times import micros

# Not every night has validation figures.
NIGHTS_COMPARED = 7


@dataclass(frozen=True)
class Night:
    """What a command is asked to do."""

    spark: SparkSession
    settings: Settings
    day: date
    force: bool = False
    inputs: Inputs | None = None  # already read, for several dates
    exports: bool = True


@again_if_lost
def run(night: Night) -> None:
    with started("run", night) as this:
        this.check_input()
        this.grade_and_store_titles()
        this.train()
        this.publish_lists()


@again_if_lost
def features(night: Night) -> None:
    with started("features", night) as this:
        this.publish(FEATURE_TABLES)


@again_if_lost
def train(night: Night) -> None:
    with started("train", night) as this:
        this.check_input()
        this.train()


@again_if_lost
def recommend(night: Night) -> None:
    with started("recommend", night) as this:
        this.check_input()
        this.grade_and_store_titles()
        assert this.origin
        stored = load_model(this.publication.storage, this.origin)
        log.info("Using the %s model of %s, from run %s.", stored.name, this.origin.run_date, this.origin.run_id)
        this.record.model, this.record.starting_model = stored.name, this.origin.run_id
        use_model(this.community, stored, added_text_vectors(this.publication.storage, this.publication.before))
        this.publish_lists()
        store_added_text_vectors(this.publication, this.community)


@dataclass
class Run:
    night: Night
    community: Community
    publication: Publication
    record: RunRecord
    # Features are computed and tables written one after another, beside the other stages, which often leave slots free.
    writer: ThreadPoolExecutor
    writes: list[Future[None]] = field(default_factory=list)
    has_lost_rows: bool = False  # to bans that came while it ran

    @cached_property
    def origin(self) -> Entry | None:
        """The stored model to rank with, or to go on from."""
        is_ranking = self.publication.run.command == "recommend"
        return self.publication.before.newest(MODEL, (self.night.day - timedelta(days=not is_ranking)).isoformat())

    def good_runs(self, table: str, count: int) -> list[gates.Record]:
        """The records of the last runs of earlier dates that have this table, the newest first."""
        runs = self.publication.before.without_refreshes().history(
            table, (self.night.day - timedelta(days=1)).isoformat()
        )
        return [read_record(self.publication.output.table_writer, run) for run in runs[:count]]

    def last_good(self, table: str) -> gates.Record:
        return next(iter(self.good_runs(table, 1)), {})

    def check_input(self) -> None:
        settings, dataset, publication = self.night.settings, self.community.dataset, self.publication
        product = MODEL if publication.run.command == "train" else "recommendations"
        before, table_writer, day = (
            publication.before.without_refreshes(),
            publication.output.table_writer,
            publication.run.run_date,
        )
        # Until a command has a run of its own kind behind it, it is held against the other kind.
        tables = (product, MODEL, "recommendations")
        newest, current = (
            read_record(table_writer, next(filter(None, (before.newest(table, up_to) for table in tables)), None))
            for up_to in (day, "9999")
        )
        # A date that is run again with less than it had is checked, even if it is the output's first.
        last = self.last_good(product) or (newest if newest.get("events", 0) > dataset.counts["events"] else {})
        if sample_share(newest) != settings.input.interactions.sample_users:
            newest, last = {}, {}
        sources = gates.check_sources(dataset.counts, newest, current, settings.gates)
        gates.enforce([*sources, *gates.check_volume(dataset, last, settings)], self.night.force)

    def train(self) -> None:
        community, settings, record = self.community, self.night.settings, self.record
        record.model = settings.model.name
        if self.origin and settings.train.warm_start:
            start_from(community, load_model(self.publication.storage, self.origin))
        if community.text_probe:
            use_text_vectors(community, stored_text_vectors(self.publication.storage, self.publication.before))
        used = recommender_for(settings.model.name).features_used(settings)
        for feature in used:
            self._in_turn(partial(self._add, feature))
        model = community.model
        record.starting_model = self.origin.run_id if self.origin and model.is_warm else None
        record.chosen, record.validation = dict(model.history.chosen), model.history.validation
        earlier = [other for other in self.good_runs(MODEL, NIGHTS_COMPARED) if other.get("model") == model.name]
        gates.enforce(gates.check_quality(record.validation, model.is_warm, earlier, settings.gates), self.night.force)
        self.publish(table for table in model.tables if table in TABLES and table not in used)
        published = [table for table in model.tables if table in TABLES]
        self.publish(["unusual_accounts"] if community.dataset.unusual_accounts else [])

        # The model is stored beside the ranking, and both need the feeds' views.
        _ = community.feeds

        @community.progress.stage("write model")
        def store() -> None:
            store_model(self.publication, to_stored(community, published), published)

        self._in_turn(store)

    def publish_lists(self) -> None:
        community, settings, publication = self.community, self.night.settings, self.publication
        self.publish(community.list_tables)
        self.finish_writing()
        if community.dataset.log.has_times:
            self.record.chosen["half_life_days"] = community.features.trending.figures["half_life"]
        cut = micros(community.cut)
        self.has_lost_rows = apply_new_bans(publication, settings, community.inputs, community.dataset, cut)
        last, top_n = self.last_good("recommendations"), settings.recommend.top_n
        faults = gates.check_written_lists(publication, self.record, last, settings.gates, top_n)
        gates.enforce(faults, self.night.force)

    def publish(self, tables: Iterable[str]) -> None:
        for table in tables:
            self._in_turn(partial(self._add, table, self.community.rows(table)))

    def add_beside(self, add: Callable[[Publication, Community], None]) -> None:
        self._in_turn(partial(add, self.publication, self.community))

    def grade_and_store_titles(self) -> None:
        """Both read the input again, so they come before training, during which the site may overwrite it."""
        self.add_beside(store_titles)
        if self.community.dataset.log.has_times:
            self.add_beside(add_outcomes)

    def finish_writing(self) -> None:
        for write in self.writes:
            write.result()

    def _add(self, table: str, rows: DataFrame | Table | None = None) -> None:
        rows = self.community.rows(table) if rows is None else rows
        # Scoring is lazy: it happens while its table is written.
        with self.community.progress.stage("recommend" if table == "recommendations" else f"write {table}"):
            self.publication.add(table, rows)

    def _in_turn(self, write: Callable[[], None]) -> None:
        earlier = self.writes[-1:]

        def unless_one_failed() -> None:
            for other in earlier:
                other.result()
            write()

        self.writes.append(self.writer.submit(unless_one_failed))


@contextmanager
def started(command: str, night: Night) -> Iterator[Run]:
    """Read and check the input, take the output, and publish what the block adds."""
    spark, settings = night.spark, night.settings
    entry, record = new_run(command, settings, night.day)
    found = existing_output(spark, settings)
    manifest = found.manifest() if found else Manifest()
    if command == "recommend" and not manifest.newest(MODEL, entry.run_date):
        raise InputError(f"output: there is no model up to {night.day}. Start with `train` or `run`.")
    if found:
        found.refuse_trial(settings, entry)
    if command != "features":
        check_device(spark, settings)
    with ExitStack() as stack:
        # Creating or locking the output writes to it, so for a new one that waits until the input has proved sound.
        in_use = found if found and (manifest.current or found.storage.exists(JOURNAL)) else None
        if in_use:
            stack.enter_context(in_use.storage.lock())
        community = stack.enter_context(read_community(night, record, found))
        # Even one that is in use may have been given a new database.
        if found:
            create_database(spark, settings)
        output = found or open_output(spark, settings)
        storage = output.storage
        if not storage.renames_folders:
            warn_of_object_store(spark, settings, storage.root)
        if not in_use:
            stack.enter_context(storage.lock())
        if night.exports:
            stack.enter_context(exporting(output, settings))
        with taking_down_if_refused(output, settings), publishing(output, entry, record) as publication:
            this = Run(night, community, publication, record, ThreadPoolExecutor(1))
            publication.check_id_types(community.dataset.id_types)
            workspace = Workspace(storage, entry.run_id, _work_key(this))
            record.resumed = workspace.is_resumed
            try:
                with community.progress.stage("checkpoint"):
                    community.work_in(workspace)
                try:
                    this.add_beside(store_item_facts)
                    yield this
                    this.finish_writing()
                finally:
                    this.writer.shutdown(cancel_futures=True)
                    finish_deleting()
                    community.enter_work_in(record)
            except Exception as error:
                # The same run would fail the same way, or the disk needs the room.
                if isinstance(error, InputError | TrainingError) or is_disk_full(error):
                    workspace.clear()
                raise
        workspace.clear()
        remove_used_grades(publication, community)
        served_at = refreshed_at(output, publication.before, entry.run_date)
        try:
            if "recommendations" in publication.tables and (served_at or this.has_lost_rows):
                with taking_down_if_refused(output, settings):
                    publish_refresh(output, Refresh(spark, settings, served_at or community.cut, night.force), True)
        finally:
            remove_excluded(output, settings, entry, night.force)
            if settings.output.keep_days and command not in SIDE_COMMANDS:
                remove_expired(output, settings.output.keep_days, entry, publication.before)


def read_community(night: Night, record: RunRecord, output: Output | None = None) -> Community:
    had_members = bool(output and output.had_members())
    community = Community(
        inputs=night.inputs, settings=night.settings, date=night.day, spark=night.spark, had_members=had_members
    )
    community.enter_in(record)
    return community


def _work_key(this: Run) -> str:
    """All that decides a run's intermediate results. Resources do not, so a retry may be given more."""
    run, settings = this.publication.run, this.night.settings.model_dump(exclude={"spark", "gates", "output"})
    deciding = [version("sparkugc"), run.command, run.run_date, settings, this.origin and this.origin.run_id]
    return sha256(json.dumps([*deciding, this.community.dataset.digest]).encode()).hexdigest()
