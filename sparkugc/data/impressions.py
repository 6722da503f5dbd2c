"""Adding to the indexed log the items that each user has been shown too often."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F

from sparkugc.config.schema import Recommend
from sparkugc.data.assembly import digest
from sparkugc.data.checks import report_faults
from sparkugc.data.dataset import Dataset, as_they_are
from sparkugc.data.log import MICROS_A_DAY, Partition
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import ImpressionReader
from sparkugc.engine.blocks import Block, message, of_kind, read_message, select_rows
from sparkugc.engine.ids import factorize, places_among
from sparkugc.engine.serialization import from_column
from sparkugc.engine.sparse import Ragged
from sparkugc.engine.workers import Reader
from sparkugc.progress import log as logger

SETTING = "input.impressions"


def with_impressions(dataset: Dataset, read: ImpressionReader, chosen: Recommend, cut: int) -> Dataset:
    """They are counted where their users are. Only the pairs that reach the limit go to their items, and back."""
    log, time = dataset.log, F.col("time")
    with explained(SETTING):
        shown = read(cut - round(chosen.cooldown_days * MICROS_A_DAY)).where(time.isNull() | (time < cut))
        shown = shown.select("user_id", "item_id", (time.isNotNull() & F.col("bad_row").isNull()).alias("is_whole"))
        rows = dataset.addressed(dataset.typed(shown), "user", "shown", ("user_id", "item_id"))
        counted = log.keep("impressions", partial(_count, chosen.max_impressions), rows, log.only("users"))
    sums = counted.totals("shown")
    report_faults(SETTING, {"no_time": (sums["broken"], sums["rows"])} if sums["broken"] else {}, {})
    pairs = dataset.addressed(dataset.tabulate(as_they_are, "user_id user, item_id item", counted), "item", "pairs")
    numbered = log.run(partial(_number, dataset.addresser("user", "user_id", "numbered")), pairs, log.only("item_ids"))
    cooled = log.keep("cooled", _by_user, numbered)
    reports = [read_message(each) for each in of_kind(cooled.reports, "cooled")]
    if not sums["of_known_users"] or (sums["pairs"] and not reports):
        logger.warning(
            "%s has no row of a known user and item in the %g days before the run.", SETTING, chosen.cooldown_days
        )
    return replace(
        dataset,
        log=log.replacing("cooled", cooled),
        counts=dataset.counts | {"impressions": sums["rows"] - sums["broken"]},
        digest=[*dataset.digest, *reports],
    )


def _count(limit: int, partition: Partition) -> Iterator[Block]:
    if not (blocks := partition.received("shown")):
        return
    ids, codes = {}, []
    for name in ("user_id", "item_id"):
        columns: list[pa.DictionaryArray] = [block[name] for block in blocks]
        ids[name], places = factorize(*(column.dictionary for column in columns))
        entries = (column.indices.fill_null(-1).to_numpy() for column in columns)
        codes.append(np.concatenate([np.append(own, -1)[each] for own, each in zip(places, entries, strict=True)]))
    (user, item), is_whole = codes, np.concatenate([from_column(block["is_whole"]) for block in blocks])
    keys, counts = np.unique((user << 32 | item)[is_whole & (item >= 0)], return_counts=True)
    keys = keys[counts >= limit]
    yield partition.block(
        "pairs", {"user_id": ids["user_id"].take(keys >> 32), "item_id": ids["item_id"].take(keys.astype(np.int32))}
    )
    known = np.count_nonzero(places_among(ids["user_id"], partition["users"]["user_id"]) >= 0)
    yield partition.report(
        "shown", rows=len(user), broken=np.count_nonzero(~is_whole), pairs=len(keys), of_known_users=known
    )


def _number(send: Reader, partition: Partition) -> Iterable[Block]:
    def known(pairs: Block) -> pa.RecordBatch:
        place = places_among(pairs["item_id"], partition["item_ids"]["item_id"])
        found = {"user_id": pairs["user_id"], "item": place + np.int32(partition.first("item"))}
        return pa.record_batch(select_rows(found, place >= 0))

    return send(partition.number, map(known, partition.received("pairs")))


def _by_user(partition: Partition) -> Iterator[Block]:
    ids, (user,) = factorize(partition["numbered"]["user_id"])
    rows = Ragged.sorted_from(user, len(ids), {"item": from_column(partition["numbered"]["item"])}, "item")
    yield partition.block("cooled", cooled := {"user_id": ids} | rows.arrays)
    yield message("cooled", digest(cooled), partition.number)
