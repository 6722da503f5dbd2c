"""Texts as vectors, from a sentence-transformers model. What an earlier run has embedded is not embedded again."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from hashlib import blake2b
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Array, Arrays, Block, joined, of_kind, select_rows
from sparkugc.engine.devices import choose_device
from sparkugc.engine.engine import Blocks
from sparkugc.engine.sparse import find

# A model's vectors, and those that runs have added since.
CACHE_KINDS = ("text_vectors", ADDED := "added_text_vectors")
TEXTS_IN_A_BLOCK, TEXTS_IN_A_BATCH, MOST_TASKS = 2048, 64, 256
# Its vector tells whether two models of one name are the same.
PROBE = "Which of these two trains reaches the coast before noon?"


@dataclass(frozen=True)
class TextModel:
    name: str
    device: str

    def embed(self, texts: list[str]) -> Array:
        """As bytes, since only a vector's direction is used."""
        vectors = _loaded(self.name, str(choose_device(self.device))).encode(
            texts, batch_size=TEXTS_IN_A_BATCH, show_progress_bar=False
        )
        rounded = np.rint(127 * vectors / np.maximum(np.abs(vectors).max(axis=1, keepdims=True), 1e-12))
        # A stored binary cell is read in units of four bytes.
        return np.pad(rounded.astype(np.int8), [(0, 0), (0, -vectors.shape[1] % 4)])


def is_same_model(probe: list[int] | None, other: list[int] | None) -> bool:
    """From their vectors of PROBE. Devices differ in their rounding."""
    if not probe or not other or len(probe) != len(other):
        return probe == other
    return bool(np.abs(np.subtract(probe, other)).max() <= 2)


def text_vectors(model: TextModel, log: IndexedLog, cached: Blocks) -> Blocks:
    """An item table with each text's `digest` and `vector`. Its rows that the first of CACHE_KINDS lacks are also given
    as the second. The figure `embedded_texts` counts those that neither had."""
    found = log.keep("cached", _look_up, log.only("content"), cached)
    tasks = min(max(found.totals("missing")["blocks"], 1), MOST_TASKS)
    embedded = log.engine.run(partial(_embed, model), tasks, log.run(partial(_deal_out, tasks), found.only("missing")))
    table = log.keep("vectors", _assemble, found.only("found"), embedded)
    return table.with_figures(embedded_texts=found.totals("missing")["texts"])


@cache
def _loaded(name: str, device: str) -> Any:
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    logging.disable_progress_bar()
    return SentenceTransformer(name, device=device)


def _look_up(partition: Partition) -> Iterator[Block]:
    texts: pa.Array = partition["content"]["text"]
    rows = np.flatnonzero(texts.is_valid().to_numpy(zero_copy_only=False))
    digests = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts.take(rows).to_pylist())
    found: Arrays = {"item": (rows + partition.first("item")).astype(np.int32), "digest": np.frombuffer(digests, "<i8")}
    is_missing = np.ones(len(rows), bool)
    for kind in CACHE_KINDS:
        for cached in partition.received(kind):
            known, firsts = np.unique(cached["digest"], return_index=True)
            place = np.where(is_missing, find(known, found["digest"]), -1)
            is_missing &= place < 0
            vectors = {"vector": cached["vector"][firsts[place[place >= 0]]].view(np.int8)}
            yield partition.block(f"found/{kind}", select_rows(found, place >= 0) | vectors)
    yield partition.block("missing", select_rows(found | {"text": texts.take(rows)}, is_missing))
    yield partition.report("missing", texts=is_missing.sum(), blocks=-(-is_missing.sum() // TEXTS_IN_A_BLOCK))


def _deal_out(tasks: int, partition: Partition) -> Iterator[Block]:
    missing, partitions = partition["missing"], partition.log.partitions
    for number, first in enumerate(range(0, len(missing["item"]), TEXTS_IN_A_BLOCK)):
        rows = {name: column[first : first + TEXTS_IN_A_BLOCK] for name, column in missing.items()}
        sender = number * partitions + partition.number
        yield Block(sender % tasks, "texts", sender, rows | {"home": np.array([partition.number])})


def _embed(model: TextModel, task: int, inbox: list[Block]) -> Iterator[Block]:
    for block in inbox:
        texts = pc.dictionary_encode(block["text"])
        vectors = model.embed(texts.dictionary.to_pylist())[texts.indices.to_numpy()]
        rows = {"item": block["item"], "digest": block["digest"], "vector": vectors}
        yield Block(int(block["home"][0]), "embedded", block.sender, rows)


def _assemble(partition: Partition) -> Iterator[Block]:
    added = of_kind(partition.inbox, f"found/{ADDED}") + partition.received("embedded")
    for kind, blocks in zip(CACHE_KINDS, (partition.inbox, added), strict=True):
        if blocks:
            rows = joined(blocks)
            yield partition.block(kind, select_rows(rows, np.argsort(rows["item"])))
