"""The content of the pool's items, and for users who have few of those, of their latest other items."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.sparse import csr_array, hstack
from scipy.sparse.linalg import lsqr

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.data.tokens import first_distinct
from sparkugc.engine.blocks import Array, Arrays, Block, joined, select_rows
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.sparse import distinct_sorted, find, places_in_rows
from sparkugc.engine.vectors import unit_length
from sparkugc.retrieval.content import Documents, Vocabulary

# A user with fewer items in the pool than the first gets one more document, of up to this many items and tokens.
ENOUGH_IN_POOL, OUTSIDE_ITEMS, OUTSIDE_TOKENS = 8, 4, 48
# An item's audience counts toward the regression once it has had this many days to gather.
SETTLED_DAYS = 1
# A rarer term would only learn its items' own audiences by heart.
FEWEST_ITEMS_OF_A_TERM = 20
RIDGE, RIDGE_STEPS, MOST_REGRESSED = 10, 20, 2**15


def describe_content(now: float, partition: Partition) -> Iterator[Block]:
    """In one task, from the pool's `content_rows`."""
    rows = partition["content_rows"]
    vocabulary = Vocabulary.of(rows["tokens"])
    documents = Documents.of(rows, vocabulary)
    is_settled = np.flatnonzero(rows["exists"] & (rows["age"] > now + SETTLED_DAYS))
    appeal = predicted_audience(documents, vocabulary, is_settled, rows["audience"])
    yield partition.block("pool_content", documents._asdict() | vocabulary._asdict() | {"appeal": appeal})


def predicted_audience(documents: Documents, vocabulary: Vocabulary, known: Array, audience: Array) -> Array:
    """A ridge regression from content to the `known` items' audience. It says what to expect of a new item."""
    if not len(known := known[:: len(known) // MOST_REGRESSED + 1]):
        return np.zeros(len(audience), np.float32)
    is_common = vocabulary.share * (len(audience) + 1) >= FEWEST_ITEMS_OF_A_TERM - 0.5
    terms = documents.matrix(vocabulary)[:, np.flatnonzero(is_common)]
    features = hstack([terms[known], csr_array(documents.vector[known])], "csr")
    weights = lsqr(features, audience[known] - audience[known].mean(), RIDGE**0.5, iter_lim=RIDGE_STEPS)[0]
    return (terms @ weights[: terms.shape[1]] + documents.vector @ weights[terms.shape[1] :]).astype(np.float32)


def outside_content(now: float, index: Shared, log: IndexedLog, content: Blocks) -> Blocks:
    """A user table with `outside_tokens` and `outside_vector`, from the items that the pool's `index` lacks."""
    asked = log.run(partial(_ask, now, index), log.only("pairs", "works"))
    return log.run(_merge, log.run(_answer, asked, content.only("content")))


def _ask(now: float, index: Shared, partition: Partition) -> Iterator[Block]:
    pairs, works = partition.ragged("pairs"), partition.ragged("works")
    works = works.with_columns(age=partition.log.known_ages(works.columns["age"]))
    edges = [each.where(each.columns["age"] > now) for each in (pairs, works)]
    item, age = (np.concatenate([each.columns[name] for each in edges]) for name in ("item", "age"))
    row, in_pool = np.concatenate([each.rows for each in edges]), find(joined(index.blocks())["item"], item) >= 0
    has_few = np.bincount(row[in_pool], minlength=partition.size("user")) < ENOUGH_IN_POOL
    wanted = np.flatnonzero(has_few[row] & ~in_pool)
    wanted = wanted[np.lexsort((age[wanted], row[wanted]))]
    position = places_in_rows(row[wanted])
    asked = {"item": item[wanted], "user": row[wanted] + partition.first("user"), "position": position.astype(np.int32)}
    return partition.to_items("asked", select_rows(asked, position < OUTSIDE_ITEMS))


def _answer(partition: Partition) -> Iterator[Block]:
    asked = partition["asked"]
    return partition.to_users(
        "answers", asked | select_rows(partition["content"], asked["item"] - partition.first("item"))
    )


def _merge(partition: Partition) -> Iterator[Block]:
    answers = partition["answers"]
    answers = select_rows(answers, np.lexsort((answers["position"], answers["user"])))
    users, row = distinct_sorted(answers["user"])
    entry, column = np.nonzero(answers["tokens"])
    sums = csr_array((np.ones(len(row), np.float32), (row, np.arange(len(row)))), (len(users), len(row)))
    merged: Arrays = {
        "outside_tokens": first_distinct(row[entry], answers["tokens"][entry, column], len(users), OUTSIDE_TOKENS),
        "outside_vector": unit_length(sums @ answers["vector"].astype(np.float32)).astype(np.float16),
    }
    yield partition.block("outside_content", {"user": users} | merged)
