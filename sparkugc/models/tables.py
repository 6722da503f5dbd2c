"""The tables of features, models and lists by id, and a stored model's tables as blocks again."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkugc.config.schema import Recommend
from sparkugc.data.dataset import Dataset, TableStep, as_they_are
from sparkugc.data.log import Axis, IndexedLog, Partition
from sparkugc.engine.blocks import PUBLIC, Arrays, Block, joined, select_rows, stacked
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.schemas import schema_of
from sparkugc.engine.serialization import from_column
from sparkugc.engine.spark import Rows, Table, as_rows
from sparkugc.engine.sparse import find
from sparkugc.engine.tasks import Batches
from sparkugc.features.cache import Features
from sparkugc.features.cooccurrence import published_rows, share_counted_items
from sparkugc.retrieval.impersonal import best_of_partition, fallback_rows
from sparkugc.retrieval.ranker import Ranker, list_rows
from sparkugc.retrieval.scan import ListOptions
from sparkugc.retrieval.similar import share_compared_items, similar_rows

# The tables that have a row for a user or for an item, and their other columns.
COLUMNS: dict[str, tuple[Axis, str]] = {
    "popularity": ("item", "consumers long, events long"),
    "coverage": ("user", "coverage double"),
    "role_similarity": ("user", "co_consumers long, audience long, overlap long, h1 double, h2 double"),
    "item_totals": ("item", "consumers long, panel_consumers long, companions long"),
    "user_vectors": ("user", "consumer_vector vector, creator_vector vector, creator_bias float"),
    "item_vectors": ("item", "vector vector, bias float"),
    "user_state": ("user", "state binary"),
    "item_state": ("item", "state binary"),
    "text_vectors": ("item", "digest long, vector binary"),
    "added_text_vectors": ("item", "digest long, vector binary"),
    "older_history": ("user", "pairs float, works float, audience float, weight float, activity float, age double"),
    "older_groups": ("user", "key long, weight float"),
    "outside_content": ("user", "outside_tokens binary, outside_vector binary"),
}
# The tables that count something for two items or two users: the first of them, the second, and the count.
PAIRS: dict[str, tuple[Axis, str, str]] = {
    "cooccurrence": ("item", "given_item", "users"),
    "older_ties": ("user", "creator", "items"),
}
# Small matrices, with a row of the table for each of theirs.
MATRICES = ("shared_state", "content_axes")
REPEATING = ("feed", "feed_group", "user_id", "item_id", "creator_id", "source", "because_item_id")
SCORED_ITEM = "rank int, item_id item, creator_id user, score float"


class Served(NamedTuple):
    """The lists to copy for the users who have been idle for longer than this."""

    lists: Rows
    active_days: float


def by_id(dataset: Dataset, name: str, blocks: Blocks) -> Table:
    if name == "cooccurrence":
        step = partial(published_rows, share_counted_items(dataset.log, blocks))
        return dataset.tabulate(step, "item_id item, given_item_id item, users long, p_s double", blocks.only(name))
    if name in MATRICES:
        return dataset.engine.tabulate(as_rows, schema_of("row int, state binary"), 1, blocks.only(name))
    if name == "older_ties":
        return dataset.tabulate(as_they_are, "user_id user, creator_id user, items int", blocks.only(name))
    return dataset.by_id(blocks.only(name), *COLUMNS[name])


def to_blocks(dataset: Dataset, purpose: str, tables: Mapping[str, Rows]) -> Blocks:
    """Kept under the name `purpose`. Rows with an id that this log lacks are left out."""
    blocks = Blocks()
    for name, rows in tables.items():
        if name in MATRICES:
            blocks += dataset.engine.read(partial(_as_matrix, name), rows)
        elif name in PAIRS:
            blocks += dataset.from_pairs(rows, *PAIRS[name], name)
        else:
            blocks += dataset.from_frame(rows, COLUMNS[name][0], name)
    return dataset.engine.keep(purpose, blocks) if blocks.sources else blocks


def content_tables(dataset: Dataset, features: Features) -> dict[str, Rows]:
    """What a later run needs to give new items' content the same form, and to embed no text twice."""
    blocks = features.content + features.text_vectors
    names = ("content_axes", "text_vectors") if features.text_vectors.sources else ("content_axes",)
    return {name: by_id(dataset, name, blocks) for name in names}


