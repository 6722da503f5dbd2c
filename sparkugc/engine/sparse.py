"""Compressed rows: row `r` holds `values[starts[r]:starts[r + 1]]`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from sparkugc.engine.blocks import Array, Arrays, Block, joined, of_kind, select_rows
from sparkugc.engine.compiled import compiled_leaf

DENSE_ENOUGH = 8


def row_starts(rows: Array, row_count: int) -> Array:
    """Where each row begins once the entries are sorted by row."""
    starts = np.zeros(row_count + 1, np.int64)
    np.cumsum(np.bincount(rows, minlength=row_count), out=starts[1:])
    return starts


def pair_order(rows: Array, columns: Array) -> Array:
    """The order by row and then column, which no longer depends on the order of the input."""
    if not len(rows):
        return np.empty(0, np.int64)
    rows, columns = (each.astype(np.int64) - each.min() for each in (rows, columns))
    keys, place_bits = rows * (columns.max() + 1) + columns, len(rows).bit_length()
    if int(keys.max()).bit_length() + place_bits > 63:
        return np.argsort(keys)
    # Sorting values is several times as fast as finding their order, so the places go along in the low bits.
    return np.sort(keys << place_bits | np.arange(len(keys))) & (1 << place_bits) - 1


def compress(rows: Array, columns: Array, row_count: int) -> tuple[Array, Array]:
    """Starts and sorted columns of each row."""
    keys = np.sort(rows.astype(np.int64) << 32 | columns)
    return row_starts(rows, row_count), keys.astype(np.int32)


def expand(starts: Array) -> Array:
    """The row of each entry."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


def places_in_rows(rows: Array) -> Array:
    """Of each entry, from 0, once the entries are sorted by row."""
    return np.arange(len(rows)) - np.searchsorted(rows, rows)


def find(sorted_keys: Array, wanted: Array) -> Array:
    """The position of each wanted key among distinct ones, or -1."""
    if not len(sorted_keys):
        return np.full(len(wanted), -1, np.int32)
    if 0 <= sorted_keys[0] <= sorted_keys[-1] < DENSE_ENOUGH * len(wanted):
        place_of = np.full(sorted_keys[-1] + 2, -1, np.int32)
        place_of[sorted_keys] = np.arange(len(sorted_keys))
        return place_of[np.clip(wanted, -1, len(place_of) - 1)]
    places = np.minimum(np.searchsorted(sorted_keys, wanted), len(sorted_keys) - 1)
    return np.where(sorted_keys[places] == wanted, places, -1).astype(np.int32)


def find_unsorted(keys: Array, wanted: Array) -> Array:
    """Like `find`, among distinct keys in any order."""
    order = np.argsort(keys)
    return np.append(order, -1).astype(np.int32)[find(keys[order], wanted)]


@compiled_leaf
def row_holds(starts: Array, values: Array, row: int, value: int) -> bool:
    return place_in_row(starts, values, row, value) >= 0


@compiled_leaf
def place_in_row(starts: Array, values: Array, row: int, value: int) -> int:
    """Where in `values` a sorted row holds the value, or -1."""
    low, length = starts[row], starts[row + 1] - starts[row]
    if not length:
        return -1
    # The steps depend on the row's length alone, so the processor never guesses a branch wrong.
    while length > 1:
        half = length >> 1
        low += half & -np.int64(values[np.uint64(low + half)] <= value)
        length -= half
    return low if values[np.uint64(low)] == value else -1


def group_by_key(keys: Array, values: Array) -> tuple[Array, Array, Array]:
    """Compressed rows for only the keys that occur: those keys, their starts and their sorted values."""
    packed = np.sort(keys.astype(np.int64) << 32 | values)
    starts = np.flatnonzero(np.diff(packed >> 32, prepend=-1, append=2**31))
    return (packed[starts[:-1]] >> 32).astype(np.int32), starts, packed.astype(np.int32)


def distinct_sorted(indices: Array) -> tuple[Array, Array]:
    """The distinct indices in order, and each one's place among them. Where they are dense, it needs no sort."""
    if not len(indices) or indices.min() < 0 or indices.max() > DENSE_ENOUGH * len(indices):
        values, places = np.unique(indices, return_inverse=True)
        return values, places.astype(np.int32)
    is_present = np.zeros(indices.max() + 1, bool)
    is_present[indices] = True
    return np.flatnonzero(is_present).astype(indices.dtype), (np.cumsum(is_present, dtype=np.int32) - 1)[indices]


class Ragged(NamedTuple):
    """Compressed rows with several columns."""

    starts: Array
    columns: Arrays

    @classmethod
    def of(cls, arrays: Arrays) -> "Ragged":
        return cls(arrays["starts"], {name: array for name, array in arrays.items() if name != "starts"})

    @classmethod
    def sorted_from(cls, rows: Array, row_count: int, columns: Arrays, by: str) -> "Ragged":
        return cls(row_starts(rows, row_count), select_rows(columns, pair_order(rows, columns[by])))

    @classmethod
    def of_distinct(cls, rows: Array, row_count: int, name: str, values: Array) -> "Ragged":
        """Each row's distinct values in order, however large they are."""
        order = np.lexsort((values, rows))
        order = order[np.flatnonzero(np.diff(rows[order], prepend=-1) | np.diff(values[order], prepend=0))]
        return cls(row_starts(rows[order], row_count), {name: values[order]})

    @property
    def arrays(self) -> Arrays:
        return {"starts": self.starts} | self.columns

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    @property
    def rows(self) -> Array:
        """Of each entry."""
        return expand(self.starts)

    def where(self, kept: Array) -> "Ragged":
        """The same rows, with the entries that this mask marks."""
        return Ragged(np.append(0, np.cumsum(kept))[self.starts], select_rows(self.columns, kept))

    def take(self, rows: Array) -> "Ragged":
        """These rows. One past the last is empty."""
        firsts, lengths = self.starts[rows], np.append(self.lengths, 0)[rows]
        starts = np.append(0, np.cumsum(lengths))
        entries = np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1])
        return Ragged(starts, select_rows(self.columns, entries))

    def merged(self, rows: Array, columns: Arrays, by: str) -> "Ragged":
        """With further entries, sorted `by` a column. A column that they lack is 0 in them."""
        both = {
            name: np.append(column, columns.get(name, np.zeros(len(rows), column.dtype)))
            for name, column in self.columns.items()
        }
        return Ragged.sorted_from(np.append(self.rows, rows), len(self.starts) - 1, both, by)

    def with_columns(self, **columns: Array) -> "Ragged":
        return Ragged(self.starts, self.columns | columns)

    def total(self, values: Array) -> Array:
        """Of each row, from a value for each entry."""
        return np.bincount(self.rows, values, len(self.starts) - 1).astype(float)


def look_up(inbox: Iterable[Block], kind: str, key: str, wanted: Array, **blanks: Any) -> Arrays:
    """Columns of a table for each of the wanted keys. Where it has no row, they are blank and not `known`."""
    blocks = [block for block in of_kind(inbox, kind) if len(block[key])]
    table = joined(blocks) if blocks else {key: wanted[:0]}
    place = find(table[key], wanted)
    found, rows = {"known": place >= 0}, np.flatnonzero(place >= 0)
    for name, blank in blanks.items():
        found[name] = np.full((len(wanted), *np.shape(blank)), blank)
        # A stored column of vectors that are all null has no width.
        if name in table and table[name].size:
            found[name][rows] = table[name][place[rows]]
    return found
