"""User-based nearest neighbours, for a log without times: are an item's consumers like this user?

Embeddings know a user's communities. A few shared rare items say more than those, which is also what EASE draws on.
EASE inverts a matrix, whereas this costs a bounded number of steps for each candidate.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled

# Users are sampled until a random edge's item has about this many of them.
MOST_USERS, MOST_USERS_OF_AN_ITEM = 2**14, 100
# An item's mean counts this many further users who share nothing, and lifts below the least are all alike.
STRANGERS, LEAST_LIFT = 2, 0.2


class Neighbours(NamedTuple):
    """A sample of the users, by the pool's items that they have consumed or created."""

    starts: Array
    users: Array
    user_weights: Array

    @classmethod
    def sampled(cls, edges: csr_array) -> "Neighbours":
        """`edges` has a row for each user, and a column for each place in the pool."""
        active, audiences = np.flatnonzero(np.diff(edges.indptr)), np.bincount(edges.indices).astype(float)
        share = min(MOST_USERS_OF_AN_ITEM * audiences.sum() / max(audiences @ audiences, 1), 1)
        count = min(round(share * len(active)), MOST_USERS)
        kept = edges[active[np.arange(count) * len(active) // max(count, 1)]]
        by_item = csr_array(kept.T)
        weights = np.diff(kept.indptr).astype(np.float32) ** -0.5
        return cls(by_item.indptr.astype(np.int64), by_item.indices.astype(np.int32), weights)

    def log_lift(self, edges: csr_array, starts: Array, places: Array) -> Array:
        """For each user's candidates: the mean likeness of the item's users to them, over that of all users."""
        own = edges.indptr.astype(np.int64), edges.indices.astype(np.int32)
        return np.log(_lift(self, *own, starts, places) + np.float32(LEAST_LIFT))


@compiled
def _lift(sample: Neighbours, own_starts: Array, own: Array, starts: Array, places: Array) -> Array:
    found, likeness = np.zeros(len(places), np.float32), np.zeros(len(sample.user_weights), np.float32)
    for row in range(len(starts) - 1):
        likeness[:], total = 0, 0.0
        for place in own[own_starts[row] : own_starts[row + 1]]:
            users = sample.users[sample.starts[place] : sample.starts[place + 1]]
            rarity = np.float32(1 / np.sqrt(len(users)))
            for user in users:
                likeness[user] += rarity * sample.user_weights[user]
                total += rarity * sample.user_weights[user]
        for entry in range(starts[row], starts[row + 1] if total else 0):
            users, shared = sample.users[sample.starts[places[entry]] : sample.starts[places[entry] + 1]], np.float32(0)
            for user in users:
                shared += likeness[user]
            found[entry] = shared / (len(users) + STRANGERS) / (total / len(likeness))
    return found
