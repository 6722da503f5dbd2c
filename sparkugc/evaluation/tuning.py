"""`tune`: searching each model's settings on a split that holds no test pair."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from time import monotonic
from typing import Any

import optuna
from optuna.distributions import FloatDistribution
from pyspark.sql import functions as F
from scipy.stats import qmc

from sparkugc.config.loading import as_variant, differences, variant_settings, with_changes
from sparkugc.config.schema import USUAL_VARIANTS, Settings
from sparkugc.errors import TrainingError
from sparkugc.evaluation.metrics import Meter
from sparkugc.evaluation.protocols import Protocol, Split
from sparkugc.evaluation.statistics import FEWEST_TEST_USERS
from sparkugc.evaluation.variants import Variant, fit_and_score, prepare, side_by_side, variant_for
from sparkugc.evaluation.verdict import counted
from sparkugc.models.factors.equations import factor_model_of
from sparkugc.progress import Progress, log

# How many times below and above the strength that training used as given the search reaches.
REACH = {"l2": (3, 2), "creator_l2": (10, 10), "bridge": (10, 10)}
LEAST_CENTRE = 1e-4
NAIVE_BAYES_RANGES = {
    "smoothing": FloatDistribution(0.01, 0.99),
    "shrinkage": FloatDistribution(1, 1000, log=True),
    "panel": FloatDistribution(0.25, 1, step=0.25),
}
OPENING_TRIALS = 6


@dataclass(frozen=True)
class Tuned:
    name: str
    changes: dict[str, Any]  # empty where no trial beat the settings as given
    metric: str
    value: float
    untuned_value: float
    trials: int
    test_users: int
    test_pairs: int


def tune_models(protocol: Protocol, progress: Progress) -> list[Tuned]:
    """Best first. Each model gets the same number of trials, and an equal share of the time that is left."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    settings = protocol.settings
    deadline = monotonic() + 60 * settings.tune.minutes
    names = settings.tune.models or [settings.model.name]
    with protocol.tuning_split() as split:
        if not split.test_pairs:
            raise protocol.nothing_to_test()
        if is_too_small := split.test_users < FEWEST_TEST_USERS:
            # The best trial would be the luckiest one.
            deadline = monotonic()
            day = f" on {protocol.test_day(settings.evaluate.repeats)}" if protocol.is_by_day else ""
            log.warning(
                f"This is too little to choose settings on: {counted(split.test_users, split.test_pairs)}{day}, "
                f"where it takes {FEWEST_TEST_USERS} users. They stay as given. {protocol.remedy}"
            )
        search = Search(split, settings, protocol.metric)
        found = []
        for done, name in enumerate(names):
            with progress.stage(f"tune {name}"):
                seconds = (deadline - monotonic()) / (len(names) - done)
                found.append(search.tune(variant_for(protocol, name), seconds))
    return found if is_too_small else sorted(found, key=lambda tuned: -tuned.value)


def tuned_settings(settings: Settings, found: list[Tuned]) -> Settings:
    """`run` takes the best model, and `evaluate` each model with its own findings.

    Every variant becomes a variant that states all in which it differs from the best, so that
    none inherits what was tuned for another.
    """
    chosen = settings.evaluate
    names = [*(chosen.models or USUAL_VARIANTS), *chosen.variants, *(tuned.name for tuned in found)]
    variants = {name: variant_settings(settings, name) for name in names}
    # By settings and not by name: what was found for abcprec holds for abcprec_h2 too.
    findings = [(variants[tuned.name], tuned.changes) for tuned in found]
    for name, given in variants.items():
        alike = (changes for start, changes in findings if not differences(start, given))
        variants[name] = with_changes(given, next(alike, {}))
    best = variants[found[0].name]
    stated = {name: as_variant(best, name, own) for name, own in variants.items()}
    return with_changes(best, {"evaluate.variants": stated})


