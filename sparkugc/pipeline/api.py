"""DataFrames in, DataFrames out, on the caller's session. The commands are built on this."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import date as Date
from functools import cached_property, partial
from typing import Any, Self

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema

from sparkugc.config.loading import parse_settings, run_date
from sparkugc.config.schema import Input, NaiveBayes, Settings
from sparkugc.data.accounts import report_accounts
from sparkugc.data.build import build_dataset
from sparkugc.data.reading.inputs import Inputs, read_inputs
from sparkugc.engine.engine import Blocks
from sparkugc.engine.frames import Frames
from sparkugc.engine.schemas import schema_of
from sparkugc.engine.session import count_tasks
from sparkugc.engine.spark import SparkEngine, Table
from sparkugc.engine.stores import Store
from sparkugc.engine.versions import check_spark
from sparkugc.errors import InputError, suggestion
from sparkugc.evaluation.protocols import Protocol
from sparkugc.features.cache import FEATURE_TABLES, Features
from sparkugc.models.base import Fitted
from sparkugc.models.registry import recommender_for
from sparkugc.models.warm_start import fingerprint
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.model_store import StoredModel
from sparkugc.pipeline import tables
from sparkugc.pipeline.executors import check_device
from sparkugc.progress import Progress, log

# Their libraries take seconds to import, which the nightly job should not pay.
lazy from sparkugc.evaluation.comparison import Comparison, compare_models
lazy from sparkugc.evaluation.tuning import Tuned, tune_models

PROMISED_RECALL = 0.95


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
        **other_inputs: DataFrame,
    ) -> None:
        """`inputs` are already read, for a command that runs several dates."""
        self.settings = settings if isinstance(settings, Settings) else parse_settings(settings or {})
        self.date = run_date(date, self.settings.timezone)
        for name in other_inputs.keys() - Input.model_fields.keys():
            raise InputError(f"There is no input {name!r}. {suggestion(name, Input.model_fields)}")
        frames = {"interactions": interactions, "items": items, **other_inputs}
        given = {name: frame for name, frame in frames.items() if frame is not None}
        for name, frame in given.items():
            if not isinstance(frame, DataFrame):
                raise InputError(f"{name} is not a Spark DataFrame. Make one with spark.createDataFrame.")
        spark = spark or (interactions.sparkSession if interactions is not None else SparkSession.active())
        check_spark(spark)
        self.spark, self.progress = spark, Progress(partial(count_tasks, spark))
        self._engine = SparkEngine(spark, progress=self.progress)
        self._frames = Frames(spark, self.settings.broadcast_rows)
        try:
            with self.progress.stage("read"):
                self._inputs = inputs or read_inputs(spark, self.settings, given)
                dataset = build_dataset(
                    self._engine.scope("read"), self._frames, self._inputs, self.settings, self.date
                )
        except BaseException:
            self.close()
            raise
        report_accounts(dataset.unusual_accounts)
        self.dataset = replace(dataset, log=replace(dataset.log, engine=self._engine))
        self.features = Features(self.dataset.log, self.settings)
        self._start: Fitted | None = None
        self._approximations: dict[str, float] = {}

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
        return self.features.approximations | self._approximations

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
        return Protocol(self._inputs, self.dataset, self.settings, self.date)

    def work_in(self, store: Store) -> None:
        """From now on keep the log, and all that follows from it, outside the executors."""
        lasting = SparkEngine(self.spark, store, self.progress)
        moved = replace(self.dataset.log, engine=lasting, blocks=lasting.keep("log", self.dataset.log.blocks))
        self.dataset, self.features = replace(self.dataset, log=moved), Features(moved, self.settings)
        self.close()
        self._engine = lasting

    def use_model(self, stored: StoredModel) -> None:
        """Rank with a model from the lake instead of fitting one."""
        recommender = recommender_for(stored.name)
        vectors = recommender.vector_tables if self.settings.recommend.creators else ()
        self.model = self._loaded(stored, {*recommender.ranking_tables, *vectors})

    def start_from(self, stored: StoredModel) -> None:
        """Let fitting go on from an earlier date's model, if its settings fit."""
        if stored.figures.get("settings") == fingerprint(self.settings):
            self._start = self._loaded(stored, recommender_for(stored.name).starting_tables)

    @property
    def _counting(self) -> NaiveBayes:
        return recommender_for(self.settings.model.name).counting(self.settings, self.dataset.log.items.count)

    def _loaded(self, stored: StoredModel, wanted: Collection[str]) -> Fitted:
        frames, blocks = {name: frame for name, frame in stored.tables.items() if name in wanted}, Blocks()
        if frames:
            with self.progress.stage("read model"):
                read = (tables.to_blocks(self.dataset, name, frame) for name, frame in frames.items())
                blocks = self._engine.keep("stored_model", sum(read, Blocks()))
        return Fitted(stored.name, list(frames), blocks, stored.figures, is_stored=True)

    def _lists(self, name: str) -> Table:
        chosen, dataset, key = self.settings.recommend, self.dataset, LIST_TABLES[name].length
        if not (length := getattr(chosen, key)):
            raise InputError(f"{name} is switched off. Set recommend.{key} to the length of its lists.")
        if name == "fallback":
            return tables.fallback(dataset, self.features.trending, chosen)
        if name == "similar_items":
            return tables.similar_items(dataset, self.features.cooccurrence(self._counting), chosen)
        recommender, model = recommender_for(self.model.name), (self.model, self.features, self.settings)
        if name == "recommended_creators":
            return tables.recommended_creators(dataset, recommender.creator_ranker(*model), length)
        ranker = recommender.ranker(*model)
        self._approximations |= ranker.approximations
        if recall := ranker.approximations.get("retrieval_recall"):
            advice = ' Consider recommend.retrieval = "exact".' if recall < PROMISED_RECALL else ""
            log.info("Retrieval is approximate, and finds %.3f of a sample's exact lists.%s", recall, advice)
        return tables.recommendations(dataset, ranker, chosen)

    def close(self) -> None:
        self._engine.close()
        self._frames.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
