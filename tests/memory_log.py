"""An indexed log straight from arrays, for tests of the numeric stages. Nothing here needs Spark."""

import numpy as np
import pyarrow as pa

from sparkugc.data.log import IndexedLog, Ranges
from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import InMemory
from sparkugc.engine.sparse import row_starts


def indexed(user, item, creator, users, partitions=1, age=None, born=None, weight=None, events=None, shown=None):
    """`user` and `item` are distinct pairs, and `creator` and `born` describe each item. Ids equal indices."""
    count, items = len(user), len(creator)
    creator, born = np.int32(creator), np.full(items, np.inf) if born is None else np.float64(born)
    shown, made = np.ones(items, bool) if shown is None else shown, np.flatnonzero(creator >= 0)
    pairs = {
        "item": np.int32(item),
        "creator": creator[item],
        "events": np.ones(count, np.int32) if events is None else np.int32(events),
        "weight": np.ones(count, np.float32) if weight is None else np.float32(weight),
        "age": np.full(count, np.inf) if age is None else np.float64(age),
    }
    of_users, of_items = (Ranges(tuple(np.linspace(0, n, partitions + 1).astype(int).tolist())) for n in (users, items))

    def by_user(partition, owner, columns):
        rows = np.flatnonzero((owner >= of_users.first(partition)) & (owner < of_users.first(partition + 1)))
        rows = rows[np.lexsort((columns["item"][rows], owner[rows]))]
        starts = row_starts(owner[rows] - of_users.first(partition), of_users.size(partition))
        return {"starts": starts} | {name: column[rows] for name, column in columns.items()}

    blocks, none = [], np.empty(0, np.int32)
    for partition in range(partitions):
        own, held = of_users.indices(partition), of_items.indices(partition)
        unblocked = {"blocked_starts": np.zeros(len(own) + 1, np.int64), "blocked": none}
        marks = {"listed": np.ones(len(held), bool), "allowed": np.ones(len(held), bool), "shown": shown[held]}
        tables = {
            "users": {"user_id": pa.array(own)},
            "pairs": by_user(partition, user, pairs),
            "hidden": by_user(partition, none, {"item": none, "creator": none}),
            "works": by_user(partition, creator[made], {"item": np.int32(made), "age": born[made]}),
            "targets": {"user": own, "user_id": pa.array(own), "smoothing": np.full(len(own), np.nan)} | unblocked,
            "items": {"creator": creator[held], "age": born[held]} | marks,
            "item_ids": {"item_id": pa.array(held), "creator_id": pa.array(creator[held], mask=creator[held] < 0)},
        }
        blocks += [Block(partition, kind, partition, arrays) for kind, arrays in tables.items()]
    sizes = count, len(np.unique(user)), users, int(shown.sum())
    mean_weight, cut = float(pairs["weight"].mean()), None if age is None else 10**15
    return IndexedLog(InMemory(), InMemory.holding(blocks), of_users, of_items, *sizes, mean_weight, cut)
