"""Spark schemas that are built without a call to the JVM."""

from pyspark.sql import types as T

COLUMN_TYPES: dict[str, T.DataType] = {
    kind.simpleString(): kind
    for kind in (T.BooleanType(), T.IntegerType(), T.FloatType(), T.DoubleType(), T.StringType(), T.BinaryType())
} | {"long": T.LongType(), "vector": T.ArrayType(T.FloatType()), "keys": T.ArrayType(T.LongType())}


def schema_of(columns: str, **named: T.DataType) -> T.StructType:
    """From DDL without nested commas, in which these names stand for types."""
    fields = (column.split() for column in columns.split(", "))
    return T.StructType([T.StructField(name, (COLUMN_TYPES | named)[kind]) for name, kind in fields])
