"""The protocol `all_day`: each first interaction of a day against the list that refreshing would have served then."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from itertools import count, pairwise, takewhile

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.build import build_dataset
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import Partition
from sparkugc.data.targets import select_targets
from sparkugc.engine.blocks import Block
from sparkugc.engine.discounts import discount
from sparkugc.engine.ids import places_among
from sparkugc.evaluation.baselines import Baseline
from sparkugc.evaluation.grades import with_served_ranks
from sparkugc.evaluation.metrics import Measurement
from sparkugc.evaluation.protocols import Protocol, Split
from sparkugc.evaluation.variants import Variant
from sparkugc.features.cache import Features
from sparkugc.models import tables
from sparkugc.models.base import Fitted
from sparkugc.models.history import TrainingHistory
from sparkugc.models.registry import recommender_for
from sparkugc.progress import log
from sparkugc.retrieval.scan import ListOptions
from sparkugc.times import micros, start_of


def by_period(variants: Sequence[Variant], periods: Sequence[float]) -> list[Variant]:
    """Each variant once for each period, in the order in which `replay_day` numbers them."""
    return [
        Variant(f"{variant.name}, {'nightly' if hours == 24 else f'every {hours:g} h'}", variant.settings)
        for variant in variants
        for hours in periods
    ]


def replay_day(
    protocol: Protocol, night: Split, day: date, variants: Sequence[Variant], baselines: Sequence[Baseline]
) -> tuple[list[Measurement], list[TrainingHistory]]:
    """The models are fitted once, on the `night`'s log. The log of each later moment serves them all."""
    settings, chosen, truth = protocol.settings, protocol.settings.evaluate, night.truth
    fitted = [
        recommender_for(each.settings.model.name).fit(
            night.features.on(night.dataset.log.scope(str(number))), each.settings
        )
        for number, each in enumerate(variants)
    ]
    stored = [
        {name: tables.by_id(night.dataset, name, model.blocks) for name in recommender_for(model.name).ranking_tables}
        for model in fitted
    ]
    half_life = night.features.trending.figures["half_life"]
    axes = night.features.content.only("content_axes") if night.dataset.log.has_content else None
    spans = [_spans(day, settings.timezone, hours) for hours in chosen.refresh_hours]
    times, graded = pd.Series(truth.select("time").toArrow()["time"]), []
    for moment in sorted({moment for each in spans for moment in each}):
        ends = {period: each[moment] for period, each in enumerate(spans) if moment in each}
        if not times.between(micros(moment), max(ends.values()), "left").any():
            continue
        events = truth.where(F.col("time").between(micros(moment), max(ends.values()) - 1))
        with night.dataset.scoped() as scope:
            dataset = build_dataset(scope.engine, scope.frames, protocol.inputs, settings, moment)
            dataset = _for_users_of(events, dataset)
            features = protocol.features_of(dataset)
            features.given = replace(features.given, half_life=half_life, content_axes=axes)
            for number, (variant, model, rows) in enumerate(zip(variants, fitted, stored, strict=True)):
                blocks = tables.to_blocks(dataset, f"model_{number}", rows)
                moved = Fitted(model.name, list(rows), blocks, model.figures, is_stored=True)
                ranks = _ranks(events, dataset, features, moved, variant, max(chosen.cutoffs))
                graded += [
                    ranks[ranks.time < end].assign(variant=number * len(spans) + period) for period, end in ends.items()
                ]
        log.info("Replayed the refresh at %s.", moment.isoformat())
    for number, baseline in enumerate(baselines, len(variants) * len(spans)):
        graded.append(_collected(baseline.event_ranks(truth, day)).assign(variant=number))
    return list(_measure(pd.concat(graded), chosen.cutoffs)), [model.history for model in fitted for _ in spans]


def _spans(day: date, timezone: str, hours: float) -> dict[datetime, int]:
    """Each refresh's time, and in microseconds the next one's. A nightly list also serves a day's 25th hour."""
    first, last = (start_of(each, timezone).astimezone(UTC) for each in (day, day + timedelta(days=1)))
    moments = takewhile(last.__gt__, (first + timedelta(hours=hours * step) for step in count()))
    return {start: micros(end) for start, end in pairwise([*([first] if hours == 24 else moments), last])}


def _for_users_of(events: DataFrame, dataset: Dataset) -> Dataset:
    """Nobody else's list would be graded."""
    log, named = dataset.log, dataset.addressed(events.select("user_id"), "user", "named")
    return replace(dataset, log=log.replacing("targets", log.keep("tested", _narrow, log.only("targets"), named)))


def _narrow(partition: Partition) -> Iterator[Block]:
    targets = partition["targets"]
    named = partition["named"]["user_id"] if partition.received("named") else targets["user_id"][:0]
    yield partition.block(
        "targets", select_targets(targets, (places_among(targets["user_id"], named) >= 0).nonzero()[0])
    )


def _ranks(
    events: DataFrame, dataset: Dataset, features: Features, model: Fitted, variant: Variant, top_n: int
) -> pd.DataFrame:
    """user_id, time and rank of each event: in its user's list, or for a user without one in the fallback."""
    settings = variant.settings
    chosen = settings.recommend.model_copy(update={"top_n": top_n, "explain": False})
    ranker = recommender_for(model.name).ranker(model, features, settings)
    lists = dataset.frames.keep(tables.recommendations(dataset, ranker, ListOptions.of(chosen)).frame)
    return _collected(with_served_ranks(events, lists, tables.fallback(dataset, features.trending, chosen).frame))


def _collected(ranked: DataFrame) -> pd.DataFrame:
    return ranked.select("user_id", "time", "rank").toArrow().to_pandas()


def _measure(graded: pd.DataFrame, cutoffs: Sequence[int]) -> Iterator[Measurement]:
    """An event scores by its rank alone. A user's events are averaged first, and then the users."""
    place = graded["rank"].fillna(max(cutoffs) + 1).to_numpy(int) - 1
    for k in cutoffs:
        for metric, values in {"ndcg": discount(place, k), "hit_rate": place < k}.items():
            means = graded.assign(value=values.astype(float)).groupby(["variant", "user_id"]).value.mean()
            for variant, of_users in means.groupby("variant"):
                yield Measurement(variant, "all", f"{metric}@{k}", of_users.mean(), len(of_users), of_users.sem())
