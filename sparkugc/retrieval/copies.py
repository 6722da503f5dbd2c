"""An idle user's list from the one that is being served: what is still eligible keeps its order, and the fallback
fills it up."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparkugc.data.log import Partition
from sparkugc.engine.blocks import Array, Arrays, stacked
from sparkugc.engine.ids import places_among
from sparkugc.engine.sparse import Ragged, find
from sparkugc.retrieval.lists import finished_lists, for_items, offer_each, offer_ranking
from sparkugc.retrieval.scan import NO_REASON, Catalogue, ListOptions, UserBatch, citable, new_lists


def with_served_lists(
    batch: UserBatch, partition: Partition, active_days: float, catalogue: Catalogue, sources: list[str]
) -> UserBatch:
    """Adds the `served` rows of the users who have been idle for longer. Their sources are appended to `sources`."""
    is_idle = np.append(partition.idle_days(batch.users["user"]) > active_days, False)
    pieces = []
    for served in partition.received("served"):
        row = places_among(served["user_id"], batch.users["user_id"])
        chosen = np.flatnonzero(is_idle[row])
        # A feed's rows do not name theirs.
        named = served.arrays.get("source") or pa.repeat(sources[0], len(row))
        sources += [name for name in pa.Array.unique(named).to_pylist() if name not in sources]
        rows = {"row": row[chosen], "source": places_among(named, pa.array(sources))[chosen]}
        rows |= {name: np.asarray(served[name])[chosen] for name in ("rank", "score")}
        for name in ("item", "because_item"):
            ids = served.arrays.get(f"{name}_id")
            rows[name] = np.full(len(chosen), -1, np.int32) if ids is None else _numbers(ids, catalogue)[chosen]
        pieces.append(rows)
    if not pieces:
        return batch
    rows = dict(stacked(pieces))
    return batch.with_rows(served=Ragged.sorted_from(rows.pop("row"), len(batch), rows, "rank"))


def copy_groups(options: ListOptions, batch: UserBatch, catalogue: Catalogue) -> Iterator[Arrays]:
    """Rows as `rank_groups` gives them."""
    return (_copy_lists(options, members, catalogue) for members in batch.by_group())


def _copy_lists(options: ListOptions, batch: UserBatch, catalogue: Catalogue) -> Arrays:
    lists, served = new_lists(batch, options), batch.rows["served"]
    row, items = served.rows, served.columns["item"]
    # As its score, an entry's place in its list keeps the order and leads back to the entry.
    places = (served.starts[row] - np.arange(len(row))).astype(np.float32)
    for block in catalogue:
        here = find(block.items["item"], items)
        shown = np.flatnonzero(np.append(block.items["shown"], False)[here])
        creators = block.items["creator"][here[shown]]
        offer_each(for_items(lists, block.items), row[shown], items[shown], creators, places[shown])

    short, history = np.flatnonzero(lists.heaps[:, 0] < 0), batch.history
    is_short = np.isin(row, short, kind="table")
    seen = Ragged(history.starts, {"item": history.columns["item"]}).merged(
        row[is_short], {"item": items[is_short]}, "item"
    )
    unseen = lists._replace(rules=batch.with_rows(history=seen).eligibility)
    for block in (each.only(each.items["shown"]) for each in catalogue):
        offer_ranking(unseen, short, block.items, block.items["fallback"], True)

    listed = finished_lists(lists)
    copied = np.flatnonzero(listed["source"])
    entries = served.starts[listed["row"][copied]] - listed["score"][copied].astype(np.int64)
    listed["because_item"] = np.full(len(listed["row"]), NO_REASON, np.int32)
    for name in ("score", "source", "because_item"):
        listed[name][copied] = served.columns[name][entries]
    if not options.explain:
        del listed["because_item"]
        return listed
    named = citable(batch, catalogue).rows
    keys = listed["row"].astype(np.int64) << 32 | listed["because_item"]
    is_citable = np.zeros(len(keys), bool)
    for each in (named["history"], named["works"]):
        is_citable |= find(each.rows.astype(np.int64) << 32 | each.columns["item"], keys) >= 0
    return listed | {"because_item": np.where(is_citable, listed["because_item"], NO_REASON)}


def _numbers(ids: pa.Array, catalogue: Catalogue) -> Array:
    numbers = np.full(len(ids), -1, np.int32)
    for block in catalogue:
        numbers = np.maximum(
            numbers, np.append(block.items["item"], np.int32(-1))[places_among(ids, block.items["item_id"])]
        )
    return numbers
