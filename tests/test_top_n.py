"""The ranking task on arrays, without Spark."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from sparkugc.engine.blocks import of_kind, read_message, select_rows
from sparkugc.engine.sparse import Ragged
from sparkugc.retrieval import factor_scan
from sparkugc.retrieval.eligibility import as_memberships, is_public
from sparkugc.retrieval.factor_scan import FactorScorer
from sparkugc.retrieval.index import Trial, index_block, measure_recall
from sparkugc.retrieval.scan import ItemBlock, ListOptions, UserBatch, rank_users


def random_case(seed, exact):
    """With `exact`, small whole numbers: no rounding, and many ties."""
    rng = np.random.default_rng(seed)
    users, items, width = rng.integers(1, 400), rng.integers(1, 2500), rng.choice([1, 5, 64])

    def numbers(*shape):
        if exact:
            return rng.integers(-2, 3, shape).astype(np.float32)
        spread = rng.lognormal(size=(shape[0], 1)) * 0.9 ** np.arange(shape[1])
        centres = 3 * rng.standard_normal((3, shape[1]))[rng.integers(3, size=shape[0])]
        return (centres + rng.standard_normal(shape) * spread).astype(np.float32)

    user, item = np.nonzero(rng.random((users, items)) < rng.choice([0, 0.01, 0.99], (users, 1), p=[0.1, 0.8, 0.1]))
    events = rng.choice(3, len(user), p=[0.2, 0.7, 0.1])
    return (
        {"user": np.arange(users, dtype=np.int32), "scored": rng.random(users) < 0.9, "vector": numbers(users, width)},
        {
            "user": user.astype(np.int32),
            "item": item.astype(np.int32),
            "events": events,
        },
        {
            "item": np.arange(items, dtype=np.int32),
            "creator": rng.integers(-1, rng.choice([users, 12]), items, dtype=np.int32),
            "shown": rng.random(items) < 0.9,
            "allowed": np.arange(items) % 7 > 0,
            "scored": rng.random(items) < rng.choice([0.02, 0.95], p=[0.2, 0.8]),
            "fallback": rng.integers(5, size=items).astype(np.float32),
            "vector": numbers(items, width),
            "bias": numbers(items, 1)[:, 0],
        },
        dict(zip(("user", "creator"), np.int32(np.nonzero(rng.random((users, 12)) < 0.1)), strict=True)),
    )


def add_audiences(users, items, rng):
    """The keys 1 and 2 have large sections, and the others small ones. Some items also need the key 30."""
    count, chances = len(items["item"]), [0.4, 0.2, 0.2, *[0.01] * 20]
    first = rng.choice(len(chances), count, p=chances)
    items["audiences"] = np.column_stack([first, 30 * ((first > 0) & (rng.random(count) < 0.2))])
    users["keys"] = np.arange(31) * (rng.random((len(users["user"]), 31)) < 0.4)


def ranked(users, history, items, blocked, order, blocks, scorer, catalogue=None):
    rows = {
        "history": Ragged.sorted_from(
            history["user"], len(users["user"]), history | {"creator": items["creator"][history["item"]]}, "item"
        ),
        "blocked": Ragged.sorted_from(blocked["user"], len(users["user"]), blocked, "creator"),
        "works": Ragged(np.zeros(len(users["user"]) + 1, np.int64), {"item": np.empty(0, np.int32)}),
    }
    if "keys" in users:
        rows["memberships"] = as_memberships(users["keys"])
    catalogue = catalogue or [
        ItemBlock(select_rows(items, items["item"][block::blocks]), {}) for block in range(blocks)
    ]
    return rank_users(scorer, order, UserBatch(users, rows), catalogue)


def by_sorting(users, history, items, blocked, top_n, cap=0):
    for user in users["user"]:
        consumed = history["item"][history["user"] == user]
        is_fallback = ~(items["scored"] & users["scored"][user] & history["events"][history["user"] == user].any())
        score = np.where(
            is_fallback, items["fallback"], items["vector"].astype(float) @ users["vector"][user] + items["bias"]
        )
        order = np.lexsort((items["item"], -score, is_fallback))
        unwelcome = [user, *blocked["creator"][blocked["user"] == user]]
        listed, taken = [], Counter()
        if "keys" in users:
            order = order[np.isin(items["audiences"][order], [0, *users["keys"][user]]).all(axis=1)]
        for item in order[
            items["shown"][order] & ~np.isin(order, consumed) & ~np.isin(items["creator"][order], unwelcome)
        ]:
            taken[items["creator"][item]] += 1
            if not cap or items["creator"][item] < 0 or taken[items["creator"][item]] <= cap:
                listed.append(item)
            if len(listed) == top_n:
                break
        yield from ((user, rank, item, score[item], not is_fallback[item]) for rank, item in enumerate(listed, 1))


@pytest.fixture(params=["scan", "cuda", "cuda's code on the cpu"])
def scorer(request, monkeypatch):
    if request.param == "scan":
        return FactorScorer(0)
    if request.param != "cuda":
        monkeypatch.setattr(factor_scan, "choose_device", lambda wanted: torch.device("cpu"))
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return FactorScorer(0, "cuda")


@pytest.mark.parametrize("seed", range(12))
def test_lists_are_the_exact_top_n_with_ties_by_item_and_the_fallback_last(seed, scorer):
    case, top_n = random_case(seed, exact=True), [1, 10, 100][seed % 3]
    cap = [0, 0, 1, 3][seed // 3]
    lists = ranked(*case, ListOptions(top_n, cap), 1 + seed % 4, scorer)
    assert list(zip(*lists.values(), strict=True)) == list(by_sorting(*case, top_n, cap))


@pytest.mark.parametrize("seed", range(6))
def test_each_section_is_searched_for_its_members_alone(seed, scorer, monkeypatch):
    monkeypatch.setattr(factor_scan, "FEWEST_PAIRS_SCANNED", 1)
    users, _, items, _ = case = random_case(seed, exact=True)
    add_audiences(users, items, np.random.default_rng(seed))
    lists = ranked(*case, ListOptions(20, seed % 2), 1 + seed // 4, scorer)
    assert list(zip(*lists.values(), strict=True)) == list(by_sorting(*case, 20, seed % 2))


@pytest.mark.parametrize("seed", range(8))
def test_pruning_loses_nothing_and_blocks_change_nothing(seed, scorer):
    case = random_case(seed, exact=False)
    lists = ranked(*case, ListOptions(10), 1, scorer)
    assert lists["score"] == pytest.approx([row[3] for row in by_sorting(*case, 10)], rel=1e-4, abs=1e-4)
    np.testing.assert_equal(ranked(*case, ListOptions(10), 3, scorer), lists)


@pytest.mark.parametrize("lead", [0, 4, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_a_sample_that_flatters_its_block_costs_no_list_an_item(seed, lead):
    _, _, items, _ = case = random_case(seed, exact=True)
    items["shown"][:] = items["scored"][:] = True
    # A short first block leaves some scores and some fallback items in the lists.
    items["scored"][:8:2] = False
    places = [items["item"][:8], *np.array_split(items["item"][8:], 1 + seed % 2)]
    for block in places:
        items["bias"][block[:: factor_scan.SAMPLE_STRIDE]] += lead
    catalogue = [ItemBlock(select_rows(items, block), {}) for block in places]
    lists = ranked(*case, ListOptions(20), 1, FactorScorer(0), catalogue)
    assert list(zip(*lists.values(), strict=True)) == list(by_sorting(*case, 20))


@pytest.mark.parametrize("seed", range(4))
def test_the_reason_is_the_most_alike_of_the_history_items_that_may_be_named(seed, scorer):
    _, history, items, blocked = case = random_case(seed, exact=False)
    lists = ranked(*case, ListOptions(3, explain=True), 1 + seed, scorer)
    unit = items["vector"] / np.linalg.norm(items["vector"], axis=1, keepdims=True)
    for user, item, source, reason in zip(*map(lists.get, ("row", "item", "source", "because_item")), strict=True):
        citable = history["item"][(history["user"] == user) & (history["events"] > 0)]
        citable = citable[
            items["allowed"][citable] & ~np.isin(items["creator"][citable], blocked["creator"][blocked["user"] == user])
        ]
        if source and len(citable):
            assert reason in citable
            assert unit[reason] @ unit[item] == pytest.approx((unit[citable] @ unit[item]).max(), abs=1e-5)
        else:
            assert reason == -1


@pytest.mark.parametrize(("blocks", "cap", "is_private"), [(1, 0, False), (3, 0, False), (2, 1, False), (1, 0, True)])
def test_an_index_gives_full_lists_of_eligible_items_and_reports_its_recall(blocks, cap, is_private):
    rng = np.random.default_rng(blocks)
    users, history, items, blocked = random_case(3, exact=False)
    count, tastes = len(users["user"]), rng.standard_normal((40, 16))
    users["vector"] = (tastes[rng.integers(40, size=count)] + rng.standard_normal((count, 16))).astype(np.float32)
    items = {name: np.resize(items[name], 30_000) for name in ("creator", "shown", "fallback", "bias")} | {
        "item": np.arange(30_000, dtype=np.int32),
        "scored": np.ones(30_000, bool),
        "vector": (tastes[rng.integers(40, size=30_000)] + rng.standard_normal((30_000, 16))).astype(np.float32),
    }
    if is_private:
        add_audiences(users, items, rng)
    trial = Trial(users["vector"], history["user"], history["item"], 20, blocks)
    groups = [{name: array[number::blocks] for name, array in items.items()} for number in range(blocks)]
    public = (select_rows(group, is_public(group)) for group in groups)
    made = [block for number, group in enumerate(public) for block in index_block(trial, number, group)]
    catalogue = [
        ItemBlock(group, {"index": index.arrays}) for group, index in zip(groups, of_kind(made, "index"), strict=True)
    ]
    lists = ranked(users, history, items, blocked, ListOptions(20, cap), blocks, FactorScorer(0), catalogue)
    exact = ranked(users, history, items, blocked, ListOptions(20, cap), blocks, FactorScorer(0))
    np.testing.assert_equal((lists["row"], lists["rank"]), (exact["row"], exact["rank"]))
    found, wanted = (set(zip(each["row"], each["item"], strict=True)) for each in (lists, exact))
    assert len(found) == len(wanted)
    assert not found & set(zip(history["user"], history["item"], strict=True))
    assert items["shown"][lists["item"]].all()
    recall = len(found & wanted) / len(wanted)
    assert 0.95 < recall <= (1 if cap else 0.999)
    if is_private:
        required = items["audiences"][lists["item"]]
        assert required.any()
        assert (users["keys"][lists["row"][:, None], required] == required).all()
    elif not cap:
        assert read_message(next(measure_recall(20, 0, made))) == pytest.approx(recall, abs=0.025)


def test_processors_without_avx2_give_the_same_lists(tmp_path):
    portable = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    arguments = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "exact_top_n and scan"]
    assert b"12 passed" in subprocess.run(arguments, env=portable, capture_output=True, check=False).stdout
