"""The blend's and trending's arithmetic on arrays, without Spark."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from benchmarks.memory_log import indexed, table
from sparkugc.config.loading import parse_settings
from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Block, read_message
from sparkugc.engine.engine import Blocks, InMemory, by_partition
from sparkugc.engine.sparse import row_starts
from sparkugc.features.cache import Features
from sparkugc.features.cooccurrence import neighbour_counter, sample_panel
from sparkugc.models.blend import embeddings, pool
from sparkugc.models.blend.candidates import Sources
from sparkugc.models.blend.fitting import fit_reranker
from sparkugc.models.blend.least_squares import improved
from sparkugc.models.blend.proposals import Proposals, load_pool, with_user_model
from sparkugc.models.blend.reranker import Reranker, untrained
from sparkugc.models.blend.signals import HALF_LIVES, ITEM_SIGNALS, SIGNALS, USER_SIGNALS
from sparkugc.models.blend.user_neighbours import MOST_USERS_OF_AN_ITEM, Neighbours
from sparkugc.models.naive_bayes.scorer import NaiveBayesScorer
from sparkugc.models.registry import recommender_for
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.scan import ListOptions, UserBatch

USERS, ITEMS, WIDTH = 20, 30, 4
SETTINGS = parse_settings({})
# Each user's consumer vector, its memory, their creator vector and its memory, in numbers that half precision holds.
STATE = np.random.default_rng(0).integers(-8, 9, (USERS, 2 * WIDTH + 2)).astype(np.float32) / 8


def random_site(seed):
    rng = np.random.default_rng(seed)
    born, creator = rng.uniform(0, 20, ITEMS), rng.integers(-1, USERS, ITEMS)
    user, item = np.nonzero((rng.random((USERS, ITEMS)) < 0.3) & (np.arange(USERS)[:, None] != creator))
    pairs = {
        "user": user,
        "item": item,
        "age": born[item] * rng.random(len(item)),
        "weight": rng.choice([0.5, 2], len(item)),
    }
    return pd.DataFrame(pairs), pd.DataFrame({"item": range(ITEMS), "user": creator, "age": born, "weight": 1.0})


def replayed(pairs, works, now, half_life, partitions=1):
    """The pool as of `now`, and each partition's proposals."""
    log = indexed(
        *pairs[["user", "item"]].to_numpy().T, works.user, USERS, partitions, pairs.age, works.age, pairs.weight
    )
    log = replace(log, mean_weight=1.0, cut=log.cut if half_life else None)
    features = Features(log, SETTINGS)
    counts = sample_panel(SETTINGS.naive_bayes, now, log, features.popularity, Blocks())
    state = InMemory.holding(
        log.users.send("user_state", 0, np.arange(USERS), {"user": np.arange(USERS), "state": STATE})
    )
    plan = pool.PoolPlan(
        SETTINGS,
        {**counts.figures, "width": WIDTH, "half_life": half_life, "mean_coverage": 0},
        (now,),
        neighbour_counter(SETTINGS.naive_bayes, log, counts),
    )
    built = pool.build_pool(plan, log, state + counts, features.popularity + features.trending)
    items, proposals = load_pool(log.engine.share(built.only(*pool.SHARED_KINDS))), []
    sources = Sources(FactorScorer(WIDTH), NaiveBayesScorer(0.5, False), log.has_times)
    for number, inbox in by_partition(
        InMemory.listed(log.only("pairs", "hidden", "works"), built.only(*pool.USER_KINDS))
    ):
        partition = Partition(log, number, inbox)
        audience = with_user_model(UserBatch.of(partition), partition, WIDTH)
        audience = audience.with_rows(history=audience.history.where(audience.history.columns["age"] > now))
        proposals.append(Proposals.made(sources, ListOptions(1), audience, items, log, now))
    return items.items, proposals


def signals_of(*given):
    """A row for each candidate, by user and item."""
    items, proposals = replayed(*given)
    tables = []
    for each in proposals:
        users = np.repeat(each.batch.users["user"], np.diff(each.candidates.starts))
        index = pd.MultiIndex.from_arrays([users, items["item"][each.candidates.places]])
        tables.append(pd.DataFrame(np.concatenate([rows.copy() for _, rows in each.signals()]), index, SIGNALS))
    return pd.concat(tables).sort_index()


