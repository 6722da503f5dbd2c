"""Each item's content as tokens and one short vector, whatever the columns that it came from."""

from collections.abc import Iterator
from functools import partial
from math import ceil

import numpy as np
from scipy.linalg import block_diag

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Array, Block, joined
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.sparse import look_up
from sparkugc.engine.vectors import unit_length

# Of the text model's part of the vector, and of the site's own embedding's.
WIDTH = 64
SAMPLED_ITEMS = 20_000


def content(width: int, log: IndexedLog, texts: Blocks, given_axes: Blocks | None = None) -> Blocks:
    """`content` has `tokens` and a `vector` for each item. The vector has length 1, or is all zeros.

    `content_axes` is the matrix that shortens the vectors. `texts` has any `text_vectors`, of this `width`.
    """
    inputs, axes = (log.only("content"), texts.only("text_vectors")), given_axes
    if axes is None:
        axes = log.engine.keep("axes", log.engine.run(_find_axes, 1, log.run(partial(_sample, width), *inputs)))
    shortened = log.keep("content", partial(_shorten, width, log.engine.share(axes.only("content_axes"))), *inputs)
    return shortened if given_axes else shortened + axes


def _parts(own_width: int, text_width: int, partition: Partition, rows: Array | slice) -> list[Array]:
    """The long vectors of these items, from the site and from the text model."""
    items, own = partition.indices("item")[rows], partition["content"]["embedding"][rows]
    # A partition without any embedding does not know their width.
    own = own if own.shape[1] == own_width else np.zeros((len(items), own_width))
    texts = look_up(partition.inbox, "text_vectors", "item", items, vector=np.zeros(text_width, np.int8))["vector"]
    return [unit_length(part.astype(np.float32)) for part in (own, texts)]


def _sample(text_width: int, partition: Partition) -> Iterator[Block]:
    parts = _parts(
        partition.log.embedding_width,
        text_width,
        partition,
        slice(None, None, ceil(partition.log.items.count / SAMPLED_ITEMS)),
    )
    yield partition.block("sample", {str(number): part for number, part in enumerate(parts)}, to=0)


def _find_axes(partition: int, inbox: list[Block]) -> Iterator[Block]:
    """Each part's principal components, scaled so that both count alike. Its last row subtracts its mean."""
    maps = []
    for part in joined(inbox).values():
        part = part[part.any(axis=1)].astype(np.float64)
        mean = part.sum(axis=0) / max(len(part), 1)
        spreads, axes = np.linalg.eigh((part - mean).T @ (part - mean) / max(len(part), 1))
        axes = axes[:, -WIDTH:] / max(spreads[-WIDTH:].sum(), 1e-6) ** 0.5
        maps.append(np.vstack([axes, -mean @ axes]))
    matrix = block_diag(*maps).astype(np.float32)
    # No loop that reads the vectors need then allow for a width of 0.
    matrix = matrix if matrix.shape[1] else np.zeros((len(matrix), 1), np.float32)
    yield Block(0, "content_axes", 0, {"row": np.arange(len(matrix), dtype=np.int32), "state": matrix})


def _shorten(text_width: int, axes: Shared, partition: Partition) -> Iterator[Block]:
    matrix, size = joined(axes.blocks())["state"], partition.size("item")
    # Each of the two parts has a row for its mean.
    own_width = len(matrix) - text_width - 2
    vectors = np.empty((size, matrix.shape[1]), np.float16)
    for rows in np.array_split(np.arange(size), size // SAMPLED_ITEMS + 1):
        columns = [each for part in _parts(own_width, text_width, partition, rows) for each in (part, part.any(axis=1))]
        vectors[rows] = unit_length(np.column_stack(columns) @ matrix)
    yield partition.block("content", {"tokens": partition["content"]["tokens"], "vector": vectors})