def narrowed(dataset: Dataset, blocks: Blocks, kept: Shared) -> Blocks:
    """Item tables with only the kept items."""
    return dataset.log.run(partial(_narrow, kept), blocks)


def recommendations(dataset: Dataset, ranker: Ranker, options: ListOptions, served: Served | None = None) -> Table:
    step, inputs = ranking_step(dataset, dataset.log, ranker, options, served)
    return dataset.tabulate(step, f"user_id user, {SCORED_ITEM}, source string, because_item_id item", inputs)


def ranking_step(
    dataset: Dataset, log: IndexedLog, ranker: Ranker, options: ListOptions, served: Served | None
) -> tuple[TableStep, Blocks]:
    """For the dataset's log or a feed's view of it: what makes the lists, and its inputs."""
    inputs = ranker.inputs(log)
    if served:
        options = replace(options, active_days=served.active_days)
        inputs += log.only("users") + dataset.addressed(served.lists, "user", "served", REPEATING)
    return partial(list_rows, ranker.ranking, options), inputs


def recommended_creators(dataset: Dataset, ranker: Ranker, length: int) -> Table:
    # With audiences, a creator may have several entries.
    step = partial(list_rows, ranker.ranking, ListOptions(length, cap=int(dataset.log.has_audiences)))
    return dataset.tabulate(step, "user_id user, rank int, creator_id user, score float", ranker.inputs(dataset.log))


def fallback(dataset: Dataset, trending: Blocks, chosen: Recommend) -> Table:
    options = ListOptions.of(chosen)
    best = dataset.log.run(partial(best_of_partition, options), dataset.log.only("items", "item_ids"), trending)
    return dataset.tabulate(partial(fallback_rows, options), SCORED_ITEM, best, tasks=1)


def item_facts(dataset: Dataset) -> Table:
    """Each item's creator and the keys of its audiences, for when the items table no longer tells them."""
    return dataset.tabulate(
        _facts, "item_id item, creator_id user, audiences keys", dataset.log.only("items", "item_ids")
    )


def similar_items(dataset: Dataset, features: Features, counts: Blocks, chosen: Recommend) -> Table:
    log, compared, inputs = dataset.log, Shared(), counts.only("cooccurrence") + dataset.log.only("items", "item_ids")
    if log.has_content:
        compared = share_compared_items(log, features.content, features.trending)
        inputs += features.content.only("content")
    step = partial(
        similar_rows, chosen, counts.figures["cooccurrence_sample"], share_counted_items(log, counts), compared
    )
    return dataset.tabulate(step, "item_id item, rank int, similar_item_id item, score float", inputs)


def _facts(partition: Partition) -> Iterator[Arrays]:
    keys = partition["items"].get("audiences", np.zeros((partition.size("item"), 0), np.int64))
    starts = np.append(0, np.cumsum(np.count_nonzero(keys, axis=1))).astype(np.int32)
    yield partition["item_ids"] | {"audiences": pa.ListArray.from_arrays(starts, keys[keys != PUBLIC])}


def _narrow(kept: Shared, partition: Partition) -> Iterator[Block]:
    items = joined(kept.blocks())["item"]
    for block in partition.inbox:
        rows = block.arrays
        for name in rows.keys() & {"item", "given_item"}:
            rows = select_rows(rows, find(items, rows[name]) >= 0)
        yield replace(block, arrays=rows)


def _as_matrix(name: str, task: int, batches: Batches) -> Iterator[Block]:
    pieces = [{key: from_column(rows[key]) for key in ("row", "state")} for rows in filter(len, batches)]
    if pieces:
        yield Block(0, name, task, stacked(pieces))
