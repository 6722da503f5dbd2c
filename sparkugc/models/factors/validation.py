"""How well the merged model ranks one partition's held-out pairs."""

import numpy as np
import torch

from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.discounts import discount
from sparkugc.models.factors.rows import HeldRows

# A rank is estimated against about this many items, favouring the popular ones, which decide the
# top of a list. A smaller catalogue is ranked whole.
RANKED_AGAINST = 4096
TILE = 512
LIST_LENGTH = 100


def validate(held: HeldRows, user: Array, item: Array, held_out: Array, mass: Array, popularity: Array) -> Arrays:
    """Each figure, summed over the held-out pairs."""
    ranks, unconsumed = _estimated_ranks(held, user, item, held_out, mass, popularity)
    return {
        "validated": np.array(len(ranks)),
        f"ndcg@{LIST_LENGTH}": np.array(np.sum(discount(ranks, LIST_LENGTH), dtype=np.float64)),
        "auc": np.array(np.sum(1 - ranks / np.maximum(unconsumed, 1))),
    }


def _estimated_ranks(
    held: HeldRows, user: Array, item: Array, held_out: Array, mass: Array, popularity: Array
) -> tuple[Array, Array]:
    """For each held-out pair, how many unconsumed items score at least as high, and how many there are."""
    sampling_weight = mass * np.sqrt(popularity)
    chance = np.minimum(1, RANKED_AGAINST * sampling_weight / max(sampling_weight.sum(), 1e-12))
    if np.count_nonzero(mass) <= RANKED_AGAINST:
        chance = (mass > 0).astype(float)
    # The same rivals in every round, so that rounds differ by the model alone.
    rivals = np.flatnonzero(np.random.default_rng(held.plan.seed).random(len(mass)) < chance)
    weights = held.tensor((mass[rivals] / chance[rivals]).astype(np.float32))
    column = np.full(len(mass), -1)
    column[rivals] = np.arange(len(rivals))

    users, targets = user[held_out].astype(np.int64), item[held_out].astype(np.int64)
    queries, keys, biases = held.factors(users, np.concatenate([targets, rivals]))
    own = (queries * keys[: len(users)]).sum(dim=1) + biases[: len(users)]
    keys, biases = keys[len(users) :], biases[len(users) :]
    firsts, lasts = np.searchsorted(user, users), np.searchsorted(user, users, side="right")
    ranks = [np.empty(0, np.float32)]
    for first in range(0, len(users), TILE):
        tile = slice(first, first + TILE)
        above = torch.addmm(biases, queries[tile], keys.T).ge_(own[tile, None])
        lengths = lasts[tile] - firsts[tile]
        line = np.repeat(np.arange(len(lengths)), lengths)
        consumed = column[item[np.arange(len(line)) + (lasts[tile] - np.cumsum(lengths))[line]]]
        above[held.tensor(line[consumed >= 0]), held.tensor(consumed[consumed >= 0])] = 0
        ranks.append((above @ weights).cpu().numpy())
    weight_of = np.append(weights.cpu().numpy(), 0)[column]
    return np.concatenate(ranks), weight_of.sum() - np.bincount(user, weight_of[item])[users]
