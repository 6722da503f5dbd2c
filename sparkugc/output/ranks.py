"""Where lists begin among a table's rows, and closing up the ranks of those that have lost some."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkugc.engine.blocks import Array


def list_starts(rows: pa.Table, keys: Sequence[str]) -> Array:
    """Marks each row that belongs to another list than the row before it."""
    is_first = np.zeros(len(rows), bool)
    for column in (rows[key] for key in keys):
        this, before = column[1:], column[:-1]
        differs = pc.coalesce(pc.not_equal(this, before), pc.xor(this.is_null(), before.is_null()))
        is_first[1:] |= differs.to_numpy(zero_copy_only=False)
    return is_first


def with_closed_ranks(rows: pa.Table, keys: Sequence[str], first_rank: int = 1) -> pa.Table:
    """Each list's rows lie together and in order. The `keys` are the columns that tell the lists apart."""
    places = np.arange(len(rows))
    firsts = np.maximum.accumulate(places * list_starts(rows, keys))
    ranks = places - firsts + np.where(firsts, 1, first_rank)
    return rows.set_column(
        rows.schema.get_field_index("rank"), rows.field("rank"), pa.array(ranks, rows.field("rank").type)
    )
