"""The blend's and trending's arithmetic on arrays, without Spark."""

import json
import math
from functools import partial

import numpy as np
import pytest

from sparkugc.engine.blocks import Block, joined, of_kind, read_message, select_rows, split_by_part
from sparkugc.engine.memory_exchange import InMemory
from sparkugc.engine.sparse import row_starts
from sparkugc.features import decay
from sparkugc.models.blend.fitting import fit_network
from sparkugc.models.blend.graph import Graph, index_side, sweep
from sparkugc.models.blend.least_squares import improved
from sparkugc.models.blend.reranker import Network, untaught
from sparkugc.models.blend.signals import HALF_LIVES, ITEM_SIGNALS, SIGNALS, USER_SIGNALS
from sparkugc.retrieval.layout import Layout

USERS, ITEMS, WIDTH = 20, 30, 4


def random_edges(seed):
    rng = np.random.default_rng(seed)
    born, creator = rng.uniform(0, 20, ITEMS), rng.integers(-1, USERS, ITEMS)
    user, item = np.nonzero(rng.random((USERS, ITEMS)) < 0.3)
    return {
        "user": np.append(user, creator),
        "item": np.append(item, np.arange(ITEMS)),
        "age": np.append(born[item] * rng.random(len(item)), born),
        "weight": np.append(rng.choice([1, 2], len(item)), np.ones(ITEMS)).astype(np.float32),
        "made": np.arange(len(item) + ITEMS) >= len(item),
        "born": np.append(born[item], born),
    }


