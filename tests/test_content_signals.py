"""Tokens, vectors and the signals of content, each against its definition."""

from collections import Counter
from math import log as ln

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.memory_log import indexed
from sparkugc.data.log import Partition
from sparkugc.data.tokens import FIELDS, field_of, label_tokens, word_tokens
from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import Blocks, InMemory
from sparkugc.engine.sparse import Ragged, row_starts
from sparkugc.engine.vectors import unit_length
from sparkugc.features.content import content
from sparkugc.models.blend import interests
from sparkugc.models.blend.pool_content import RIDGE, outside_content, predicted_audience
from sparkugc.models.blend.signals import MATCH_SIGNALS, USUAL_MATCH
from sparkugc.retrieval.content import FIELD_WEIGHTS, VECTOR_WEIGHT, Documents, Vocabulary, likenesses, offer_by_terms
from sparkugc.retrieval.lists import finished_lists, impersonal_lists
from sparkugc.retrieval.scan import ItemBlock


def words(text):
    return set(word_tokens(pa.array([text], pa.string()))[0]) - {0}


@pytest.mark.parametrize(
    ("text", "same", "other"),
    [
        ("Night trains, in EUROPE!", "europe in trains night night", "night train"),
        ("Ｃａｆé Straße", "café straße", "cafe"),
        ("Ночной ПОЕЗД", "поезд ночной", "поезда"),
        ("東京の夜行列車", "夜行列 列車 東京の の夜", "大阪"),
        ("iPhoneが故障", "iphone が故障", "iphone"),
        ("हिन्दी समाचार", "समाचार हिन्दी", "हिन्दी"),
        ("", None, "a"),
        ("my 🚲🚂", "🚂 my 🚲", "my"),
    ],
)
def test_words_in_any_script(text, same, other):
    assert words(text) == words(same) != words(other)


def test_a_long_text_keeps_its_first_words_and_a_label_stays_whole():
    assert words(" ".join(map(str, range(5000)))) == words(" ".join(map(str, range(64))))
    tokens = label_tokens("tags", pa.array([["New York", " new york", "", None], None, ["york"]]))
    assert np.count_nonzero(tokens, axis=1).tolist() == [1, 0, 1]
    assert tokens[0, 0] != tokens[2, 0] not in words("york")
    assert set(field_of(tokens[tokens > 0])) == {FIELDS.index("tags")}


def random_content(rng, count):
    """Some items lack tokens, a vector or both."""
    tokens = np.stack([rng.permutation(24)[:6] for _ in range(count)])
    tokens = (tokens << 2 | tokens % 3 + 1) * (rng.random((count, 6)) < 0.6) * (rng.random((count, 1)) < 0.8)
    vectors = unit_length(rng.normal(size=(count, 5))) * (rng.random((count, 1)) < 0.7)
    return {"tokens": tokens.astype(np.int32), "vector": vectors.astype(np.float32)}


def tf_idf(described):
    """For each item and field, the weights by token. Also each token's share of the items."""
    counts = Counter(token for row in described["tokens"] for token in row if token)
    share = {token: count / (len(described["tokens"]) + 1) for token, count in counts.items()}
    fields = [
        [{token: -ln(share[token]) for token in row if token & 3 == field} for field in (1, 2, 3)]
        for row in described["tokens"]
    ]
    return [
        [{token: weight / np.linalg.norm([*each.values()]) for token, weight in each.items()} for each in row]
        for row in fields
    ], share


def product(one, other):
    return sum(weight * other.get(token, 0) for token, weight in one.items())


