"""Splits and metrics, against their definitions and against scikit-learn."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import datetime
from fractions import Fraction
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from brute_force import Site
from logs import Log, frame, planted, random_log
from pyspark.sql import functions as F
from sklearn.metrics import average_precision_score, ndcg_score, precision_score, recall_score, roc_auc_score

from sparkugc import Community, InputError
from sparkugc.config.loading import with_changes
from sparkugc.config.schema import USUAL_VARIANTS
from sparkugc.data.dataset import _by_user
from sparkugc.evaluation import experiments
from sparkugc.evaluation.metrics import Meter
from sparkugc.evaluation.variants import Variant, auc_share, fit_and_score, model_variants
from sparkugc.models.registry import recommender_for
from sparkugc.models.tables import by_id


def pairs_of(split, table):
    return {tuple(row) for row in split.dataset.with_ids(table.select("user", "item")).collect()}


def parts_of(split):
    """The training pairs, those of them that validate, and the test pairs."""
    dataset = split.dataset
    pairs = dataset.tabulate(_by_user, "user int, item int, held_out boolean", dataset.log.only("pairs")).frame
    return (
        pairs_of(split, pairs),
        pairs_of(split, pairs.where("held_out")),
        pairs_of(split, split.truth),
    )


def span(count):
    return next(
        name for bound, name in [(100, "100+"), (20, "20-99"), (5, "5-19"), (1, "1-4"), (0, "0")] if count >= bound
    )


def metrics_by_definition(site, truth, scores, cutoffs):
    """(slice, metric) -> value. `scores` is user -> item -> score, for every listed item."""
    consumers = {item: len(site.consumers.get(item, ())) for item in site.creator}
    lists = {user: sorted(site.eligible(user), key=lambda item: (-scores[user][item], item)) for user, _ in truth}

    def slices(user, item):
        return "all", f"activity:{span(len(site.history[user]))}", f"popularity:{span(consumers[item])}"

    relevant, values = defaultdict(set), defaultdict(list)
    for user, item in truth:
        for name in slices(user, item):
            relevant[name, user].add(item)
    for (name, user), items in relevant.items():
        never = [item for item in site.creator if item not in site.history[user] and (user, item) not in truth]
        values[name, "auc"].append(np.mean([scores[user][i] > scores[user][j] for i, j in product(items, never)]))
        for k in cutoffs:
            hits = [rank for rank, item in enumerate(lists[user][:k], 1) if item in items]
            ideal = sum(1 / math.log2(1 + rank) for rank in range(1, min(k, len(items)) + 1))
            for metric, value in {
                "precision": len(hits) / k,
                "recall": len(hits) / len(items),
                "ndcg": sum(1 / math.log2(1 + rank) for rank in hits) / ideal,
                "map": sum(number / rank for number, rank in enumerate(hits, 1)) / len(items),
                "mrr": 1 / hits[0] if hits else 0,
                "hit_rate": bool(hits),
            }.items():
                values[name, f"{metric}@{k}"].append(value)
    found = {key: np.mean(each) for key, each in values.items()}

    shown = defaultdict(list)
    for k, user in product(cutoffs, lists):
        for item in lists[user][:k]:
            for name in slices(user, item):
                shown[name, k].append(item)
    everyone = sum(bool(history) for history in site.history.values())
    for (name, k), items in shown.items():
        catalogue = [
            i for i in site.creator if not name.startswith("pop") or name == f"popularity:{span(consumers[i])}"
        ]
        times = Counter(site.creator[item] for item in items)
        exposure = np.array([times[creator] for creator in {site.creator[item] for item in catalogue} - {None}])
        found[name, f"catalogue_coverage@{k}"] = len(set(items)) / len(catalogue)
        found[name, f"novelty@{k}"] = np.mean([-math.log2((consumers[item] + 1) / (everyone + 1)) for item in items])
        if len(exposure):
            found[name, f"creator_coverage@{k}"] = np.mean(exposure > 0)
        if exposure.any():
            found[name, f"creator_gini@{k}"] = np.abs(exposure[:, None] - exposure).mean() / 2 / exposure.mean()
    return found


def scores_by_definition(name, site, split, settings):
    if name == "popularity":
        return {user: {item: len(site.consumers.get(item, ())) for item in site.creator} for user in site.users}
    if name == "naive_bayes":
        scored = site.naive_bayes(settings.naive_bayes, {})
        scored = {user: {item: sum(terms.values()) for item, terms in own.items()} for user, own in scored.items()}
        return {user: {item: np.float32(scored[user].get(item, -np.inf)) for item in site.creator} for user in scored}
    tables = recommender_for(name).fit(split.features, settings).blocks
    users, items = (
        by_id(split.dataset, table, tables).frame.dropna().collect() for table in ("user_vectors", "item_vectors")
    )
    return {u.user_id: {i.item_id: np.dot(u.consumer_vector, i.vector) + i.bias for i in items} for u in users}


@pytest.mark.parametrize("name", ["popularity", "naive_bayes", "fm"])
@pytest.mark.usefixtures("as_a_large_log")
def test_every_metric_in_every_slice_equals_its_definition(spark, name):
    log, cutoffs = random_log(len(name), events=400), [1, 5, 40]
    settings = {"model": {"name": name, "dimensions": 8}, "train": {"epochs": 3}, "evaluate": {"test_share": 0.3}}
    with Community(*log.frames(spark), settings=settings) as community, community.protocol.test_split(0) as split:
        training, _, truth = parts_of(split)
        ranks, _ = fit_and_score(split, Variant(name, community.settings), 40, 1, split.dataset.frames)
        meter, ranks = Meter(split.dataset, cutoffs), ranks.withColumn("variant", F.lit(0))
        found = {(m.slice, m.metric): m.value for m in meter.accuracy(ranks) + meter.exposure(ranks)}
        site = Site(Log(pd.DataFrame(sorted(training), columns=["user_id", "item_id"]), log.items))
        scores = scores_by_definition(name, site, split, community.settings)
    assert found == pytest.approx(metrics_by_definition(site, truth, scores, cutoffs), abs=1e-9)

    if name == "fm":
        library = defaultdict(list)
        for user in {user for user, _ in truth}:
            # Items without events that share a creator tie. scikit-learn averages over ties, where lists go by id.
            eligible = sorted(site.eligible(user), key=lambda item: (-scores[user][item], item))
            wanted, order = np.array([(user, item) in truth for item in eligible]), -np.arange(len(eligible))
            library["ndcg@5"].append(ndcg_score([wanted], [order], k=5))
            library["map@40"].append(average_precision_score(wanted, order))
            library["recall@5"].append(recall_score(wanted, order > -5))
            library["precision@5"].append(precision_score(wanted, order > -5))
            unseen = [item for item in site.creator if item not in site.history[user]]
            wanted = np.array([(user, item) in truth for item in unseen])
            library["auc"].append(roc_auc_score(wanted, [scores[user][item] for item in unseen] - 1e-12 * wanted))
        assert {metric: found["all", metric] for metric in library} == pytest.approx(
            {m: np.mean(v) for m, v in library.items()}
        )


@pytest.mark.parametrize("protocol", ["holdout", "leave_one_out"])
@pytest.mark.slow
def test_splits_are_disjoint_complete_and_repeatable_and_tuning_sees_no_test_pair(spark, protocol):
    log = planted(users=36, items=120).log()
    everything = set(map(tuple, log.events.values))
    lengths = Counter(user for user, _ in everything)
    settings = {"evaluate": {"protocol": protocol, "repeats": 2, "test_share": 0.25}}
    events, items = log.frames(spark)
    with Community(events, items, settings=settings) as community:
        splits = []
        for repeat in range(2):
            with community.protocol.test_split(repeat) as split:
                splits.append(parts_of(split))
        with community.protocol.tuning_split() as split:
            learnt, _, judged = parts_of(split)
    for training, validation, truth in splits:
        assert (training | truth, training & truth) == (everything, set())
        expected = {user: 1 if protocol == "leave_one_out" else math.floor(n / 4 + 0.5) for user, n in lengths.items()}
        assert Counter(user for user, _ in truth) == expected
        assert protocol == "holdout" or Counter(user for user, _ in validation) == expected
    assert splits[0][2] != splits[1][2]
    assert judged
    assert (learnt | judged, learnt & judged) == (everything - splits[0][2] - splits[1][2], set())

    in_changing_order = events.repartition(3).orderBy(F.expr("java_method('java.lang.Math', 'random')"))
    with Community(in_changing_order, items, settings=settings) as community, community.protocol.test_split(1) as split:
        assert parts_of(split) == splits[1]


@pytest.mark.slow
def test_the_next_day_tests_first_meetings_of_known_users_and_items(spark):
    def on(day):
        return datetime(2024, 1, day, 12)

    events = [
        ("a", "x", on(1)), ("b", "y", on(1)), ("b", "x", on(2)), ("a", "y", on(3)), ("b", "quiet", on(3)),
        ("c", "y", on(3)),  # a creator without history
        ("a", "x", on(3)), ("c", "x", on(3)), ("new", "x", on(3)), ("a", "fresh", on(3)), ("a", "quiet", on(4)),
    ]  # fmt: skip
    items = [("x", "c", on(1)), ("y", "d", on(1)), ("quiet", "d", on(2)), ("fresh", "d", on(3))]
    frames = (
        frame(spark, pd.DataFrame(events, columns=["user_id", "item_id", "timestamp"])),
        frame(spark, pd.DataFrame(items, columns=["item_id", "creator_id", "created_at"])),
    )
    settings = {"evaluate": {"repeats": 1, "models": ["popularity"], "exhibits": False}}
    with Community(*frames, date="2024-01-04", settings=settings) as community:
        with community.protocol.test_split(0) as split:
            assert parts_of(split)[::2] == (
                {("a", "x"), ("b", "y"), ("b", "x")},
                {("a", "y"), ("b", "quiet"), ("c", "y")},
            )
        with community.protocol.tuning_split() as split:
            assert parts_of(split)[::2] == ({("a", "x"), ("b", "y")}, {("b", "x")})
        measured = community.evaluate().measured.set_index(["slice", "metric"]).value
    # The fallback gives c the newer item quiet, and then y, which is also below x.
    assert (measured["activity:0", "mrr@5"], measured["activity:0", "auc"]) == (0.5, 0)
    with (
        Community(*frames, date="2025-01-01", settings=settings) as community,
        pytest.raises(InputError, match="Set --date"),
    ):
        community.evaluate()


def test_a_log_too_short_for_its_repeats_is_refused_at_once(spark):
    events = pd.DataFrame({"user_id": [1, 1], "item_id": [1, 2], "timestamp": ["2024-01-01", "2024-01-02"]})
    with Community(frame(spark, events), date="2024-01-03") as community, pytest.raises(InputError, match="repeats"):
        community.evaluate()


def test_the_next_day_needs_times(spark):
    community = Community(*random_log(0).frames(spark), settings={"evaluate": {"protocol": "next_day"}})
    with community, pytest.raises(InputError, match="no times"):
        community.evaluate()


def test_trending_is_left_out_of_a_drawn_protocol_only_where_no_models_are_named(spark):
    with Community(*random_log(0).frames(spark)) as community:
        assert {variant.name for variant in model_variants(community.protocol)} == set(USUAL_VARIANTS) - {"trending"}
        named = with_changes(community.settings, {"evaluate.models": list(USUAL_VARIANTS)})
        with pytest.raises(InputError, match="trending can only be judged"):
            model_variants(replace(community.protocol, settings=named))


def test_the_exhibits_of_the_log_equal_their_definitions(spark):
    log = random_log(4, events=150)
    site = Site(log)
    with Community(*log.frames(spark)) as community:
        histograms, shared = (
            experiments.similarity_histograms(community.dataset, community.features),
            experiments.shared_items(community.dataset, 0),
        )
    for name, whole in (("H1", 0), ("H2", 1)):
        bars = Counter(math.ceil(Fraction(10 * row[2], max(row[whole], 1))) for row in site.role_similarity().values())
        assert histograms[name] == [bars[bar] for bar in range(11)]
    created = {user: {item for item, creator in site.creator.items() if creator == user} for user in site.users}
    for name, items in (("C_u", site.history), ("P_u", created)):
        sets = [[history for history in site.history.values() if history & items[user]] for user in site.users]
        bars = Counter(min(len(first & second), 10) for members in sets for first, second in combinations(members, 2))
        assert shared[name] == [bars[bar] for bar in range(11)]


@pytest.mark.slow
def test_auc_against_a_sample_of_the_items_is_close_to_the_exact_one(spark, monkeypatch):
    monkeypatch.setattr("sparkugc.evaluation.variants.MOST_EXACT_SCORES", 0)
    monkeypatch.setattr("sparkugc.evaluation.variants.FEWEST_AUC_ITEMS", 200)
    settings = {"model": {"name": "naive_bayes"}}
    with Community(*planted().log().frames(spark), settings=settings) as site, site.protocol.test_split(0) as split:
        variant, shares = Variant("", site.settings), [auc_share(split, metric) for metric in ("auc", "ndcg@10")]
        exact, estimated = (
            fit_and_score(split, variant, 5, share, split.dataset.frames)[0].toPandas() for share in shares
        )
    assert shares == [1, 200 / 480]
    assert exact.drop(columns="auc").equals(estimated.drop(columns="auc"))
    assert 0 < abs(exact.auc.mean() - estimated.auc.mean()) < 0.02
