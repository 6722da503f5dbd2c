"""DataFrames in, DataFrames out, on the caller's session. The commands are built on this."""

from collections.abc import Mapping
from datetime import date as Date
from functools import cached_property, partial
from typing import Any, Self

from pyspark.sql import DataFrame, SparkSession

from sparkugc.config.loading import parse_settings, run_date
from sparkugc.config.schema import Input, NaiveBayes, Settings
from sparkugc.data.accounts import report_accounts
from sparkugc.data.build import build_dataset
from sparkugc.data.reading.inputs import Inputs, read_inputs
from sparkugc.engine.exchange import Cluster, DurableResults
from sparkugc.engine.session import describe_tasks
from sparkugc.engine.vectors import with_arrays
from sparkugc.engine.versions import check_spark
from sparkugc.errors import InputError, suggestion
from sparkugc.evaluation.protocols import Protocol
from sparkugc.features.shared import FEATURE_TABLES, Features
from sparkugc.models.base import Fitted
from sparkugc.models.factors.job import check_device
from sparkugc.models.registry import recommender_for
from sparkugc.models.warm_start import fingerprint
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.model_store import StoredModel
from sparkugc.progress import Progress
from sparkugc.retrieval.approximate import with_indexes
from sparkugc.retrieval.creators import recommended_creators
from sparkugc.retrieval.impersonal import fallback, similar_items
from sparkugc.retrieval.job import recommendations
from sparkugc.retrieval.scan import Order

# Their libraries take seconds to import, which the nightly job should not pay.
lazy from sparkugc.evaluation.comparison import Comparison, compare_models
lazy from sparkugc.evaluation.tuning import Tuned, tune_models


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
        self.progress = Progress(partial(describe_tasks, spark))
        self._cluster = Cluster(spark, self.settings.broadcast_rows)
        try:
            with self.progress.stage("read"):
                self._inputs = inputs or read_inputs(spark, self.settings, given)
                self.dataset = build_dataset(self._cluster, self._inputs, self.settings, self.date)
        except BaseException:
            self.close()
            raise
        report_accounts(self.dataset.unusual_accounts)
        self.features = Features(self.dataset, self.progress)
        self._start: Fitted | None = None

    def table(self, name: str) -> DataFrame:
        """A table as `run` publishes it, without `run_id` and `run_date`."""
        if name in FEATURE_TABLES:
            return self.dataset.with_ids(self.features.table(name, self._counting))
        if name == "unusual_accounts":
            schema = f"user_id {self.dataset.users.schema['user_id'].dataType.simpleString()}, events long, items long"
            return self._cluster.spark.createDataFrame(self.dataset.unusual_accounts, schema).coalesce(1)
        if name in LIST_TABLES:
            return self._lists(name)
        if name not in self.model.tables:
            known = [*LIST_TABLES, *FEATURE_TABLES, *self.model.tables]
            raise InputError(f"{self.model.name} has no table {name!r}. {suggestion(name, known)}")
        return self.dataset.with_ids(with_arrays(self.model.tables[name]))

    @cached_property
    def model(self) -> Fitted:
        check_device(self._cluster.spark, self.settings)
        return recommender_for(self.settings.model.name).fit(self.features, self.settings, self._start)

    @property
    def list_tables(self) -> list[str]:
        """The tables of lists that the settings switch on."""
        return [name for name, table in LIST_TABLES.items() if getattr(self.settings.recommend, table.length)]

    def evaluate(self) -> Comparison:
        """Compare the models of `evaluate.models`."""
        check_device(self._cluster.spark, self.settings)
        return compare_models(self.protocol, self.progress)

    def tune(self) -> list[Tuned]:
        """Search the settings of each of `tune.models`. The best model comes first."""
        check_device(self._cluster.spark, self.settings)
        return tune_models(self.protocol, self.progress)

    @property
    def protocol(self) -> Protocol:
        return Protocol(self._inputs, self.dataset, self.settings, self.date)

    def work_in(self, durable: DurableResults) -> None:
        """From now on keep the log, and all that follows from it, outside the executors."""
        lasting = Cluster(self._cluster.spark, self.dataset.cluster.broadcast_rows, durable)
        self.dataset = self.dataset.moved_to(lasting)
        self.features = Features(self.dataset, self.progress)
        self._cluster.close()

    def use_model(self, stored: StoredModel) -> None:
        """Rank with a model from the lake instead of fitting one."""
        self.model = self._indexed(stored)

    def start_from(self, stored: StoredModel) -> None:
        """Let fitting go on from an earlier date's model, if its settings fit."""
        if stored.figures.get("settings") == fingerprint(self.settings):
            self._start = self._indexed(stored)

    def stored_model(self) -> StoredModel:
        tables = {name: self.dataset.with_ids(frame) for name, frame in self.model.tables.items()}
        return StoredModel(self.model.name, tables, self.model.figures | {"settings": fingerprint(self.settings)})

    @property
    def _counting(self) -> NaiveBayes:
        return recommender_for(self.settings.model.name).counting(self.settings, self.dataset.item_count)

    def _indexed(self, stored: StoredModel) -> Fitted:
        tables = {name: self.dataset.with_indices(frame) for name, frame in stored.tables.items()}
        return recommender_for(stored.name).for_later_log(Fitted(stored.name, tables, stored.figures), self.features)

    def _lists(self, name: str) -> DataFrame:
        chosen, dataset, key = self.settings.recommend, self.dataset, LIST_TABLES[name].length
        if not (length := getattr(chosen, key)):
            raise InputError(f"{name} is switched off. Set recommend.{key} to the length of its lists.")
        if name == "fallback":
            return fallback(dataset, self.features.catalogue, chosen)
        if name == "similar_items":
            return similar_items(dataset, self.features.cooccurrence(self._counting), length, chosen)
        recommender, model = recommender_for(self.model.name), (self.model, self.features, self.settings)
        if name == "recommended_creators":
            return recommended_creators(dataset, recommender.vector_ranker(*model), length)
        order = Order(length, chosen.max_per_creator or 0, chosen.explain)
        ranker = with_indexes(dataset, recommender.ranker(*model), self.settings, self.progress)
        return recommendations(dataset, ranker, order)

    def close(self) -> None:
        self._cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
