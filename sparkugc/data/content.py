"""Adding the items' content to the indexed log."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from sparkugc.config.schema import MAX_EMBEDDING, Settings
from sparkugc.data.assembly import digest
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import Partition
from sparkugc.data.reading.faults import explained
from sparkugc.data.tokens import FIELDS, label_tokens, word_tokens
from sparkugc.engine.blocks import Array, Arrays, Block, message, of_kind, read_message, select_rows
from sparkugc.engine.ids import places_among, to_text
from sparkugc.engine.serialization import from_column
from sparkugc.errors import InputError

SETTING = "input.items.embedding"
# Splitting texts into words takes far more memory than the texts do.
TEXTS_AT_ONCE = 8192


def with_content(dataset: Dataset, items: DataFrame, settings: Settings) -> Dataset:
    """Only the rows of items that the log knows are checked, so a later one cannot stop a run."""
    assert settings.input.items
    log, columns = dataset.log, list(settings.input.items.content_columns)
    with explained("input.items"):
        rows = dataset.addressed(items.where("bad_row IS NULL").select("item_id", *columns), "item", "rows")
        step = partial(_describe, columns, bool(settings.content.model))
        kept = log.keep("content", step, rows, log.only("item_ids"))
    found = [read_message(each) for each in of_kind(kept.reports, "content")]
    if broken := next(filter(None, (each["not_finite"] for each in found)), None):
        raise InputError(
            f"{SETTING}: item {broken[0]!r} has a NaN, a null or an infinite number. Make such a row null."
        )
    lengths = sorted({length: item for each in found for length, item in each["lengths"]}.items())
    if len(lengths) > 1:
        (shortest, one), (longest, other) = lengths[0], lengths[-1]
        raise InputError(
            f"{SETTING} has arrays of uneven length: item {one!r} has {shortest:,} numbers, and {other!r} has "
            f"{longest:,}. Make them all with one model, and a missing one null."
        )
    if (width := lengths[0][0] if lengths else 0) > MAX_EMBEDDING:
        raise InputError(f"{SETTING} has {width:,} numbers for an item, and the limit is {MAX_EMBEDDING:,}.")
    return replace(
        dataset,
        log=log.replacing("content", kept, has_content=True, embedding_width=width),
        digest=[*dataset.digest, *(each["digest"] for each in found)],
    )


def _describe(columns: list[str], keeps_text: bool, partition: Partition) -> Iterator[Block]:
    ids = partition["item_ids"]["item_id"]
    rows: dict[str, pa.Array] = _in_place(partition["rows"], ids) if partition.received("rows") else {}
    tokens = [np.zeros((len(ids), 0), np.int32)]
    for field in filter(columns.__contains__, FIELDS):
        column = rows.get(field, pa.nulls(len(ids), pa.string() if field == "text" else pa.list_(pa.string())))
        pieces = (column[first : first + TEXTS_AT_ONCE] for first in range(0, max(len(ids), 1), TEXTS_AT_ONCE))
        tokens.append(
            np.vstack([word_tokens(each) if field == "text" else label_tokens(field, each) for each in pieces])
        )
    embedding, faults = _embeddings(rows.get("embedding", pa.nulls(len(ids), pa.list_(pa.float32()))), ids)
    content: Arrays = {"tokens": np.hstack(tokens), "embedding": embedding}
    if keeps_text:
        content["text"] = rows.get("text", pa.nulls(len(ids), pa.string()))
    yield partition.block("content", content)
    yield message("content", faults | {"digest": digest(content)}, partition.number)


def _in_place(rows: Arrays, ids: pa.Array) -> Arrays:
    """A row for each of these ids. Of an item's several rows, the choice does not depend on their order."""
    place = places_among(rows["item_id"], ids)
    chosen = np.full(len(ids) + 1, -1)
    chosen[place] = np.arange(len(place))
    repeated = np.flatnonzero((np.bincount(place + 1)[place + 1] > 1) & (place >= 0))
    texts = [repr(row) for row in pa.table(select_rows(rows, repeated)).to_pylist()]
    # The last to be written wins, and that is the fullest.
    for _, _, row in sorted(zip(map(len, texts), texts, repeated, strict=True)):
        chosen[place[row]] = row
    return {name: column.take(pa.array(chosen[:-1], mask=chosen[:-1] < 0)) for name, column in rows.items()}


def _embeddings(lists: pa.Array, ids: pa.Array) -> tuple[Array, dict[str, object]]:
    """Scaled to fit half precision, with zeros for an item that has none. An empty array is none."""
    lengths, values = pc.list_value_length(lists).fill_null(0).to_numpy(), from_column(pc.list_flatten(lists))
    distinct, firsts = np.unique(lengths, return_index=True)
    examples = list(zip(distinct.tolist(), to_text(ids.take(firsts)), strict=True))[bool(0 in distinct) :]
    broken = np.searchsorted(np.cumsum(lengths), np.flatnonzero(~np.isfinite(values))[:1], side="right")
    faults = {"lengths": examples[:1] + examples[-1:], "not_finite": to_text(ids.take(broken))}
    if len(examples) != 1 or len(broken):
        return np.zeros((len(ids), 0), np.float16), faults
    matrix, values = np.zeros((len(ids), examples[0][0]), np.float16), values.reshape(-1, examples[0][0])
    matrix[lengths > 0] = values / np.maximum(np.abs(values).max(axis=1, keepdims=True), np.float32(1e-37))
    return matrix, faults
