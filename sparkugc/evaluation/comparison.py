"""`evaluate`: every variant on every split."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema

from sparkugc.engine.schemas import schema_of
from sparkugc.evaluation import all_day, experiments
from sparkugc.evaluation.baselines import Baseline, read_baselines
from sparkugc.evaluation.metrics import Measurement, Meter, tested_slice
from sparkugc.evaluation.protocols import Protocol, Split
from sparkugc.evaluation.statistics import FEWEST_TEST_USERS, TEST_COUNTS, compare, summarise
from sparkugc.evaluation.variants import Variant, auc_share, fit_and_score, label, model_variants, prepare, side_by_side
from sparkugc.models.history import TrainingHistory
from sparkugc.progress import Progress, log

SCHEMAS = {
    "evaluation": (
        "model string, dimensions int, repeat int, slice string, metric string, value double, "
        "test_users long, test_pairs long"
    ),
    "evaluation_summary": (
        "model string, dimensions int, slice string, metric string, mean double, low double, high double, "
        "repeats int, test_users long, test_pairs long"
    ),
    "evaluation_comparisons": (
        "metric string, model string, dimensions int, other_model string, other_dimensions int, "
        "difference double, low double, high double, p_value double, repeats int, test_users long, test_pairs long"
    ),
}


@dataclass
class Comparison:
    """The measurements of all repeats. The fields after `measured` describe `first_split` alone."""

    protocol: str
    metric: str  # the one that orders the models
    cutoffs: Sequence[int]
    overlap: float  # of two repeats' test pairs
    remedy: str  # for too few test users
    splits: list[dict[str, Any]] = field(default_factory=list)
    # By slice, over all repeats: test_users, each counted once, and test_pairs, counted in each repeat that has them.
    tested: pd.DataFrame = field(default_factory=pd.DataFrame)
    measured: pd.DataFrame = field(default_factory=pd.DataFrame)
    histories: dict[str, TrainingHistory] = field(default_factory=dict)
    sweeps: pd.DataFrame = field(default_factory=pd.DataFrame)
    similarity: dict[str, list[int]] = field(default_factory=dict)
    shared_items: dict[str, list[float]] = field(default_factory=dict)
    most_shown: dict[str, list[tuple[Any, float]]] = field(default_factory=dict)

    @property
    def is_too_small(self) -> bool:
        """Whether too few users were tested to say which model is best."""
        return bool(self.tested.test_users["all"] < FEWEST_TEST_USERS)

    @property
    def first_split(self) -> dict[str, Any]:
        return next(split for split in self.splits if split["test pairs"])

    @property
    def headline_metrics(self) -> list[str]:
        cutoff = self.metric.partition("@")[2] or self.cutoffs[len(self.cutoffs) // 2]
        if self.protocol == "all_day":
            return list(dict.fromkeys([self.metric, f"ndcg@{cutoff}", f"hit_rate@{cutoff}"]))
        return list(
            dict.fromkeys([self.metric, "auc", *(f"{name}@{cutoff}" for name in ("ndcg", "precision", "recall"))])
        )

    @cached_property
    def summary(self) -> pd.DataFrame:
        return summarise(self.measured, self.overlap, self.tested)

    @cached_property
    def differences(self) -> pd.DataFrame:
        return compare(self.measured, self.headline_metrics, self.overlap, self.tested)

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """Best first: the metric, its interval, Tukey's p against the best, and what they rest on."""
        overall = self.summary[(self.summary.slice == "all") & (self.summary.metric == self.metric)]
        ranked = overall.sort_values("mean", ascending=False, kind="stable").rename(columns={"mean": self.metric})
        p_values = {
            frozenset([label(row.model, row.dimensions), label(row.other_model, row.other_dimensions)]): row.p_value
            for row in self.differences[self.differences.metric == self.metric].itertuples()
        }
        labels = list(map(label, ranked.model, ranked.dimensions, strict=True))
        against_best = [p_values.get(frozenset([labels[0], other]), float("nan")) for other in labels]
        columns = ["model", "dimensions", self.metric, "low", "high", "p_value", "repeats", *TEST_COUNTS]
        return ranked.assign(p_value=against_best)[columns].reset_index(drop=True)

    def tables(self, spark: SparkSession) -> dict[str, DataFrame]:
        frames = {}
        for (name, schema), table in zip(SCHEMAS.items(), (self.measured, self.summary, self.differences), strict=True):
            columns = to_arrow_schema(schema_of(f"protocol string, {schema}"))
            rows = pa.Table.from_pandas(table.assign(protocol=self.protocol), columns, preserve_index=False)
            frames[name] = spark.createDataFrame(rows).coalesce(1)
        return frames


class Repeat(NamedTuple):
    """What one split gave."""

    rows: list[Measurement]
    histories: list[TrainingHistory]
    tested: DataFrame  # slice, user_id, pairs
    # Adds what only the first repeat is asked for, given its measurements.
    add_experiments: Callable[[Comparison, pd.DataFrame], None] | None = None


