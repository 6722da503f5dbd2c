"""Blocks as rows that Spark can shuffle and store: each is an Arrow IPC stream, cut into pieces."""

import json
from collections.abc import Iterable, Iterator
from mmap import mmap

import numpy as np
import pyarrow as pa

from sparkugc.engine.blocks import Array, Arrays, Block

SCHEMA = pa.schema(
    {"to": pa.int32(), "kind": pa.string(), "sender": pa.int32(), "piece": pa.int32(), "payload": pa.binary()}
)
# Spark counts rows, not bytes, when it fills an Arrow batch or a Parquet page. Small pieces keep both bounded
# however large a block is.
PIECE_BYTES, PIECES_PER_BATCH = 16 * 1024, 512


def to_bytes(arrays: Arrays) -> pa.Buffer:
    """One row, with each array as a list. A numpy array goes as its bytes, so that it can be read without a copy."""
    columns, layouts = {}, {}
    for name, array in arrays.items():
        if isinstance(array, np.ndarray):
            layouts[name] = array.dtype.str, array.shape
            # Most logs give all events one weight.
            array = (
                array[:1]
                if array.ndim == 1 and (array[::97] == array[:1]).all() and (array == array[:1]).all()
                else array
            )
            array = pa.array(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        columns[name] = pa.LargeListArray.from_arrays([0, len(array)], array)
    batch, sink = pa.record_batch(columns, metadata={"numpy": json.dumps(layouts)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


def from_bytes(payload: bytearray | mmap) -> Arrays:
    whole = pa.py_buffer(payload)
    batch = pa.ipc.open_stream(whole).read_next_batch()
    arrays = {name: batch[name].values for name in batch.schema.names}
    for name, (dtype, shape) in json.loads(batch.schema.metadata[b"numpy"]).items():
        # Arrow's own views are read-only, for which numba would compile every loop a second time.
        offset = arrays[name].buffers()[1].address - whole.address if len(arrays[name]) else 0
        stored = np.frombuffer(payload, dtype, len(arrays[name]) // np.dtype(dtype).itemsize, offset)
        arrays[name] = np.full(shape, stored[0]) if len(stored) == 1 else stored.reshape(shape)
    return arrays


def encode(block: Block) -> Iterator[pa.RecordBatch]:
    payload = to_bytes(block.arrays)
    for first in range(0, len(payload), PIECE_BYTES * PIECES_PER_BATCH):
        data = payload[first : first + PIECE_BYTES * PIECES_PER_BATCH]
        offsets = np.append(np.arange(0, len(data), PIECE_BYTES), len(data)).astype(np.int32)
        count = len(offsets) - 1
        columns = [
            np.full(count, block.to, np.int32),
            pa.repeat(block.kind, count),
            np.full(count, block.sender, np.int32),
            np.arange(count, dtype=np.int32) + np.int32(first // PIECE_BYTES),
            pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(offsets), data]),
        ]
        yield pa.record_batch(columns, schema=SCHEMA)


def decode(batches: Iterable[pa.RecordBatch]) -> list[Block]:
    """The pieces may come in any order, so Spark need not sort them."""
    runs: dict[tuple[int, str, int], dict[int, pa.Buffer]] = {}
    for batch in batches:
        if not batch.num_rows:
            continue
        payload = batch["payload"].cast(pa.large_binary())
        _, offset_bytes, data = payload.buffers()
        offsets = np.frombuffer(offset_bytes, np.int64)[payload.offset :]
        to, sender, piece = (batch[name].to_numpy() for name in ("to", "sender", "piece"))
        kind = batch["kind"].dictionary_encode().indices.to_numpy()
        breaks = np.flatnonzero(np.diff(to) | np.diff(kind) | np.diff(sender) | (np.diff(piece) - 1)) + 1
        for first, last in zip([0, *breaks], [*breaks, batch.num_rows], strict=True):
            address = int(to[first]), batch["kind"][first].as_py(), int(sender[first])
            runs.setdefault(address, {})[piece[first]] = data[offsets[first] : offsets[last]]
    return [
        Block(*address, from_bytes(bytearray().join(data for _, data in sorted(runs.pop(address).items()))))
        for address in sorted(runs)
    ]


def to_column(array: Array, kind: pa.DataType, present: Array | None = None) -> pa.Array:
    """A matrix becomes a list of floats in each row, or one binary cell of them. Whole numbers keep their bytes."""
    if present is not None and not present.all():
        return to_column(array, kind).take(pa.array(np.arange(len(array)), mask=~present))
    if not isinstance(array, np.ndarray):
        return array.cast(kind)
    if array.ndim == 1:
        return pa.array(array, kind)
    if np.issubdtype(array.dtype, np.integer):
        array = np.ascontiguousarray(array).view("<f4")
    values, offsets = np.ascontiguousarray(array, "<f4").ravel(), np.arange(len(array) + 1) * array.shape[1]
    if pa.types.is_list(kind):
        return pa.ListArray.from_arrays(offsets.astype(np.int32), values, kind)
    buffers = [None, pa.py_buffer((4 * offsets).astype(np.int32)), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.binary(), len(array), buffers).cast(kind)


def from_column(column: pa.Array) -> Array:
    """The reverse of `to_column`, for numbers and vectors. A null vector becomes zeros."""
    if pa.types.is_primitive(column.type):
        return column.to_numpy(zero_copy_only=False, writable=True)
    present = column.drop_null()
    if pa.types.is_nested(column.type):
        values = present.flatten().to_numpy()
    else:
        cells = present.cast(pa.large_binary())
        _, offsets, data = cells.buffers()
        first, last = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]]
        values = np.frombuffer(data[first:last], "<f4")
    matrix = np.zeros((len(column), len(values) // max(len(present), 1)), np.float32)
    matrix[column.is_valid().to_numpy(zero_copy_only=False)] = values.reshape(len(present), matrix.shape[1])
    return matrix
