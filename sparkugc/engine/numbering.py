"""Row numbers over a whole table, without bringing it into one task or the driver."""

from itertools import accumulate

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.engine.exchange import Cluster
from sparkugc.errors import InputError

# Spark's increasing id has the partition above this many bits, and the row's place in it below.
PLACE_BITS = 33
MAX_ROWS = 2**31 - 1


def number_rows(cluster: Cluster, frame: DataFrame, name: str, *order: Column | str) -> tuple[DataFrame, int]:
    """Add the column `name`, counting from 0 in an order without ties. Also gives the row count."""
    ordered = cluster.keep(frame.orderBy(*order).withColumn(name, F.monotonically_increasing_id()))
    partition = F.shiftright(name, PLACE_BITS).cast("int")
    sizes = {row[0]: row[1] for row in ordered.groupBy(partition).count().collect()}
    offsets = list(accumulate((sizes.get(p, 0) for p in range(max(sizes, default=0) + 1)), initial=0))
    if offsets[-1] > MAX_ROWS:
        raise InputError(f"The input has {offsets[-1]:,} {name}s. The limit is {MAX_ROWS:,}.")
    offset = F.from_json(F.lit(str(offsets)), "array<int>")[partition]
    place = F.col(name).bitwiseAND(2**PLACE_BITS - 1)
    return ordered.withColumn(name, (offset + place).cast("int")), offsets[-1]
