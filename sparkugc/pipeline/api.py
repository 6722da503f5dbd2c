"""DataFrames in, DataFrames out, on the caller's session. The commands are built on this."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from datetime import date as Date
from functools import cached_property, partial
from typing import Any, Self

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema

from sparkugc.config.loading import local_date, parse_settings, run_date, run_time
from sparkugc.config.schema import Input, NaiveBayes, Settings
from sparkugc.data.accounts import report_accounts
from sparkugc.data.audiences import refuse_unmatched
from sparkugc.data.build import build_dataset
from sparkugc.data.condensed import without_dropped
from sparkugc.data.reading.inputs import Inputs, read_inputs
from sparkugc.engine.frames import Frames
from sparkugc.engine.schemas import schema_of
from sparkugc.engine.session import count_tasks
from sparkugc.engine.spark import SparkEngine, Table
from sparkugc.engine.stores import Store
from sparkugc.engine.versions import check_spark
from sparkugc.errors import InputError, SpellingError, suggestion
from sparkugc.evaluation.protocols import Protocol
from sparkugc.features.cache import FEATURE_TABLES, Features, Given
from sparkugc.models import tables
from sparkugc.models.base import Fitted
from sparkugc.models.feeds import Feeds
from sparkugc.models.registry import recommender_for
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.model_store import StoredModel
from sparkugc.output.runs import RunRecord
from sparkugc.pipeline.executors import check_device, probe_text_model
from sparkugc.pipeline.refresh_input import condensed_inputs, whole_log_tables
from sparkugc.pipeline.stored_models import TextVectors, to_stored, use_model
from sparkugc.progress import Progress, log
from sparkugc.retrieval.ranker import Ranker
from sparkugc.retrieval.scan import ListOptions
from sparkugc.times import micros, start_of

# Their libraries take seconds to import, which the nightly job should not pay.
lazy from sparkugc.evaluation.comparison import Comparison, compare_models
lazy from sparkugc.evaluation.tuning import Tuned, tune_models

PROMISED_RECALL = 0.95
# The tables in which `refresh.active_days` spares the idle users a new ranking.
COPIED = ("recommendations", "feeds")


class Community:
    """A site's log as of one date, with the tables that follow from it.

    Features and the model are computed once, when a table first needs them, and are held by the
    executors until `close`. The frames that `table` gives are valid until then.
    """

    def __init__(
        self,
        interactions: DataFrame | None = None,
        items: DataFrame | None = None,
        *,
        settings: Mapping[str, Any] | Settings | None = None,
        date: Date | str | None = None,
        spark: SparkSession | None = None,
        inputs: Inputs | None = None,
        at: datetime | None = None,
        had_members: bool = False,
        **other_inputs: DataFrame,
    ) -> None:
        """The commands pass `inputs` that they have opened, and for a refresh the cut `at` in place of a date.

        Where an earlier run `had_members`, it is for the gates to refuse memberships that no longer match anything.
        """
        self.settings = parse_settings(settings or {})
        zone = self.settings.timezone
        self.date = local_date(at, zone) if at else run_date(date, zone)
        self.cut = at or start_of(self.date, zone)
        self._given = _checked_frames(interactions=interactions, items=items, **other_inputs)
        spark = spark or (interactions.sparkSession if interactions is not None else SparkSession.active())
        check_spark(spark)
        self.spark, self.progress = spark, Progress(partial(count_tasks, spark))
        self._engine = SparkEngine(spark, progress=self.progress)
        self._frames = Frames(spark, self.settings.broadcast_rows)
        try:
            with self.progress.stage("read"):
                self.inputs = inputs or read_inputs(spark, self.settings, self._given)
                wanted = without_dropped(self._frames, self.inputs, self.settings, micros(self.cut))
                self.indexed_items = wanted.items  # fewer than the input's, where the log is condensed
                dataset = build_dataset(self._engine.scope("read"), self._frames, wanted, self.settings, self.cut)
                if not had_members:
                    refuse_unmatched(dataset.counts)
                self.text_probe = probe_text_model(spark, self.settings)
        except BaseException:
            self.close()
            raise
        report_accounts(() if self.inputs.carried else dataset.unusual_accounts)
        self.dataset = replace(dataset, log=replace(dataset.log, engine=self._engine))
        self.features = Features(self.dataset.log, self.settings, Given(self.text_probe))
        self.served: dict[str, tables.Served] = {}  # by table, for a refresh that copies idle users' lists
        self.start: Fitted | None = None  # an earlier model for fitting to go on from
        self.stored: StoredModel | None = None  # one that is used in place of fitting

    def table(self, name: str) -> DataFrame:
        """A table as `run` publishes it, without `run_id` and `run_date`."""
        rows = self.rows(name)
        return rows.frame if isinstance(rows, Table) else rows

    def rows(self, name: str) -> DataFrame | Table:
        """The same, in the form that is quickest to write."""
        if name in FEATURE_TABLES:
            return tables.by_id(self.dataset, name, self.features.table(name, self._counting))
        if name == "unusual_accounts":
            schema = schema_of("user_id user, events long, items long", user=self.dataset.id_types["user"])
            # From a list, Spark would start a second set of Python workers.
            rows = [account._asdict() for account in self.dataset.unusual_accounts]
            return self.spark.createDataFrame(pa.Table.from_pylist(rows, to_arrow_schema(schema)), schema).coalesce(1)
        if name in LIST_TABLES:
            return self._lists(name)
        if name not in self.model.tables:
            known = [*LIST_TABLES, *FEATURE_TABLES, *self.model.tables]
            raise InputError(f"{self.model.name} has no table {name!r}. {suggestion(name, known)}")
        return tables.by_id(self.dataset, name, self.model.blocks)

    @cached_property
    def model(self) -> Fitted:
        check_device(self.spark, self.settings)
        return recommender_for(self.settings.model.name).fit(self.features, self.settings, self.start)

    @property
    def approximations(self) -> dict[str, float]:
        """What the tables so far have estimated in place of computing it."""
        return self.features.approximations | dict(self.ranker.approximations if "ranker" in vars(self) else {})

    @cached_property
    def ranker(self) -> Ranker:
        ranker = recommender_for(self.model.name).ranker(self.model, self.features, self.settings)
        if recall := ranker.approximations.get("retrieval_recall"):
            advice = ' Consider recommend.retrieval = "exact".' if recall < PROMISED_RECALL else ""
            log.info("Retrieval is approximate, and finds %.3f of a sample's exact lists.%s", recall, advice)
        return ranker

    @cached_property
    def feeds(self) -> Feeds:
        return Feeds.of(self.dataset, self.features, self.settings)

    @property
    def has_dropped_items(self) -> bool:
        """Whether this is a refresh whose log has only the items that the model can propose, and new ones."""
        return bool(self.inputs.carried and self.inputs.carried.dropped_items is not None)

    @property
    def uses_content(self) -> bool:
        is_wanted = self.settings.recommend.similar_items or recommender_for(self.model.name).uses_content(self.model)
        return self.dataset.log.has_content and bool(is_wanted)

    @property
    def embeds_text(self) -> bool:
        return bool(self.text_probe) and self.uses_content

    def refresh(
        self,
        at: datetime | str | None = None,
        interactions: DataFrame | None = None,
        items: DataFrame | None = None,
        **other_inputs: DataFrame,
    ) -> Community:
        """The same site as of a later time, now by default, with this model and no training.

        An input that is not given again is read again. The result must be closed before this one is.
        """
        moment, stored = run_time(at, self.settings.timezone), to_stored(self)
        if moment < self.cut:
            raise InputError(f"The time {moment.isoformat()} is before the model's, {self.cut.isoformat()}.")
        given = self._given | _checked_frames(interactions=interactions, items=items, **other_inputs)
        later = refreshed(
            self.spark,
            self.settings,
            stored,
            moment,
            given,
            (),
            bool(whole_log_tables(self.settings)),
            self.dataset.log.has_audiences,
        )
        if days := self.settings.refresh.active_days:
            later.served = {name: tables.Served(self.rows(name), days) for name in COPIED if name in self.list_tables}
        return later

    @property
    def list_tables(self) -> list[str]:
        """The tables of lists that the settings switch on."""
        switches = self._switches
        return [name for name in LIST_TABLES if name not in switches or switches[name][0]]

    def evaluate(self) -> Comparison:
        """Compare the models of `evaluate.models`."""
        check_device(self.spark, self.settings)
        return compare_models(self.protocol, self.progress)

    def tune(self) -> list[Tuned]:
        """Search the settings of each of `tune.models`. The best model comes first."""
        check_device(self.spark, self.settings)
        return tune_models(self.protocol, self.progress)

    @property
    def protocol(self) -> Protocol:
        return Protocol(self.inputs, self.dataset, self.settings, self.date, self.features)

    def work_in(self, store: Store) -> None:
        """From now on keep the log, and all that follows from it, outside the executors."""
        lasting = SparkEngine(self.spark, store, self.progress)
        moved = replace(self.dataset.log, engine=lasting, blocks=lasting.keep("log", self.dataset.log.blocks))
        self.dataset, self.features = (
            replace(self.dataset, log=moved),
            Features(moved, self.settings, self.features.given),
        )
        self.close()
        self._engine = lasting

    def enter_in(self, record: RunRecord) -> None:
        """What the input held."""
        dataset, counts = self.dataset, dict(self.dataset.counts)
        if self.inputs.carried and self.stored:
            counts |= {name: counts[name] + count for name, count in self.stored.log["uncounted"].items()}
        log.info("%s: %s.", self.date, ", ".join(f"{counts[name]:,} {name}" for name in ("users", "items", "pairs")))
        if dataset.log.has_times:
            record.events_before = self.cut
            record.last_event_at = self.cut.astimezone(UTC) - timedelta(days=dataset.last_event_age)
        record.counts, record.dropped, record.stage_seconds = counts, dataset.dropped, self.progress.seconds

    def enter_work_in(self, record: RunRecord) -> None:
        """What the tables so far have counted and estimated."""
        record.approximations = self.approximations
        record.counts |= self.features.counts
        record.control = self.settings.experiment.control or None

    @property
    def _counting(self) -> NaiveBayes:
        return recommender_for(self.settings.model.name).counting(self.settings, self.dataset.log.items.count)

    @property
    def _switches(self) -> dict[str, tuple[object, str]]:
        """For each table of lists that may be off: its setting's value, and how to set it."""
        chosen, feeds = self.settings.recommend, (self.settings.feeds, "Describe a feed under [feeds.NAME].")
        return {
            "similar_items": (chosen.similar_items, "Set recommend.similar_items to the length of its lists."),
            "recommended_creators": (chosen.creators, "Set recommend.creators to the length of its lists."),
            **dict.fromkeys(("feeds", "feed_fallback"), feeds),
        }

    def _lists(self, name: str) -> Table:
        chosen, dataset = self.settings.recommend, self.dataset
        if name not in self.list_tables:
            raise InputError(f"{name} is switched off. {self._switches[name][1]}")
        if name == "feeds":
            return self.feeds.lists(self.model, self.served.get(name))
        if name == "feed_fallback":
            return self.feeds.fallback()
        if name == "fallback":
            return tables.fallback(dataset, self.features.trending, chosen)
        if name == "similar_items":
            return tables.similar_items(dataset, self.features, self.features.cooccurrence(self._counting), chosen)
        if name == "recommended_creators":
            ranker = recommender_for(self.model.name).creator_ranker(self.model, self.features, self.settings)
            return tables.recommended_creators(dataset, ranker, chosen.creators or 0)
        options = ListOptions.of(chosen, self.settings.experiment.control)
        return tables.recommendations(dataset, self.ranker, options, self.served.get(name))

    def close(self) -> None:
        self._engine.close()
        self._frames.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def refreshed(
    spark: SparkSession,
    settings: Settings,
    stored: StoredModel,
    at: datetime,
    given: Mapping[str, DataFrame],
    added: Sequence[TextVectors],
    needs_all_items: bool,
    had_members: bool,
) -> Community:
    """The site as of `at`, with this model."""

    def opened(inputs: Inputs | None) -> Community:
        community = Community(settings=settings, spark=spark, inputs=inputs, at=at, had_members=had_members, **given)  # type: ignore[arg-type]
        try:
            community.features.given = replace(community.features.given, half_life=stored.log.get("half_life"))
            use_model(community, stored, added)
            if settings.refresh.active_days and not community.dataset.log.has_times:
                raise InputError("refresh.active_days needs times, and the log has none. Drop it.")
        except BaseException:
            community.close()
            raise
        return community

    check_device(spark, settings)
    if inputs := condensed_inputs(spark, settings, stored, at, given, needs_all_items):
        try:
            community = opened(inputs)
        except SpellingError:
            # The condensed log lacks the excluded users and the old items, so a rule's id may only seem misspelt.
            log.info("A rule names an id that resembles another, so the log is read whole.")
            return opened(None)
        if not (stored.log["shows_dropped"] and community.ranker.may_run_short):
            return community
        community.close()
        log.info("Some list needs items that the model's pool lacks, so the log is read whole.")
    return opened(None)


def _checked_frames(**frames: DataFrame | None) -> dict[str, DataFrame]:
    for name in frames.keys() - Input.model_fields.keys():
        raise InputError(f"There is no input {name!r}. {suggestion(name, Input.model_fields)}")
    given = {name: frame for name, frame in frames.items() if frame is not None}
    for name, frame in given.items():
        if not isinstance(frame, DataFrame):
            raise InputError(f"{name} is not a Spark DataFrame. Make one with spark.createDataFrame.")
    return given
