"""Users' and items' own ids, which are Arrow arrays of text or whole numbers."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkugc.engine.blocks import Array, Arrays, Block, select_rows, split_by_part


def factorize(*columns: pa.Array) -> tuple[pa.Array, list[Array]]:
    """The distinct ids in order, and for each column its ids' places among them, or -1 for null."""
    encoded = pa.concat_arrays(columns).dictionary_encode()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    place = np.full(len(order) + 1, -1, np.int32)
    place[order] = np.arange(len(order))
    places = place[encoded.indices.fill_null(-1).to_numpy()]
    return encoded.dictionary.take(order), np.split(
        places, np.cumsum([len(column) for column in columns[:-1]], dtype=int)
    )


def places_among(ids: pa.Array, known: pa.Array) -> Array:
    """-1 for null and for an unknown id. Ids of different types are compared as text."""
    if pa.types.is_dictionary(ids.type):
        return np.append(places_among(ids.dictionary, known), np.int32(-1))[ids.indices.fill_null(-1).to_numpy()]
    if ids.type != known.type:
        ids, known = ids.cast(pa.string()), known.cast(pa.string())
    return pc.index_in(ids, known, skip_nulls=True).fill_null(-1).to_numpy(zero_copy_only=False, writable=True)


def take(ids: pa.Array, places: Array) -> pa.Array:
    """Null where the place is -1."""
    return ids.take(pa.array(places, mask=places < 0))


def send_by_id(splitters: pa.Array, kind: str, sender: int, ids: pa.Array, rows: Arrays) -> Iterator[Block]:
    """A block for each range of ids. `splitters` has the lowest id of every range but the first."""
    if pa.types.is_decimal(ids.type):
        # Arrow can sort decimals, but not search them.
        _, (bounds, places) = factorize(splitters, ids)
        ranges = np.searchsorted(bounds, places, side="right")
    else:
        ranges = (
            pc.search_sorted(splitters.cast(ids.type), ids, side="right").to_numpy()
            if len(splitters)
            else np.zeros(len(ids), int)
        )
    for to, chosen in split_by_part(ranges, len(splitters) + 1):
        yield Block(to, kind, sender, select_rows(rows, chosen))


def to_text(ids: pa.Array) -> list[str]:
    """For JSON, which has no type for a decimal."""
    return ids.cast(pa.string()).to_pylist()


def from_text(texts: Sequence[str], id_type: pa.DataType) -> pa.Array:
    return pa.array(texts, pa.string()).cast(id_type)
