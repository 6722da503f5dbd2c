"""How many items two users share, for pairs inside the same C_u and inside the same P_u."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy import sparse

from sparkugc.engine.blocks import DRIVER, NO_CREATOR, Array, Block
from sparkugc.engine.serialization import from_column
from sparkugc.engine.tasks import Batches

# The last bar stands for this many shared items or more.
MOST_SHARED = 10


def count_shared_items(task: int, batches: Batches) -> Iterator[Block]:
    """Over the pairs of a sample of users. Two users count once for each set that holds them both."""
    if not (given := list(batches)):
        return
    pairs = {name: from_column(pa.concat_batches(given)[name]) for name in given[0].schema.names}
    users, user = np.unique(pairs["user"], return_inverse=True)

    def incidence(keys: Array, members: Array) -> sparse.csr_array:
        distinct, key = np.unique(keys, return_inverse=True)
        return sparse.csr_array((np.ones(len(key)), (key, members)), (len(distinct), len(users))).sign()

    consumers = incidence(pairs["item"], user)
    shared = (consumers.T @ consumers).toarray()
    attributed = pairs["creator"] != NO_CREATOR
    co_consumers, audiences = np.sign(shared), incidence(pairs["creator"][attributed], user[attributed])
    two_users = np.triu_indices(len(users), 1)
    bars = np.minimum(shared[two_users], MOST_SHARED).astype(np.int64)
    together = {"C_u": co_consumers.T @ co_consumers, "P_u": (audiences.T @ audiences).toarray()}
    counts = {name: np.bincount(bars, sets[two_users], MOST_SHARED + 1) for name, sets in together.items()}
    yield Block(DRIVER, "shared", task, counts)