class Search:
    def __init__(self, split: Split, settings: Settings, metric: str) -> None:
        self.split, self.settings, self.metric = split, settings, metric
        self.cutoff = int(metric.partition("@")[2] or 1)
        self.meter = Meter(split.dataset, [self.cutoff])

    def tune(self, variant: Variant, seconds: float) -> Tuned:
        deadline, chosen = monotonic() + seconds, self.settings.tune
        tested = self.split.test_users, self.split.test_pairs
        prepare(self.split, [variant])
        untuned, centres = self._measure(variant)
        log.info("%s as given: %s %.4f", variant.name, self.metric, untuned)
        ranges = {name: _range(name, centres) for name in searched_settings(variant.settings)}
        grid = {name: values for name, values in chosen.grid.items() if _applies(name, variant.settings)}
        if not (grid if chosen.grid else ranges) or monotonic() >= deadline:
            return Tuned(variant.name, {}, self.metric, untuned, untuned, 0, *tested)

        def objective(trial: optuna.Trial) -> float:
            changes = {name: trial.suggest_categorical(name, values) for name, values in grid.items()}
            changes = changes or {name: _suggest(trial, name, span) for name, span in ranges.items()}
            trial.set_user_attr("changes", changes)
            value, _ = self._measure(variant.changed(changes))
            log.info("%s, trial %d: %s %.4f with %s", variant.name, trial.number + 1, self.metric, value, changes)
            return value

        sampler = (
            optuna.samplers.GridSampler(grid, self.settings.seed)
            if grid
            else optuna.samplers.TPESampler(
                n_startup_trials=OPENING_TRIALS, seed=self.settings.seed, constant_liar=True
            )
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for opening in () if grid else islice(_opening(ranges), chosen.trials):
            study.enqueue_trial(opening)
        study.optimize(
            objective, n_trials=chosen.trials, timeout=deadline - monotonic(),
            n_jobs=side_by_side(self.split, variant.settings), catch=TrainingError,
        )  # fmt: skip
        better = [
            (trial.value, trial.user_attrs["changes"])
            for trial in study.trials
            if trial.value and trial.value > untuned
        ]
        value, changes = max(better, key=lambda found: found[0], default=(untuned, {}))
        return Tuned(variant.name, changes, self.metric, value, untuned, len(study.trials), *tested)

    def _measure(self, variant: Variant) -> tuple[float, Mapping[str, float]]:
        with self.split.dataset.scoped() as trial:
            auc_share = 1 if self.metric == "auc" else 0
            ranks, history = fit_and_score(self.split, variant, self.cutoff, auc_share, trial.frames)
            measured = self.meter.accuracy(ranks.withColumn("variant", F.lit(0)))
        return next(m.value for m in measured if (m.slice, m.metric) == ("all", self.metric)), history.chosen


def searched_settings(settings: Settings) -> list[str]:
    """The settings that matter to this model."""
    if settings.model.name == "naive_bayes":
        return ["naive_bayes.smoothing", "naive_bayes.shrinkage", "naive_bayes.panel"]
    model = factor_model_of(settings.model.name)
    return [f"train.{name}" for name in model(settings.model.dimensions).strengths] if model else []


def _applies(name: str, settings: Settings) -> bool:
    section, _, key = name.partition(".")
    if key in REACH:
        return name in searched_settings(settings)
    if section == "naive_bayes":
        return settings.model.name in ("naive_bayes", "blend")
    return factor_model_of(settings.model.name) is not None


def _range(name: str, centres: Mapping[str, float]) -> FloatDistribution:
    key = name.partition(".")[2]
    if key in REACH:
        centre, (below, above) = max(centres[key], LEAST_CENTRE), REACH[key]
        return FloatDistribution(centre / below, centre * above, log=True)
    return NAIVE_BAYES_RANGES[key]


def _opening(ranges: Mapping[str, FloatDistribution]) -> Iterator[dict[str, float]]:
    """Evenly spread first trials, at the same places for every model, so that none is luckier."""
    for point in qmc.Halton(len(ranges), scramble=False).random(OPENING_TRIALS + 1)[1:]:
        yield {name: _at(span, place) for (name, span), place in zip(ranges.items(), point, strict=True)}


def _at(span: FloatDistribution, place: float) -> float:
    if span.log:
        return float(span.low * (span.high / span.low) ** place)
    width = (span.high - span.low) * place
    return float(span.high - (width // span.step * span.step if span.step else width))


def _suggest(trial: optuna.Trial, name: str, span: FloatDistribution) -> float:
    return float(f"{trial.suggest_float(name, span.low, span.high, step=span.step, log=span.log):.3g}")
