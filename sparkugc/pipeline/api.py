"""DataFrames in, DataFrames out, on the caller's session. The commands are built on this."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from datetime import date as Date
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema

from sparkugc.config.loading import local_date, parse_settings, run_date, run_time
from sparkugc.config.schema import Input, NaiveBayes, Settings
from sparkugc.data.accounts import report_accounts
from sparkugc.data.build import build_dataset, micros, start_of
from sparkugc.data.condensed import condensed_tables, describe_log, read_since, without_dropped
from sparkugc.data.reading.inputs import Inputs, read_inputs
from sparkugc.engine.engine import Blocks
from sparkugc.engine.frames import Frames
from sparkugc.engine.schemas import schema_of
from sparkugc.engine.session import count_tasks
from sparkugc.engine.spark import Rows, SparkEngine, Table
from sparkugc.engine.stores import Store
from sparkugc.engine.versions import check_spark
from sparkugc.errors import InputError, suggestion
from sparkugc.evaluation.protocols import Protocol
from sparkugc.features.cache import FEATURE_TABLES, Features
from sparkugc.features.text_vectors import is_same_model
from sparkugc.models import tables
from sparkugc.models.base import Fitted
from sparkugc.models.blend.older_history import OLDER_TABLES
from sparkugc.models.registry import recommender_for
from sparkugc.models.warm_start import content_settings, fingerprint
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.model_store import StoredModel
from sparkugc.output.runs import RunRecord
from sparkugc.pipeline.executors import check_device, probe_text_model
from sparkugc.progress import Progress, log
from sparkugc.retrieval.ranker import Ranker

# Their libraries take seconds to import, which the nightly job should not pay.
lazy from sparkugc.evaluation.comparison import Comparison, compare_models
lazy from sparkugc.evaluation.tuning import Tuned, tune_models

PROMISED_RECALL = 0.95
# The stored tables of which a condensed log has a copy with its kept items alone, as kept_NAME.
NARROWED = ("item_state", "item_totals", "cooccurrence", "text_vectors")


class TextVectors(NamedTuple):
    kind: str
    rows: Rows
    probe: list[int]  # of the text model that made them

    @classmethod
    def of(cls, stored: StoredModel) -> list[Self]:
        rows = stored.tables.get("text_vectors")
        return [] if rows is None else [cls("text_vectors", rows, stored.figures["text_probe"])]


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
        **other_inputs: DataFrame,
    ) -> None:
        """The commands pass `inputs` that they have opened, and for a refresh the cut `at` in place of a date."""
        self.settings = settings if isinstance(settings, Settings) else parse_settings(settings or {})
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
                if self.settings.content.model and self.inputs.items is None:
                    raise InputError("content.model has no items table whose text it could embed.")
                wanted = without_dropped(self._frames, self.inputs, self.settings, micros(self.cut))
                dataset = build_dataset(self._engine.scope("read"), self._frames, wanted, self.settings, self.cut)
                self.text_probe = probe_text_model(spark, self.settings)
        except BaseException:
            self.close()
            raise
        report_accounts(() if self.inputs.carried else dataset.unusual_accounts)
        self.dataset = replace(dataset, log=replace(dataset.log, engine=self._engine))
        self.features = Features(self.dataset.log, self.settings, Blocks(figures={"text_probe": self.text_probe}))
        self.served: tables.Served | None = None
        self._start: Fitted | None = None
        self._stored: StoredModel | None = None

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
        return recommender_for(self.settings.model.name).fit(self.features, self.settings, self._start)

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

    @property
    def has_dropped_items(self) -> bool:
        """Whether this is a refresh whose log has only the items that the model can propose, and new ones."""
        return bool(self.inputs.carried and self.inputs.carried.dropped_items is not None)

    @property
    def embeds_text(self) -> bool:
        return bool(self.text_probe) and self._uses_content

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
        moment, stored = run_time(at, self.settings.timezone), self.stored_model()
        if moment < self.cut:
            raise InputError(f"The time {moment.isoformat()} is before the model's, {self.cut.isoformat()}.")
        given = self._given | _checked_frames(interactions=interactions, items=items, **other_inputs)
        later = refreshed(self.spark, self.settings, stored, moment, given, (), bool(whole_log_tables(self.settings)))
        if days := self.settings.refresh.active_days:
            later.served = tables.Served(self.rows("recommendations"), days)
        return later

    @property
    def list_tables(self) -> list[str]:
        """The tables of lists that the settings switch on."""
        return [name for name, table in LIST_TABLES.items() if getattr(self.settings.recommend, table.length)]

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
        if self.inputs.carried and self._stored:
            counts |= {name: counts[name] + count for name, count in self._stored.log["uncounted"].items()}
        log.info("%s: %s.", self.date, ", ".join(f"{counts[name]:,} {name}" for name in ("users", "items", "pairs")))
        if dataset.log.has_times:
            record.events_before = self.cut
            record.last_event_at = self.cut.astimezone(UTC) - timedelta(days=dataset.last_event_age)
        record.counts, record.dropped, record.stage_seconds = counts, dataset.dropped, self.progress.seconds

    def stored_model(self, published: Collection[str] = ()) -> StoredModel:
        """The model as it goes to the lake, less the tables that are there already, with the condensed log."""
        if self._stored:
            return self._stored
        dataset, model, features = self.dataset, self.model, self.features
        rows: dict[str, Rows] = {name: self.rows(name) for name in model.tables if name not in published}
        figures = {**model.figures, "settings": fingerprint(self.settings)}
        if self._uses_content:
            rows |= tables.content_tables(dataset, features)
            figures |= {"text_probe": self.text_probe, "embedding_width": dataset.log.embedding_width}
        if not dataset.log.has_times:
            return StoredModel(model.name, rows, figures)
        condensed = recommender_for(model.name).condense(model, features, self.settings)
        rows |= condensed_tables(dataset, condensed.only("kept"))
        if condensed.sources:
            blocks = model.blocks + (features.text_vectors if self.embeds_text else Blocks())
            kept = tables.narrowed(dataset, blocks.only(*NARROWED), self._engine.share(condensed.only("kept")))
            rows |= {f"kept_{name}": tables.by_id(dataset, name, kept) for name in NARROWED[: 3 + self.embeds_text]}
            rows |= {name: tables.by_id(dataset, name, condensed) for name in OLDER_TABLES[: 2 + self._uses_content]}
        described = describe_log(dataset, self.inputs, self.settings, condensed.figures)
        return StoredModel(model.name, rows, figures, described | {"half_life": features.trending.figures["half_life"]})

    def use_model(self, stored: StoredModel, added: Sequence[TextVectors] = ()) -> None:
        """Rank with a model from the lake instead of fitting one."""
        recommender, self._stored = recommender_for(stored.name), stored
        wanted = {*recommender.ranking_tables, *(recommender.vector_tables if self.settings.recommend.creators else ())}
        if self.has_dropped_items:
            kept = {name: stored.tables[f"kept_{name}"] for name in NARROWED if f"kept_{name}" in stored.tables}
            stored, wanted = (
                replace(stored, tables={**stored.tables, **kept}),
                {*recommender.ranking_tables, *OLDER_TABLES},
            )
        self.model = self._loaded(stored, wanted)
        if recommender.uses_content(self.model):
            self._check_content(stored.figures)
            axes = tables.to_blocks(self.dataset, "content_axes", {"content_axes": stored.tables["content_axes"]})
            self.features.given += axes.with_figures(has_axes=True)
        self.use_text_vectors([*TextVectors.of(stored), *added])

    def use_text_vectors(self, earlier: Sequence[TextVectors]) -> None:
        """Those that the same text model has made are not made again."""
        usable = {each.kind: each.rows for each in earlier if is_same_model(each.probe, self.text_probe)}
        self.features.given += tables.to_blocks(self.dataset, "text_cache", usable)

    def text_vectors(self, kind: str) -> Table:
        return tables.by_id(self.dataset, kind, self.features.text_vectors)

    def start_from(self, stored: StoredModel) -> None:
        """Let fitting go on from an earlier date's model, if its settings fit."""
        if stored.figures.get("settings") == fingerprint(self.settings):
            self._start = self._loaded(stored, recommender_for(stored.name).starting_tables)

    @property
    def _counting(self) -> NaiveBayes:
        return recommender_for(self.settings.model.name).counting(self.settings, self.dataset.log.items.count)

    @property
    def _uses_content(self) -> bool:
        is_wanted = self.settings.recommend.similar_items or recommender_for(self.model.name).uses_content(self.model)
        return self.dataset.log.has_content and bool(is_wanted)

    def _check_content(self, figures: Mapping[str, Any]) -> None:
        width, changed = self.dataset.log.embedding_width, None
        if (then := figures["settings"]["content"]) != content_settings(self.settings):
            changed = f"the content settings {then}"
        elif not is_same_model(figures["text_probe"], self.text_probe):
            changed = "another version of content.model"
        elif width and figures["embedding_width"] not in (0, width):
            changed = f"embeddings of {figures['embedding_width']:,} numbers, and not {width:,}"
        if changed:
            raise InputError(f"The stored model was trained with {changed}. Go back to that, or train anew with `run`.")

    def _loaded(self, stored: StoredModel, wanted: Collection[str]) -> Fitted:
        rows, blocks = {name: table for name, table in stored.tables.items() if name in wanted}, Blocks()
        if rows:
            with self.progress.stage("read model"):
                blocks = tables.to_blocks(self.dataset, "stored_model", rows)
        return Fitted(stored.name, list(rows), blocks, stored.figures, is_stored=True)

    def _lists(self, name: str) -> Table:
        chosen, dataset, key = self.settings.recommend, self.dataset, LIST_TABLES[name].length
        if not (length := getattr(chosen, key)):
            raise InputError(f"{name} is switched off. Set recommend.{key} to the length of its lists.")
        if name == "fallback":
            return tables.fallback(dataset, self.features.trending, chosen)
        if name == "similar_items":
            return tables.similar_items(dataset, self.features, self.features.cooccurrence(self._counting), chosen)
        if name == "recommended_creators":
            ranker = recommender_for(self.model.name).creator_ranker(self.model, self.features, self.settings)
            return tables.recommended_creators(dataset, ranker, length)
        return tables.recommendations(dataset, self.ranker, chosen, self.served)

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
    reads_whole_log: bool,
) -> Community:
    """The site as of `at`, with this model. Its condensed log stands for the earlier events wherever it can."""

    def opened(inputs: Inputs | None) -> Community:
        community = Community(settings=settings, spark=spark, inputs=inputs, at=at, **given)  # type: ignore[arg-type]
        try:
            community.features.given = community.features.given.with_figures(half_life=stored.log.get("half_life"))
            community.use_model(stored, added)
            if settings.refresh.active_days and not community.dataset.log.has_times:
                raise InputError("refresh.active_days needs times, and the log has none. Drop it.")
        except BaseException:
            community.close()
            raise
        return community

    check_device(spark, settings)
    is_usable = (
        stored.log and stored.log["cut"] <= micros(at) and not (reads_whole_log and "dropped_items" in stored.tables)
    )
    if is_usable and (inputs := read_since(spark, settings, given, stored.log, stored.tables)):
        community = opened(inputs)
        if not (stored.log["shows_dropped"] and community.ranker.may_run_short):
            return community
        community.close()
        log.info("Some list needs items that the model's pool lacks, so the log is read whole.")
    elif "cut" in stored.log or stored.figures.get("cut"):
        log.info("What the night has stored does not serve these settings and rules, so the log is read whole.")
    return opened(None)


def whole_log_tables(settings: Settings) -> list[str]:
    """The lists that are switched on, and that a log without its dropped items cannot give."""
    names = ("similar_items", "recommended_creators")
    return [name for name in names if getattr(settings.recommend, LIST_TABLES[name].length)]


def _checked_frames(**frames: DataFrame | None) -> dict[str, DataFrame]:
    for name in frames.keys() - Input.model_fields.keys():
        raise InputError(f"There is no input {name!r}. {suggestion(name, Input.model_fields)}")
    given = {name: frame for name, frame in frames.items() if frame is not None}
    for name, frame in given.items():
        if not isinstance(frame, DataFrame):
            raise InputError(f"{name} is not a Spark DataFrame. Make one with spark.createDataFrame.")
    return given