@pytest.mark.parametrize("seed", range(3))
def test_conjugate_gradients_reach_the_written_least_squares(seed):
    rng = np.random.default_rng(seed)
    others, liked = rng.standard_normal((ITEMS, WIDTH), np.float32), rng.random((USERS, ITEMS)) < 0.2
    confidence = np.where(liked, rng.uniform(2, 9, liked.shape), 1).astype(np.float32)
    row, other = np.nonzero(liked)
    start = rng.standard_normal((USERS, WIDTH), np.float32)
    found = improved(start, row_starts(row, USERS), other, confidence[liked], others, others.T @ others, 3, steps=8)
    for x, c, p in zip(found, confidence, liked, strict=True):
        expected = np.linalg.solve(others.T * c @ others + 3 * np.eye(WIDTH), others.T @ (c * p))
        np.testing.assert_allclose(x, expected, atol=1e-4)


@pytest.mark.parametrize(("seed", "partitions"), [(0, 1), (1, 3)])
def test_signals_agree_with_their_definitions(seed, partitions):
    (pairs, works), now = random_site(seed), 4
    found = signals_of(pairs, works, now, 2.0, partitions)
    pairs, works = (list(edges[edges.age > now].itertuples()) for edges in (pairs, works))
    birth = {work.item: work for work in works}

    def among(edges, side, index):
        return [edge for edge in edges if getattr(edge, side) == index >= 0]

    def decayed(edges, days):
        return sum(edge.weight * 0.5 ** ((edge.age - now) / days) for edge in edges)

    def span(days):
        return math.log(days + 0.02)

    def consumed(user, creator):
        return sum(birth[pair.item].user == creator >= 0 for pair in among(pairs, "user", user))

    known = {edge.user for edge in pairs + works} - {-1}
    met = {(edge.user, edge.item) for edge in pairs + works}
    assert set(found.index) == {(user, item) for user in known for item in birth} - met
    for (user, item), signals in found.iterrows():
        audience, siblings = among(pairs, "item", item), among(works, "user", creator := birth[item].user)
        own, made = among(pairs, "user", user), among(works, "user", user)
        expected = {
            "consumers": math.log1p(len(audience)),
            "creator_works": math.log1p(len(siblings)),
            "creator_audience": math.log1p(
                sum(len(among(pairs, "item", e.item)) for e in siblings) / (len(siblings) + 1)
            ),
            "age": span(birth[item].age - now),
            "quiet": span(min(edge.age for edge in [*audience, birth[item]]) - now),
            "trend": math.log(decayed([*audience, birth[item]], 2) + 0.02),
            **{f"consumers_{name}": math.log(decayed(audience, days) + 0.02) for name, days in HALF_LIVES.items()},
            "length": math.log1p(len(own)),
            "works": math.log1p(len(made)),
            "mainstream": sum(math.log1p(len(among(pairs, "item", e.item))) for e in own) / (len(own) + 1),
            "idle": span(min(edge.age for edge in own + made) - now),
            "activity": math.log(decayed(own, 7) + 0.1),
            "delay": sum(span(birth[edge.item].age - edge.age) for edge in own) / (len(own) + 1),
            # These come from their feature tables.
            "coverage": 0,
            "role_similarity": 0,
            "tie": math.log1p(consumed(user, creator)),
            "tie_back": math.log1p(consumed(creator, user)),
            "abcprec_taste": STATE[user, :WIDTH] @ STATE[creator, WIDTH + 1 : -1] * (creator >= 0),
        }
        assert expected.keys() >= {*ITEM_SIGNALS, *USER_SIGNALS}
        assert dict(signals[list(expected)]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("partitions", "size"), [(1, ITEMS), (3, 8)])
def test_the_pool_is_the_most_trending_items_and_embeddings_are_means_over_it(monkeypatch, partitions, size):
    monkeypatch.setattr(pool, "POOL_ITEMS_WITH_TIMES", size)
    (pairs, works), now = random_site(2), 4
    items, proposals = replayed(pairs, works, now, 2.0, partitions)
    edges = pd.concat([pairs, works]).query("age > @now")
    members = (edges.weight * 0.5 ** (edges.age / 2)).groupby(edges.item).sum().nlargest(size).index.sort_values()
    assert list(items["item"][items["member"] & items["exists"]]) == list(members)

    def unit(vectors):
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-18)

    weights = np.zeros((USERS + 1, ITEMS))
    weights[edges.user, edges.item] = edges.weight
    inside, outside = weights[:-1, members], weights[:-1].sum(axis=1) - weights[:-1, members].sum(axis=1)
    noise = np.random.default_rng(0).standard_normal((USERS, WIDTH), np.float32)
    users = start = unit(STATE[:, :WIDTH]) + embeddings.NOISE * noise
    for _ in range(2):
        means = unit(inside.T @ users)
        users = unit(inside @ means + embeddings.OUTSIDE_WEIGHT * outside[:, None] * start)
    np.testing.assert_allclose(items["embedding"][np.isin(items["item"], members)], means, atol=5e-3)
    np.testing.assert_allclose(np.concatenate([each.batch.users["embedding"] for each in proposals]), users, atol=5e-3)


