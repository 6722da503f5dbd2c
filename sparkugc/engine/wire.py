"""Arrays and blocks to Arrow batches, and back."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from sparkugc.engine.blocks import Array, Arrays, Block

BLOCK_SCHEMA = "to int, kind string, sender int, piece int, payload binary"
# Spark counts rows, not bytes, when it fills an Arrow batch or a Parquet page. Small pieces keep
# both bounded however large a block is.
PIECE_BYTES = 16 * 1024
PIECES_PER_BATCH = 512
ALIGNMENT = 64


def encode_block(block: Block) -> Iterator[pa.RecordBatch]:
    layout = [(name, array.dtype.str, array.shape) for name, array in block.arrays.items()]
    header = json.dumps(layout).encode()
    parts: list[Any] = [len(header).to_bytes(8, "little"), header]
    size = 8 + len(header)
    for array in block.arrays.values():
        padding = -size % ALIGNMENT
        parts += [bytes(padding), np.ascontiguousarray(array).reshape(-1).view(np.uint8)]
        size += padding + array.nbytes
    payload = pa.py_buffer(b"".join(parts))
    for first in range(0, size, PIECE_BYTES * PIECES_PER_BATCH):
        data = payload[first : first + PIECE_BYTES * PIECES_PER_BATCH]
        offsets = np.append(np.arange(0, len(data), PIECE_BYTES), len(data)).astype(np.int32)
        count = len(offsets) - 1
        yield pa.RecordBatch.from_pydict(
            {
                "to": np.full(count, block.to, np.int32),
                "kind": pa.repeat(block.kind, count),
                "sender": np.full(count, block.sender, np.int32),
                "piece": np.arange(count, dtype=np.int32) + np.int32(first // PIECE_BYTES),
                "payload": pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(offsets), data]),
            }
        )


def decode_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    """One block at a time. Each block's pieces must be adjacent and in order."""
    for (to, kind, sender), runs in groupby(_runs(batches), key=lambda run: run[0]):
        yield decode_block(to, kind, sender, bytearray().join(data for _, data in runs))


def decode_block(to: int, kind: str, sender: int, payload: bytearray) -> Block:
    offset = 8 + int.from_bytes(payload[:8], "little")
    arrays = {}
    for name, dtype, shape in json.loads(payload[8:offset]):
        offset += -offset % ALIGNMENT
        arrays[name] = np.ndarray(shape, dtype, payload, offset)
        offset += arrays[name].nbytes
    return Block(to, kind, sender, arrays)


def _runs(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[tuple[int, str, int], pa.Buffer]]:
    """Each stretch of a batch that belongs to one block, without copying."""
    for batch in batches:
        if not batch.num_rows:
            continue
        payload = batch["payload"].cast(pa.large_binary())
        _, offset_bytes, data = payload.buffers()
        offsets = np.frombuffer(offset_bytes, np.int64)[payload.offset :]
        firsts = np.union1d(np.flatnonzero(batch["piece"].to_numpy() == 0), [0]).tolist()
        for first, last in zip(firsts, [*firsts[1:], batch.num_rows], strict=True):
            address = tuple(batch[name][first].as_py() for name in ("to", "kind", "sender"))
            yield address, data[offsets[first] : offsets[last]]


def to_arrays(table: pa.Table) -> Arrays:
    """Columns without nulls as writable arrays."""
    # One array of plain binary cells holds no more than 2 GB.
    columns = {
        name: (column.cast(pa.large_binary()) if pa.types.is_binary(column.type) else column).combine_chunks()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return {
        name: column.to_numpy(zero_copy_only=False, writable=True)
        if pa.types.is_primitive(column.type)
        else to_matrix(column)
        for name, column in columns.items()
    }


def to_matrix(vectors: pa.Array) -> Array:
    """From equally long lists of floats, or binary cells of them."""
    if not len(vectors):
        return np.empty((0, 0), np.float32)
    if pa.types.is_nested(vectors.type):
        return vectors.flatten().to_numpy(zero_copy_only=False, writable=True).reshape(len(vectors), -1)
    cells = vectors.cast(pa.large_binary())
    _, offsets, data = cells.buffers()
    first, last = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]]
    return np.frombuffer(data[first:last], "<f4").reshape(len(cells), -1).copy()


def to_batches(arrays: Arrays, schema: pa.Schema, rows: int = 16384) -> Iterator[pa.RecordBatch]:
    def column(array: Array, kind: pa.DataType) -> pa.Array:
        if array.ndim == 1:
            return pa.array(array, kind)
        offsets = np.arange(len(array) + 1, dtype=np.int32) * np.int32(4 * array.shape[1])
        data = pa.py_buffer(np.ascontiguousarray(array, "<f4"))
        return pa.Array.from_buffers(pa.binary(), len(array), [None, pa.py_buffer(offsets), data])

    for first in range(0, len(arrays[schema.names[0]]), rows):
        columns = [column(arrays[field.name][first : first + rows], field.type) for field in schema]
        yield pa.RecordBatch.from_arrays(columns, schema=schema)
