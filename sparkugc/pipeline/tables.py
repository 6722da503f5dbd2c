"""The tables of features, models and lists by id, and a stored model's tables as blocks again."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Recommend
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import Axis, Partition
from sparkugc.engine.blocks import Block, select_rows
from sparkugc.engine.engine import Blocks
from sparkugc.engine.schemas import schema_of
from sparkugc.engine.serialization import from_column
from sparkugc.engine.spark import Table, as_rows
from sparkugc.engine.sparse import pair_order
from sparkugc.engine.tasks import Batches
from sparkugc.features.cooccurrence import published_rows, share_counted_items
from sparkugc.retrieval.impersonal import best_of_partition, fallback_rows, similar_rows
from sparkugc.retrieval.ranker import Ranker, list_rows
from sparkugc.retrieval.scan import Order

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
}
SCORED_ITEM = "rank int, item_id item, creator_id user, score float"


def by_id(dataset: Dataset, name: str, blocks: Blocks) -> Table:
    if name == "cooccurrence":
        step = partial(published_rows, share_counted_items(dataset.log, blocks))
        return dataset.tabulate(step, "item_id item, given_item_id item, users long, p_s double", blocks.only(name))
    if name == "shared_state":
        return dataset.engine.tabulate(as_rows, schema_of("row int, state binary"), 1, blocks.only(name))
    return dataset.by_id(blocks.only(name), *COLUMNS[name])


def to_blocks(dataset: Dataset, name: str, frame: DataFrame) -> Blocks:
    if name == "cooccurrence":
        rows = dataset.with_indices(frame.select("item_id", "given_item_id", F.col("users").cast("int")))
        return dataset.log.run(_in_order, dataset.routed(rows, "item", "rows"))
    if name == "shared_state":
        return dataset.engine.read(_as_shared_state, frame)
    return dataset.from_frame(frame, COLUMNS[name][0], name)


def recommendations(dataset: Dataset, ranker: Ranker, chosen: Recommend) -> Table:
    step = partial(list_rows, ranker.ranking, Order(chosen.top_n, chosen.max_per_creator or 0, chosen.explain))
    return dataset.tabulate(
        step, f"user_id user, {SCORED_ITEM}, source string, because_item_id item", ranker.inputs(dataset.log)
    )


def recommended_creators(dataset: Dataset, ranker: Ranker, length: int) -> Table:
    step = partial(list_rows, ranker.ranking, Order(length))
    return dataset.tabulate(step, "user_id user, rank int, creator_id user, score float", ranker.inputs(dataset.log))


def fallback(dataset: Dataset, trending: Blocks, chosen: Recommend) -> Table:
    best = dataset.log.run(partial(best_of_partition, chosen), dataset.log.only("items", "item_ids"), trending)
    return dataset.tabulate(partial(fallback_rows, chosen), SCORED_ITEM, best, tasks=1)


def similar_items(dataset: Dataset, counts: Blocks, chosen: Recommend) -> Table:
    step = partial(
        similar_rows, chosen, counts.figures["cooccurrence_sample"], share_counted_items(dataset.log, counts)
    )
    return dataset.tabulate(
        step, "item_id item, rank int, similar_item_id item, score float", counts.only("cooccurrence")
    )


def _in_order(partition: Partition) -> Iterator[Block]:
    rows = partition["rows"]
    yield partition.block("cooccurrence", select_rows(rows, pair_order(rows["item"], rows["given_item"])))


def _as_shared_state(task: int, batches: Batches) -> Iterator[Block]:
    for rows in filter(len, batches):
        yield Block(0, "shared_state", task, {"row": np.zeros(1, np.int32), "state": from_column(rows["state"])})
