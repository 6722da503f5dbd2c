"""The commands that publish, and the order of their stages."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from pyspark.sql import SparkSession

from sparkugc.api import Community
from sparkugc.config.schema import Settings
from sparkugc.config.secrets import settings_json
from sparkugc.dataset.build import start_of
from sparkugc.errors import InputError
from sparkugc.features.shared import FEATURE_TABLES
from sparkugc.lake.layout import TABLES, check_output_apart
from sparkugc.lake.manifest import Entry, Manifest
from sparkugc.lake.model_store import load_model, store_model
from sparkugc.lake.publication import Publication, publishing
from sparkugc.lake.runs import RunRecord
from sparkugc.lake.storage import Storage, open_storage
from sparkugc.progress import log
from sparkugc.recommenders import recommender_for
from sparkugc.training.job import check_device


@dataclass(frozen=True)
class Run:
    community: Community
    publication: Publication
    record: RunRecord

    def publish(self, tables: Iterable[str]) -> None:
        for table in tables:
            frame = self.community.table(table)
            # Scoring is lazy: it happens while its table is written.
            with self.community.progress.stage("recommend" if table == "recommendations" else f"write {table}"):
                self.publication.add(table, frame)

    def publish_lists(self) -> None:
        self.publish(self.community.list_tables)
        if self.community.dataset.has_times:
            self.record.chosen["half_life_days"] = self.community.features.trending.half_life


def run(spark: SparkSession, settings: Settings, day: date) -> None:
    with started("run", spark, settings, day) as this:
        _train(this)
        this.publish_lists()


def features(spark: SparkSession, settings: Settings, day: date) -> None:
    with started("features", spark, settings, day) as this:
        this.publish(FEATURE_TABLES)


def train(spark: SparkSession, settings: Settings, day: date) -> None:
    with started("train", spark, settings, day) as this:
        _train(this)


def recommend(spark: SparkSession, settings: Settings, day: date) -> None:
    storage = open_output(spark, settings)
    origin = Manifest.read(storage).model_up_to(day.isoformat())
    if origin is None:
        raise InputError(f"output.path: {storage.root} has no model up to {day}. Start with `train` or `run`.")
    stored = load_model(storage, origin)
    log.info("Using the %s model of %s, from run %s.", stored.name, origin.run_date, origin.run_id)
    with started("recommend", spark, settings, day) as this:
        this.record.model, this.record.starting_model = stored.name, origin.run_id
        this.community.use_model(stored)
        this.publish_lists()


@contextmanager
def started(command: str, spark: SparkSession, settings: Settings, day: date) -> Iterator[Run]:
    """Read and check the input, take the output, and publish what the block adds."""
    entry, record = new_run(command, settings, day)
    storage = open_output(spark, settings)
    if command in ("run", "train"):
        check_device(spark, settings)
    with ExitStack() as stack:
        # Locking writes to the output, so a new one is locked only once the input has proved sound.
        in_use = Manifest.read(storage).current is not None
        if in_use:
            stack.enter_context(storage.lock())
        community = stack.enter_context(read_community(spark, settings, day, record))
        if not in_use:
            stack.enter_context(storage.lock())
        yield Run(community, stack.enter_context(publishing(storage, entry, record)), record)


def new_run(command: str, settings: Settings, day: date) -> tuple[Entry, RunRecord]:
    now = datetime.now(UTC)
    entry = Entry(f"{now:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}", day.isoformat(), command)
    return entry, RunRecord(started_at=now, settings=settings_json(settings))


def open_output(spark: SparkSession, settings: Settings) -> Storage:
    check_output_apart(spark, settings)
    storage = open_storage(spark, str(settings.output.path))
    Manifest.read(storage)  # Refuses another program's folder, or a newer format, before any work is done.
    return storage


def read_community(spark: SparkSession, settings: Settings, day: date, record: RunRecord) -> Community:
    community = Community(settings=settings, date=day, spark=spark)
    dataset = community.dataset
    log.info(f"{day}: {dataset.user_count:,} users, {dataset.item_count:,} items, {dataset.pair_count:,} pairs.")
    record.events_before = start_of(day, settings.timezone) if dataset.has_times else None
    record.counts, record.dropped, record.stage_seconds = dataset.counts, dataset.dropped, community.progress.seconds
    return community


def _train(this: Run) -> None:
    community = this.community
    this.record.model = community.settings.model.name
    used = recommender_for(this.record.model).features_used(community.settings)
    storage = this.publication.storage
    earlier = Manifest.read(storage).model_up_to((community.date - timedelta(days=1)).isoformat())
    if earlier and community.settings.train.warm_start:
        community.start_from(load_model(storage, earlier))
    model = community.model
    this.record.starting_model = earlier.run_id if earlier and model.is_warm else None
    this.record.chosen, this.record.validation = dict(model.course.chosen), model.course.validation
    this.publish([*used, *(table for table in model.tables if table in TABLES and table not in used)])
    with community.progress.stage("write model"):
        store_model(this.publication, community.stored_model())
