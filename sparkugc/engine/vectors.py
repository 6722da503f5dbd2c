"""Inside a run a vector is one binary cell, which Spark moves many times faster than an array. Users get arrays."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, BinaryType, FloatType, StructField, StructType

from sparkugc.engine.wire import to_matrix


def zeros_like(frame: DataFrame, name: str, width: int) -> Column:
    """A stored model's vectors are arrays."""
    is_binary = frame.schema[name].dataType == BinaryType()
    return F.lit(bytearray(4 * width)) if is_binary else F.array_repeat(F.lit(0).cast("float"), width)


def with_arrays(frame: DataFrame) -> DataFrame:
    fields = [
        StructField(field.name, ArrayType(FloatType())) if field.dataType == BinaryType() else field
        for field in frame.schema
    ]
    return frame if fields == frame.schema.fields else frame.mapInArrow(_unpack, StructType(fields))


def _unpack(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    def unpacked(column: pa.Array) -> pa.Array:
        if not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
            return column
        matrix, is_null = to_matrix(column.drop_null()), column.is_null()
        offsets = np.append(0, np.cumsum(~is_null.to_numpy(zero_copy_only=False))) * matrix.shape[1]
        return pa.ListArray.from_arrays(offsets.astype(np.int32), matrix.ravel(), mask=is_null)

    for batch in batches:
        yield pa.RecordBatch.from_arrays([unpacked(column) for column in batch.columns], batch.schema.names)
