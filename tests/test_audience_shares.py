"""The shares of small audiences in a member's list, against their definition."""

import numpy as np
import pytest

from sparkugc.engine.sparse import Ragged, row_starts
from sparkugc.models.blend.audience_shares import HALF_LIFE_DAYS, Shares, raise_to_shares


@pytest.mark.parametrize("seed", range(5))
def test_the_kth_best_of_an_audience_is_raised_to_its_rank(seed):
    rng, users, items = np.random.default_rng(seed), 6, 80
    audience = rng.choice(5, items, p=[0.6, 0.1, 0.1, 0.1, 0.1]) * 1000
    pool = {"audiences": audience[:, None], "scale": np.where(audience > 1000, 10, 1.5)}
    member, key = np.nonzero(rng.random((users, 4)) < 0.6)
    rows = [np.sort(rng.integers(users, size=size)) for size in (90, 10)]
    edges = [
        Ragged(row_starts(row, users), {"place": rng.integers(-1, items, len(row)), "age": 90 * rng.random(len(row))})
        for row in rows
    ]
    shares = Shares.of(pool, Ragged(row_starts(member, users), {"audience": 1000 * (key + 1)}), edges, 0)
    given = rng.normal(size=(users, items)).astype(np.float32)
    scores = given.copy()
    raise_to_shares(
        scores.ravel(), np.arange(users + 1) * items, np.tile(np.arange(items, dtype=np.int32), users), shares
    )

    for user in range(users):
        activity = [
            (audience[place], 2 ** (-age / HALF_LIFE_DAYS))
            for each in edges
            for row, place, age in zip(each.rows, *each.columns.values(), strict=True)
            if row == user and place >= 0
        ]
        small, order, expected = (
            [1000 * (each + 1) for each in key[member == user] if each],
            np.argsort(-given[user]),
            given[user].copy(),
        )
        for name in small:
            share = (sum(weight for other, weight in activity if other == name) + 1 / len(small)) / (
                sum(weight for _, weight in activity) + 2
            )
            for k, item in enumerate(order[audience[order] == name], 1):
                if (due := int((k - 0.5) / share)) < items:
                    expected[item] = max(expected[item], given[user, order[due]])
        assert scores[user] == pytest.approx(expected, abs=1e-6)
    assert (scores > given).any()