@pytest.mark.parametrize("size", [ITEMS, 8])
@pytest.mark.parametrize("half_life", [None, 1.0])
@pytest.mark.parametrize("seed", range(2))
def test_no_candidate_and_no_signal_has_seen_a_later_pair(monkeypatch, seed, half_life, size):
    monkeypatch.setattr(pool, "pool_size", lambda log: size)
    (pairs, works), now = random_site(seed), 5
    whole, cut = (signals_of(given, works, now, half_life) for given in (pairs, pairs[pairs.age > now]))
    pd.testing.assert_frame_equal(whole, cut, atol=1e-4)


@pytest.mark.parametrize(("seed", "partitions"), [(0, 1), (1, 3)])
def test_the_neighbour_lift_agrees_with_its_definition(seed, partitions):
    (pairs, works), now = random_site(seed), 4
    found = signals_of(pairs, works, now, None, partitions).neighbour_lift
    edges = pd.concat([pairs[pairs.age > now], works[works.user >= 0]])
    items_of, users_of = (edges.groupby(one)[other].agg(set) for one, other in (("user", "item"), ("item", "user")))

    def likeness(user, other):
        shared = items_of[user] & items_of[other]
        return sum(len(users_of[item]) ** -0.5 for item in shared) * len(items_of[other]) ** -0.5

    for (user, item), value in found.items():
        audience, usual = users_of.get(item, ()), np.mean([likeness(user, other) for other in items_of.index])
        lift = sum(likeness(user, other) for other in audience) / (len(audience) + 2) / usual
        assert value == pytest.approx(math.log(lift + 0.2), abs=1e-5)
    assert found.std() > 0.1


def test_the_sample_of_neighbours_is_bounded_however_popular_the_items_are():
    sample = Neighbours.sampled(csr_array(np.random.default_rng(0).random((5000, 20)) < 0.5))
    assert np.diff(sample.starts).mean() == pytest.approx(MOST_USERS_OF_AN_ITEM, rel=0.1)


def test_least_squares_does_not_depend_on_the_partitions():
    one, three = (signals_of(*random_site(0), 0, None, partitions).taste_product for partitions in (1, 3))
    pd.testing.assert_series_equal(one, three, rtol=1e-2, atol=1e-3)


def test_a_reranker_scores_as_written_and_survives_json():
    rng, count = np.random.default_rng(0), len(SIGNALS)
    shapes = [count, count, count, (count, 5), 5, 5]
    reranker = Reranker.of(*(rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape) for shape in shapes))
    signals = rng.standard_normal((1300, count), np.float32)
    x = (signals - reranker.centre) / reranker.spread
    scores = Reranker.from_json(json.loads(json.dumps(reranker.to_json()))).score(signals)
    np.testing.assert_allclose(
        scores,
        x @ reranker.linear + np.maximum(x @ reranker.hidden + reranker.hidden_bias, 0) @ reranker.output,
        atol=1e-3,
    )
    assert reranker.score(signals[777:780]).tolist() == scores[777:780].tolist()


def fitted(lists, utility, start=None, seed=0):
    """Lists of 50 candidates, of which one is drawn by the softmax of the utility."""
    rng = np.random.default_rng(seed)
    signals = rng.standard_normal((lists * 50, len(SIGNALS))).astype(np.float16)
    chosen = (
        utility(dict(zip(SIGNALS, signals.T.astype(float), strict=True))) + rng.gumbel(size=len(signals))
    ).reshape(lists, 50)
    arrays = {
        "fraction": rng.random(lists),
        "has_candidates": np.ones(lists, bool),
        **{name: np.full(lists, value) for name, value in {"length": 50, "relevant": 1, "eligible": 50}.items()},
        "label": (chosen == chosen.max(axis=1, keepdims=True)).ravel().astype(np.float32),
        "signals": signals,
    }
    found = fit_reranker(start or untrained(True), bool(start), True, 0, [Block(0, "examples", 0, arrays)])
    reranker, validation = read_message(*found)
    return Reranker.from_json(reranker), validation


