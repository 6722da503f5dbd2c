"""The ways to split a log into what a model learns from and what it is judged on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.build import build_dataset
from sparkugc.data.dataset import Dataset
from sparkugc.data.reading.inputs import Inputs
from sparkugc.data.splits import Draw, expected_overlap, hold_out
from sparkugc.engine.engine import Blocks
from sparkugc.errors import InputError
from sparkugc.evaluation.days import events_of_day, first_events_of_day, has_events_before
from sparkugc.features.cache import Features, Given
from sparkugc.models import tables
from sparkugc.times import start_of


@dataclass(frozen=True)
class Split:
    """`dataset` and `features` are the training part alone, and nothing that is fitted can reach `truth`."""

    dataset: Dataset
    features: Features
    # user, item: target users' pairs on items that may be shown, none of them in the training part.
    # Under all_day it is user_id, item_id, time: every pair that begins on the day.
    truth: DataFrame
    test_users: int
    test_pairs: int


@dataclass(frozen=True)
class Protocol:
    """Splits of a log as of a run date."""

    inputs: Inputs
    dataset: Dataset
    settings: Settings
    day: date
    features: Features  # of the whole log. A split takes only its text vectors from them.

    def __post_init__(self) -> None:
        if self.is_by_day and not self.dataset.log.has_times:
            raise InputError(
                f'evaluate.protocol is "{self.name}", but the log has no times. '
                'Set input.interactions.time, or use "holdout".'
            )
        if self.name == "all_day" and not self.metric.startswith(("ndcg", "hit_rate")):
            raise InputError('evaluate.protocol "all_day" measures only ndcg and hit_rate. Change evaluate.metric.')

    @property
    def is_by_day(self) -> bool:
        return self.name in ("next_day", "all_day")

    @property
    def name(self) -> str:
        return self.settings.evaluate.protocol or ("next_day" if self.dataset.log.has_times else "holdout")

    @property
    def metric(self) -> str:
        """What orders the models, and what tuning raises."""
        chosen = self.settings.evaluate
        cutoff = min(chosen.cutoffs, key=lambda k: abs(k - 10))
        return chosen.metric or ("auc" if self.name == "leave_one_out" else f"ndcg@{cutoff}")

    def nothing_to_test(self) -> InputError:
        if self.is_by_day:
            return InputError(
                f"No known user consumed a known item on the days before {self.day}, so there is nothing to test on. "
                'Set --date to the day after the log ends, or evaluate.protocol to "holdout".'
            )
        return InputError("No user has three items, so there is nothing to test on. Evaluate a longer log.")

    @property
    def remedy(self) -> str:
        """For a test with too few users."""
        if self.is_by_day:
            return 'Set --date to the day after busier days, or evaluate.protocol to "holdout".'
        return "Use a log in which more users have three items or more."

    def test_day(self, repeat: int) -> date:
        """Repeat 0 is the day before the run date, and later repeats go further back."""
        return self.day - timedelta(days=repeat + 1)

    def list_date(self, repeat: int) -> date:
        """Of the site's own lists that this repeat grades."""
        return self.test_day(repeat) if self.is_by_day else self.day

    def check_reaches(self, repeat: int) -> None:
        """Refuse a log that is too short before any model is fitted."""
        day = self.test_day(repeat)
        if self.is_by_day and not has_events_before(self.dataset.frames, self.inputs, self.settings, day):
            raise InputError(f"The log has no events before {day} to learn from. Lower evaluate.repeats.")

    def overlap(self) -> float:
        return 0 if self.is_by_day else expected_overlap(self.dataset, self._share)

    @contextmanager
    def test_split(self, repeat: int) -> Iterator[Split]:
        with self.dataset.scoped() as dataset:
            if self.name == "all_day":
                yield self._all_day(dataset, self.test_day(repeat))
            elif self.is_by_day:
                yield self._next_day(dataset, self.test_day(repeat))
            else:
                yield self._drawn(dataset, self._tested_by([repeat]))

    @contextmanager
    def tuning_split(self) -> Iterator[Split]:
        """A split of the same kind that holds no test pair of any repeat, on either side."""
        repeats = self.settings.evaluate.repeats
        self.check_reaches(repeats)
        with self.dataset.scoped() as dataset:
            if self.is_by_day:
                yield self._next_day(dataset, self.test_day(repeats))
            else:
                # A single pair of each user is too noisy to choose settings on.
                tuned_on = Draw("tuning", self.settings.seed, self.settings.evaluate.test_share / 2, [0])
                yield self._drawn(dataset, tuned_on, unused=self._tested_by(range(repeats)))

    def features_of(self, dataset: Dataset) -> Features:
        """For a part of the log. Every text is embedded once, for all parts."""
        cached = Blocks()
        if self.settings.content.model:
            vectors = tables.by_id(self.dataset, "text_vectors", self.features.text_vectors)
            cached = tables.to_blocks(dataset, "text_cache", {"text_vectors": vectors})
        return Features(dataset.log, self.settings, Given(self.features.given.text_probe, cached))

    @property
    def _share(self) -> float:
        return 0 if self.name == "leave_one_out" else self.settings.evaluate.test_share

    def _tested_by(self, repeats: Sequence[int]) -> Draw:
        return Draw("test", self.settings.seed, self._share, repeats)

    def _drawn(self, dataset: Dataset, tested: Draw, unused: Draw | None = None) -> Split:
        return self._split(*hold_out(dataset, tested, unused, validates_one_each=self.name == "leave_one_out"))

    def _before(self, dataset: Dataset, day: date) -> Dataset:
        midnight = start_of(day, self.settings.timezone)
        return build_dataset(dataset.engine, dataset.frames, self.inputs, self.settings, midnight)

    def _all_day(self, dataset: Dataset, day: date) -> Split:
        training, truth = (
            self._before(dataset, day),
            first_events_of_day(dataset.frames, self.inputs, self.settings, day),
        )
        users, pairs = truth.agg(F.count_distinct("user_id"), F.count("*")).collect()[0]
        return Split(training, self.features_of(training), truth, users, pairs)

    def _next_day(self, dataset: Dataset, day: date) -> Split:
        training = self._before(dataset, day)
        pairs = training.with_indices(events_of_day(dataset.frames, self.inputs, self.settings, day))
        if not self.settings.train.own_items:
            pairs = pairs.join(
                training.items.select("item", F.col("creator").alias("user")), ["user", "item"], "left_anti"
            )
        return self._split(training, pairs.join(training.pairs, ["user", "item"], "left_anti"))

    def _split(self, training: Dataset, test_pairs: DataFrame) -> Split:
        listed = training.per_item(training.items.where("shown").select("item"))
        tested = (
            test_pairs.select("user", "item").join(listed, "item", "inner").join(training.targets, "user", "left_semi")
        )
        tested = tested.join(training.hidden, ["user", "item"], "left_anti")
        truth = training.frames.keep(tested.select("user", "item"))
        users, pairs = truth.agg(F.count_distinct("user"), F.count("*")).collect()[0]
        return Split(training, self.features_of(training), truth, users, pairs)