@pytest.mark.parametrize("seed", range(4))
def test_the_signals_follow_their_definitions(seed, monkeypatch):
    monkeypatch.setattr(interests, "LATEST_ITEMS", 20)
    rng, count, users = np.random.default_rng(seed), 40, 6
    described, appeal = random_content(rng, count), rng.normal(size=count).astype(np.float32)
    vocabulary, (weights, share), vectors = Vocabulary.of(described["tokens"]), tf_idf(described), described["vector"]
    held = Documents.of(described, vocabulary)._asdict() | vocabulary._asdict() | {"appeal": appeal}
    rows = [np.sort(rng.choice(users - 1, size, p=[0.6, 0.1, 0.1, 0.1, 0.1])) for size in (60, 8)]
    edges = [
        Ragged(row_starts(row, users), {"place": rng.integers(-1, count, len(row)), "age": rng.random(len(row))})
        for row in rows
    ]
    found = interests.Interests.of(
        ItemBlock({}, {"pool_content": held}),
        {"has_outside": np.zeros(users, bool), "signals": np.log1p(np.float32([each.lengths for each in edges])).T},
        *edges,
        True,
    )
    out = np.empty((users * count, len(MATCH_SIGNALS)), np.float32)
    found.describe(out, 0, 0, users, np.arange(users + 1) * count, np.tile(np.arange(count, dtype=np.int32), users))

    for user in range(users):
        own = sorted(
            (age, place)
            for each in edges
            for row, place, age in zip(each.rows, *each.columns.values(), strict=True)
            if row == user
        )
        own = [place for _, place in own if place >= 0 and (any(weights[place]) or vectors[place].any())][:20]
        for item in range(count):
            expected = []
            for field in range(3):
                for decay in (1, interests.DECAY):
                    total = Counter()
                    for position, place in enumerate(own):
                        total.update(
                            {token: weight * decay**position for token, weight in weights[place][field].items()}
                        )
                    expected.append(product(weights[item][field], total) / (product(total, total) ** 0.5 or 1))
                lifts = (
                    sum(token in weights[place][field] for place in own) / (len(own) + 1) / share[token]
                    for token in weights[item][field]
                )
                expected.append(np.log1p(max(lifts, default=0)))
            for decay in (1, interests.DECAY):
                total = decay ** np.arange(len(own)) @ vectors[own]
                expected.append(total @ vectors[item] / (np.linalg.norm(total) or 1))
            best = (vectors[own[: interests.COMPARED_ONE_BY_ONE]] @ vectors[item]).max(initial=0)
            pairs, works = (each.lengths[user] for each in edges)
            usual = sum(USUAL_MATCH.get(name, 0) * value for name, value in zip(MATCH_SIGNALS, expected, strict=False))
            mean = vectors[own].sum(axis=0) / (len(own) + interests.BLANK_ITEMS)
            expected += [
                best,
                mean @ vectors[item],
                np.linalg.norm(mean),
                appeal[item],
                (works / max(works + pairs, 1)) ** 2 * usual,
            ]
            assert out[user * count + item] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_likeness_and_the_search_by_terms_follow_their_definitions(seed):
    rng, count = np.random.default_rng(seed), 30
    described, priors = random_content(rng, count), rng.normal(size=count) / 4
    vocabulary, (weights, _), vectors = Vocabulary.of(described["tokens"]), tf_idf(described), described["vector"]
    documents, (rows, places) = Documents.of(described, vocabulary), np.indices((count, count)).reshape(2, -1)
    by_field = np.array([[list(map(product, one, other, strict=True)) for other in weights] for one in weights])
    products = by_field @ FIELD_WEIGHTS + VECTOR_WEIGHT * vectors @ vectors.T
    lengths, balanced = np.sqrt(products.diagonal()) + 1e-9, documents.balanced(vocabulary)
    assert likenesses(balanced, rows, balanced, places) == pytest.approx(
        (products / np.outer(lengths, lengths)).ravel(), abs=1e-4
    )

    lists, items = (
        impersonal_lists(count, 4, 0),
        {"item": np.arange(0, count, 2, dtype=np.int32), "creator": np.zeros(15, np.int32)},
    )
    offer_by_terms(lists, np.arange(count), documents.matrix(vocabulary), documents, items, priors[::2])
    listed, shared = finished_lists(lists), by_field.sum(axis=2)
    for row in range(count):
        matching = [item for item in items["item"] if shared[row, item]]
        assert (
            listed["item"][listed["row"] == row].tolist()
            == sorted(matching, key=lambda i: -shared[row, i] - priors[i])[:4]
        )


def test_the_predicted_audience_is_a_ridge_regression():
    rng = np.random.default_rng(0)
    described, audience, known = random_content(rng, 400), rng.normal(size=400), np.arange(300)
    vocabulary = Vocabulary.of(described["tokens"])
    documents = Documents.of(described, vocabulary)
    features = np.hstack([documents.matrix(vocabulary).toarray(), documents.vector])
    gram = features[known].T @ features[known] + RIDGE * np.eye(features.shape[1])
    weights = np.linalg.solve(gram, features[known].T @ (audience[known] - audience[known].mean()))
    assert predicted_audience(documents, vocabulary, known, audience) == pytest.approx(features @ weights, abs=1e-3)


def test_short_vectors_are_the_principal_components_and_items_outside_the_pool_count(monkeypatch):
    monkeypatch.setattr("sparkugc.features.content.WIDTH", 3)
    rng, count = np.random.default_rng(0), 60
    raw = ((rng.normal(size=(count, 8)) * 0.6 ** np.arange(8) + 1) * (np.arange(count) % 10 > 0)[:, None]).astype(
        np.float16
    )
    tokens = random_content(rng, count)["tokens"]
    # User 0 has consumed items 1 to 6, the last most recently. User 1 has written item 7.
    creator = np.where(np.arange(count) == 7, 1, -1)
    log = indexed(
        np.zeros(6, int), np.arange(1, 7), creator, 2, partitions=2, age=np.arange(6, 0, -1), born=np.full(count, 9)
    )
    halves = (
        Block(half, "content", half, {"tokens": tokens[rows], "embedding": raw[rows]})
        for half, rows in enumerate(np.split(np.arange(count), 2))
    )
    log = log.replacing("content", InMemory.holding(halves), embedding_width=8)
    found = content(0, log, Blocks())
    vectors = np.vstack([block["vector"] for block in InMemory.listed(found.only("content"))]).astype(float)
    present = unit_length(raw[raw.any(axis=1)].astype(float))
    expected = np.zeros((count, 3))
    expected[raw.any(axis=1)] = unit_length(
        (present - present.mean(0)) @ np.linalg.svd(present - present.mean(0))[2][:3].T
    )
    assert vectors @ vectors.T == pytest.approx(expected @ expected.T, abs=5e-3)

    pool = InMemory().share(InMemory.holding([Block(0, "index", 0, {"item": np.int32([6])})]))
    outside = Partition(log, 0, InMemory.listed(outside_content(0, pool, log, found)))["outside_content"]
    for user, items in enumerate(([2, 3, 4, 5], [7])):
        assert {*outside["outside_tokens"][user], 0} == {*tokens[items].ravel(), 0}
        assert outside["outside_vector"][user] == pytest.approx(unit_length(vectors[items].sum(0)[None])[0], abs=5e-3)