def test_the_blend_beats_its_parts_and_learns_an_interaction():
    reranker, found = fitted(2000, lambda s: s["trending_rank"] + s["tie"] + 1.5 * s["age"] * s["idle"])
    assert len(reranker.output)
    assert found["blend_ndcg@10"] > 1.5 * found["trending_ndcg@10"] > 2 * found["chance_ndcg@10"]
    assert found["abcprec_ndcg@10"] == pytest.approx(found["chance_ndcg@10"], abs=0.03)


def test_noise_validates_at_chance():
    _, found = fitted(2000, lambda s: 0)
    assert found["blend_ndcg@10"] == pytest.approx(found["chance_ndcg@10"], abs=3 * found["blend_error"])


def test_too_few_lists_leave_the_untrained_weights_and_a_warm_night_moves_little():
    reranker, _ = fitted(20, lambda s: 3 * s["tie"])
    assert reranker.to_json() == untrained(True).to_json()
    fine_tuned, _ = fitted(200, lambda s: 3 * s["tie"], start=reranker)
    assert 0 < fine_tuned.linear[SIGNALS.index("tie")] < 0.1


def test_a_warm_night_gives_no_error_where_its_lists_show_no_spread():
    start = untrained(True)
    _, one = fitted(1, lambda s: 0, start)
    _, all_missed = fitted(5, lambda s: -100 * start.score(np.stack(list(s.values()), 1).astype(np.float32)), start)
    assert (one["blend_lists"], all_missed["blend_lists"], all_missed["blend_ndcg@10"]) == (1, 5, 0)
    assert "blend_ndcg@10" in one
    assert "blend_error" not in one | all_missed


def half_life_and_scores(lifetime, partitions, seed=0):
    rng = np.random.default_rng(seed)
    born = rng.uniform(0, 200, 2000)
    item = rng.choice(2000, 60_000, p=(appeal := rng.lognormal(size=2000)) / appeal.sum())
    pairs = pd.DataFrame({"item": item, "age": born[item] - rng.exponential(lifetime, len(item))}).query("age > 0")
    pairs["weight"] = rng.choice([1.0, 2.0], len(pairs))
    log = indexed(
        np.arange(len(pairs)),
        pairs.item.to_numpy(),
        np.full(2000, -1),
        len(pairs),
        partitions,
        pairs.age,
        born,
        pairs.weight,
    )
    found = Features(log, SETTINGS).trending
    return found.figures["half_life"], list(table(found, "fallback")["fallback"]), pairs, born


def test_the_half_life_follows_the_log_and_the_counts_their_definition():
    fast, scores, pairs, born = half_life_and_scores(0.3, 1)
    assert fast <= 0.5 < 2 <= half_life_and_scores(30, 1)[0]
    assert half_life_and_scores(0.3, 3)[:2] == (fast, scores)
    for item in range(0, 2000, 9):
        own = pairs[pairs.item == item]
        count = (own.weight / pairs.weight.mean()) @ 0.5 ** (own.age / fast) + 0.5 ** (born[item] / fast)
        floor = 1e-9 * (len(own) + 0.5) * min(14 / min([born[item], *own.age]), 1) ** 8
        assert scores[item] == pytest.approx(count + floor, rel=1e-5, abs=1e-30)


def test_without_times_a_reranker_that_lacks_a_signal_is_trained_anew():
    pairs, works = random_site(0)
    features, blend = Features(indexed(pairs.user, pairs.item, works.user, USERS), SETTINGS), recommender_for("blend")
    first = blend.fit(features, SETTINGS)
    indices = (
        Block(0, f"{side}_state_index", 0, {side: table(first.blocks, f"{side}_state")[side]})
        for side in ("user", "item")
    )
    start = replace(first, blocks=first.blocks.only(*blend.starting_tables) + InMemory.holding(indices))
    assert blend.fit(features, SETTINGS, start).is_warm
    del start.figures["network"]["signals"]["neighbour_lift"]
    assert not blend.fit(features, SETTINGS, start).is_warm