def signals_of(edges, now, half_life, parts=1):
    graph = Graph(parts, USERS, ITEMS, 200, WIDTH, half_life)
    start = {"user": np.arange(USERS), "vector": np.random.default_rng(0).standard_normal((USERS, WIDTH), np.float32)}
    indexed = [
        Block(part, "start", part, select_rows(start, rows)) for part, rows in split_by_part(start["user"], parts)
    ]
    for side in ("user", "item"):
        known = select_rows(edges, edges[side] >= 0)
        for part, rows in split_by_part(known[side], parts):
            indexed += index_side(graph, side, part, select_rows(known, rows))
    made = sweep(graph, Layout(2, USERS // 2, 2 * parts), InMemory(), indexed, now)
    tables = [joined(of_kind(blocks, f"{side}_signals")) for blocks, side in zip(made, ("user", "item"), strict=True)]
    return [select_rows(table, np.argsort(table[side])) for table, side in zip(tables, ("user", "item"), strict=True)]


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


@pytest.mark.parametrize(("seed", "parts"), [(0, 1), (1, 3)])
def test_signals_agree_with_their_definitions(seed, parts):
    edges, now = random_edges(seed), 4
    users, items = signals_of(edges, now, 2.0, parts)
    rows = [dict(zip(edges, values, strict=True)) for values in zip(*edges.values(), strict=True)]
    pairs, works = ([e for e in rows if e["age"] > now and e["made"] == made] for made in (False, True))

    def among(found, side, index):
        return [e for e in found if e[side] == index]

    def decayed(found, days):
        return sum(e["weight"] * 0.5 ** ((e["age"] - now) / days) for e in found)

    def span(days):
        return math.log(days + 0.02)

    assert list(np.flatnonzero(items["exists"])) == [e["item"] for e in works]
    for birth in works:
        own = among(pairs, "item", birth["item"])
        siblings = among(works, "user", birth["user"]) if birth["user"] >= 0 else []
        expected = {
            "consumers": math.log1p(len(own)),
            "creator_works": math.log1p(len(siblings)),
            "creator_audience": math.log1p(
                sum(len(among(pairs, "item", e["item"])) for e in siblings) / (len(siblings) + 1)
            ),
            "age": span(birth["age"] - now),
            "quiet": span(min(e["age"] for e in [*own, birth]) - now),
            "trend": math.log(decayed([*own, birth], 2) + 0.02),
            **{f"consumers_{name}": math.log(decayed(own, days) + 0.02) for name, days in HALF_LIVES.items()},
        }
        assert dict(zip(ITEM_SIGNALS, items["signals"][birth["item"]], strict=True)) == pytest.approx(
            expected, abs=1e-5
        )
    for user in np.flatnonzero(users["known"]):
        own, made = among(pairs, "user", user), among(works, "user", user)
        expected = {
            "length": math.log1p(len(own)),
            "works": math.log1p(len(made)),
            "mainstream": sum(math.log1p(len(among(pairs, "item", e["item"]))) for e in own) / (len(own) + 1),
            "idle": span(min(e["age"] for e in own + made) - now),
            "activity": math.log(decayed(own, 7) + 0.1),
            "delay": sum(span(e["born"] - e["age"]) for e in own) / (len(own) + 1),
            # These come from their feature tables.
            "coverage": 0,
            "role_similarity": 0,
        }
        assert dict(zip(USER_SIGNALS, users["signals"][user], strict=True)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("half_life", [None, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_no_signal_has_seen_a_later_pair(seed, half_life):
    edges, now = random_edges(seed), 5
    earlier = select_rows(edges, edges["made"] | (edges["age"] > now))
    for whole, cut in zip(signals_of(edges, now, half_life), signals_of(earlier, now, half_life), strict=True):
        for name in whole:
            np.testing.assert_allclose(whole[name], cut[name], atol=1e-4)


def test_least_squares_does_not_depend_on_the_parts():
    for one, three in zip(*(signals_of(random_edges(0), 0, None, parts) for parts in (1, 3)), strict=True):
        np.testing.assert_allclose(
            one["taste"] @ one["taste"].T, three["taste"] @ three["taste"].T, rtol=1e-2, atol=1e-6
        )


def test_a_network_scores_as_written_and_survives_json():
    rng, count = np.random.default_rng(0), len(SIGNALS)
    shapes = [count, count, count, (count, 5), 5, 5]
    network = Network.of(*(rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape) for shape in shapes))
    signals = rng.standard_normal((1300, count), np.float32)
    x = (signals - network.centre) / network.spread
    scores = Network.from_json(json.loads(json.dumps(network.to_json()))).score(signals)
    np.testing.assert_allclose(
        scores, x @ network.linear + np.maximum(x @ network.hidden + network.hidden_bias, 0) @ network.output, atol=1e-3
    )
    assert network.score(signals[777:780]).tolist() == scores[777:780].tolist()


def fitted(lists, utility, start=None, seed=0):
    """Lists of 50 candidates, of which one is drawn by the softmax of the utility."""
    rng = np.random.default_rng(seed)
    signals = rng.standard_normal((lists * 50, len(SIGNALS))).astype(np.float16)
    chosen = (
        utility(dict(zip(SIGNALS, signals.T.astype(float), strict=True))) + rng.gumbel(size=len(signals))
    ).reshape(lists, 50)
    arrays = {
        "lot": rng.random(lists),
        **{name: np.full(lists, value) for name, value in {"length": 50, "relevant": 1, "eligible": 50}.items()},
        "label": (chosen == chosen.max(axis=1, keepdims=True)).ravel().astype(np.float32),
        "signals": signals,
    }
    network, validation = read_message(*fit_network(start, True, 0, 0, [Block(0, "examples", 0, arrays)]))
    return Network.from_json(network), validation


def test_the_blend_beats_its_parts_and_learns_an_interaction():
    network, found = fitted(2000, lambda s: s["trending_rank"] + s["tie"] + 1.5 * s["age"] * s["idle"])
    assert len(network.output)
    assert found["blend_ndcg@10"] > 1.5 * found["trending_ndcg@10"] > 2 * found["chance_ndcg@10"]
    assert found["abcprec_ndcg@10"] == pytest.approx(found["chance_ndcg@10"], abs=0.03)


def test_noise_validates_at_chance():
    _, found = fitted(2000, lambda s: 0)
    assert found["blend_ndcg@10"] == pytest.approx(found["chance_ndcg@10"], abs=3 * found["blend_error"])


def test_too_few_lists_leave_the_untaught_weights_and_a_warm_night_moves_little():
    network, _ = fitted(20, lambda s: 3 * s["tie"])
    assert network.to_json() == untaught(True).to_json()
    nudged, _ = fitted(200, lambda s: 3 * s["tie"], start=network)
    assert 0 < nudged.linear[SIGNALS.index("tie")] < 0.1


def test_a_warm_night_gives_no_error_where_its_lists_show_no_spread():
    start = untaught(True)
    _, one = fitted(1, lambda s: 0, start)
    _, all_missed = fitted(5, lambda s: -100 * start.score(np.stack(list(s.values()), 1).astype(np.float32)), start)
    assert (one["blend_lists"], all_missed["blend_lists"], all_missed["blend_ndcg@10"]) == (1, 5, 0)
    assert "blend_ndcg@10" in one
    assert "blend_error" not in one | all_missed


def half_life_and_scores(lifetime, parts, seed=0):
    rng = np.random.default_rng(seed)
    born = rng.uniform(0, 200, 2000)
    item = rng.choice(2000, 60_000, p=(appeal := rng.lognormal(size=2000)) / appeal.sum())
    age = born[item] - rng.exponential(lifetime, len(item))
    rows = {"item": np.append(item[age > 0], np.arange(2000)), "age": np.append(age[age > 0], born)}
    rows |= {
        "weight": rng.choice([1.0, 2.0], len(rows["age"])),
        "is_pair": np.arange(len(rows["age"])) < np.sum(age > 0),
    }
    counted = [
        b
        for part, at in split_by_part(rows["item"], parts)
        for b in decay.count_decayed(0, part, select_rows(rows, at))
    ]
    half_life = read_message(*decay.choose_half_life(0, counted))
    scores = InMemory().run(partial(decay.scores_under, half_life), of_kind(counted, "scores"))
    return half_life, {i: t for part in scores for i, t in zip(part["item"], part["trend"], strict=True)}, rows


def test_the_half_life_follows_the_log_and_the_counts_their_definition():
    fast, scores, rows = half_life_and_scores(0.3, 1)
    assert fast <= 0.5 < 2 <= half_life_and_scores(30, 1)[0]
    assert half_life_and_scores(0.3, 3)[:2] == (fast, scores)
    for item in range(0, 2000, 9):
        own = select_rows(rows, rows["item"] == item)
        assert scores[item] == pytest.approx(
            own["weight"] @ 0.5 ** (own["age"] / fast)
            + 1e-9 * (own["is_pair"].sum() + 0.5) * min(14 / own["age"].min(), 1) ** 8,
            rel=1e-5,
            abs=1e-30,
        )