def compare_models(protocol: Protocol, progress: Progress) -> Comparison:
    chosen = protocol.settings.evaluate
    protocol.check_reaches(chosen.repeats - 1)
    comparison = Comparison(protocol.name, protocol.metric, sorted(chosen.cutoffs), protocol.overlap(), protocol.remedy)
    variants, baselines, is_all_day = model_variants(protocol), read_baselines(protocol), protocol.name == "all_day"
    measure = _replay_day if is_all_day else _score_split
    named: list[Variant | Baseline] = [
        *(all_day.by_period(variants, chosen.refresh_hours) if is_all_day else variants),
        *baselines,
    ]
    measured: list[pd.DataFrame] = []
    tested: list[DataFrame] = []
    for repeat in range(chosen.repeats):
        with progress.stage(f"repeat {repeat}"), protocol.test_split(repeat) as split:
            described = {"repeat": repeat, "training pairs": split.dataset.log.pair_count}
            described |= {"test users": split.test_users, "test pairs": split.test_pairs}
            comparison.splits.append(described | ({"day": protocol.test_day(repeat)} if protocol.is_by_day else {}))
            if not split.test_pairs:
                log.warning("Repeat %d has no test pairs, and is left out.", repeat)
                continue
            # A seed of its own lets the luck of training show in the spread.
            seeded = [variant.changed({"seed": (protocol.settings.seed + repeat) % 2**31}) for variant in variants]
            result = measure(protocol, split, repeat, seeded, baselines)
            found = pd.DataFrame(result.rows).sort_values(["variant", "slice", "metric"])
            tested.append(protocol.dataset.frames.keep(result.tested))
            found["tested_slice"] = list(map(tested_slice, found.slice, found.users.notna(), strict=True))
            found = found.join(_test_counts(tested[-1]), "tested_slice")
            if not measured:
                histories = result.histories + [TrainingHistory()] * len(baselines)
                comparison.histories = dict(zip((each.label for each in named), histories, strict=True))
                if chosen.exhibits and result.add_experiments:
                    result.add_experiments(comparison, found)
            measured.append(
                found.assign(
                    repeat=repeat,
                    model=[named[number].name for number in found.variant],
                    dimensions=pd.array([named[number].dimensions for number in found.variant], "Int32"),
                )
            )
    if not measured:
        raise protocol.nothing_to_test()
    comparison.measured = pd.concat(measured, ignore_index=True).astype({"users": float, "error": float})
    comparison.tested = _test_counts(reduce(DataFrame.union, tested))
    protocol.dataset.frames.release(*tested)
    return comparison


def _score_split(
    protocol: Protocol, split: Split, repeat: int, variants: list[Variant], baselines: list[Baseline]
) -> Repeat:
    meter = Meter(split.dataset, protocol.settings.evaluate.cutoffs)
    ranks, histories = _score_all(split, variants, protocol)
    experiment = partial(_add_experiments, split, meter, protocol, variants, ranks)
    for number, baseline in enumerate(baselines, len(variants)):
        ranks = ranks.union(baseline.ranks(split, protocol.list_date(repeat)).withColumn("variant", F.lit(number)))
    rows = [row for row in meter.accuracy(ranks) if row.metric != "auc" or row.variant < len(variants)]
    return Repeat(rows + meter.exposure(ranks), histories, meter.tested_users(split.truth), experiment)


def _replay_day(
    protocol: Protocol, split: Split, repeat: int, variants: list[Variant], baselines: list[Baseline]
) -> Repeat:
    prepare(split, variants)
    tested = split.truth.groupBy(F.lit("all").alias("slice"), "user_id").agg(F.count("*").alias("pairs"))
    return Repeat(*all_day.replay_day(protocol, split, protocol.test_day(repeat), variants, baselines), tested)


def _test_counts(tested: DataFrame) -> pd.DataFrame:
    counts = tested.groupBy("slice").agg(F.count_distinct("user_id"), F.sum("pairs"))
    return pd.DataFrame(counts.collect(), columns=["slice", *TEST_COUNTS]).set_index("slice")


def _score_all(split: Split, variants: list[Variant], protocol: Protocol) -> tuple[DataFrame, list[TrainingHistory]]:
    def score_one(number: int) -> tuple[DataFrame, TrainingHistory]:
        top_n = max(protocol.settings.evaluate.cutoffs)
        ranks, history = fit_and_score(
            split, variants[number], top_n, auc_share(split, protocol.metric), split.dataset.frames
        )
        log.info("Scored %s.", variants[number].label)
        return ranks.withColumn("variant", F.lit(number)), history

    prepare(split, variants)
    with ThreadPoolExecutor(side_by_side(split, protocol.settings)) as pool:
        results = list(pool.map(score_one, range(len(variants))))
    return reduce(DataFrame.union, (ranks for ranks, _ in results)), [history for _, history in results]


def _add_experiments(
    split: Split, meter: Meter, protocol: Protocol, variants: list[Variant], ranks: DataFrame,
    comparison: Comparison, found: pd.DataFrame,
) -> None:  # fmt: skip
    dataset = split.dataset
    comparison.shared_items = experiments.shared_items(dataset, protocol.settings.seed)
    if dataset.items.select("creator_id").dropna().head():
        comparison.similarity = experiments.similarity_histograms(dataset, split.features)
        overall = found[(found.slice == "all") & (found.metric == comparison.metric) & (found.variant < len(variants))]
        leader = int(overall.variant.iloc[overall.value.argmax()])
        shown = experiments.most_shown_creators(dataset, ranks.where(F.col("variant") == leader))
        comparison.most_shown = {variants[leader].label: shown}
    if base := next((variant for variant in variants if variant.settings.model.name == "naive_bayes"), None):
        steps = pd.DataFrame(
            [(setting, value) for setting, values in experiments.SWEEPS.items() for value in values],
            columns=["setting", "at"],
        )
        swept = [
            Variant(f"{base.name}, {setting} = {at}", base.changed({setting: at}).settings)
            for setting, at in steps.values
        ]
        comparison.sweeps = pd.DataFrame(meter.accuracy(_score_all(split, swept, protocol)[0])).join(
            steps.assign(model=base.name), "variant"
        )
