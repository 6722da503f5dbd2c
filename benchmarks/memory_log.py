"""An indexed log straight from arrays, and the trainer on it. Nothing here needs Spark."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkugc.data.log import IndexedLog, Ranges
from sparkugc.engine.blocks import Block, joined, of_kind
from sparkugc.engine.engine import Blocks, InMemory
from sparkugc.engine.sparse import row_starts
from sparkugc.models.factors.trainer import train
from sparkugc.models.factors.training_set import TrainingSet
from sparkugc.models.history import TrainingHistory


def indexed(user, item, creator, users, partitions=1, age=None, born=None, weight=None, shown=None, **more):
    """`user`, `item` and `more` describe distinct pairs, and `creator` and `born` each item."""
    count, items = len(user), len(creator)
    creator, born = np.int32(creator), np.full(items, np.inf) if born is None else np.float64(born)
    shown, made = np.ones(items, bool) if shown is None else shown, np.flatnonzero(creator >= 0)
    pairs = {
        "item": np.int32(item),
        "creator": creator[item],
        "events": np.ones(count, np.int32),
        "weight": np.ones(count, np.float32) if weight is None else np.float32(weight),
        "age": np.full(count, np.inf, np.float32) if age is None else np.float32(age),
        **more,
    }
    of_users, of_items = (Ranges(tuple(np.linspace(0, n, partitions + 1).astype(int).tolist())) for n in (users, items))

    def by_user(partition, owner, columns):
        rows = np.flatnonzero((owner >= of_users.starts[partition]) & (owner < of_users.starts[partition + 1]))
        rows = rows[np.lexsort((columns["item"][rows], owner[rows]))]
        starts = row_starts(owner[rows] - of_users.starts[partition], len(of_users.indices(partition)))
        return {"starts": starts} | {name: column[rows] for name, column in columns.items()}

    blocks, none = [], np.empty(0, np.int32)
    for partition in range(partitions):
        own, held = of_users.indices(partition), of_items.indices(partition)
        unblocked = {"blocked_starts": np.zeros(len(own) + 1, np.int64), "blocked": none}
        marks = {"listed": np.ones(len(held), bool), "allowed": np.ones(len(held), bool), "shown": shown[held]}
        tables = {
            "users": {"user_id": pa.array(own), "idle": np.zeros(len(own))},
            "pairs": by_user(partition, user, pairs),
            "hidden": by_user(partition, none, {"item": none, "creator": none}),
            "works": by_user(partition, creator[made], {"item": np.int32(made), "age": born[made]}),
            "targets": {"user": own, "user_id": pa.array(own), "smoothing": np.full(len(own), np.nan)} | unblocked,
            "items": {"creator": creator[held], "age": born[held], "idle": born[held]} | marks,
            "item_ids": {"item_id": pa.array(held), "creator_id": pa.array(creator[held], mask=creator[held] < 0)},
        }
        blocks += [Block(partition, kind, partition, arrays) for kind, arrays in tables.items()]
    sizes = count, len(np.unique(user)), users, int(shown.sum())
    mean_weight, cut = float(pairs["weight"].mean()), None if age is None else 10**15
    return IndexedLog(InMemory(), InMemory.holding(blocks), of_users, of_items, *sizes, mean_weight, cut)


def table(blocks, kind):
    return joined(of_kind(InMemory.listed(blocks), kind))


def fit_arrays(plan, user, item, creator, sim, held_out, engine=None):
    """The tables user_vectors and item_vectors as one mapping of columns, and the training's history."""
    log = replace(indexed(user, item, creator, plan.users, held_out=held_out), engine=engine or InMemory())
    similarity = InMemory.holding([Block(0, "role_similarity", 0, {"user": np.arange(plan.users), "h2": sim})])
    fitted = train(plan, TrainingSet(), True, log, similarity, Blocks())
    return table(fitted, "user_vectors") | table(fitted, "item_vectors"), TrainingHistory(**fitted.figures["history"])
