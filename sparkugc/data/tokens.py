"""An item's category, tags and words as a row of whole numbers. 0 fills the row up."""

from collections.abc import Callable
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkugc.engine.blocks import Array
from sparkugc.engine.sparse import places_in_rows

# A token's lowest two bits say which of these it comes from, counted from 1.
FIELDS = ("category", "tags", "text")
MOST_TOKENS = {"category": 1, "tags": 15, "text": 64}
# Scripts that put no spaces between words, or that join particles to them. Pairs of characters stand in for words.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]+"
BETWEEN_WORDS = r"[^\p{L}\p{N}\p{M}\p{So}]+"


def field_of(tokens: Array) -> Array:
    """The place in FIELDS."""
    return (tokens & 3) - 1


def label_tokens(field: str, labels: pa.Array) -> Array:
    """From a list of labels for each item."""
    return _tokens(field, labels, lambda distinct: [[label] if label else [] for label in _plain(distinct).to_pylist()])


def word_tokens(texts: pa.Array) -> Array:
    """The first distinct words of each text."""
    apart = pc.replace_substring_regex(_plain(texts), rf"{UNSPACED}|\p{{So}}", r" \0 ")
    return _tokens("text", pc.split_pattern_regex(apart, BETWEEN_WORDS), _words)


def first_distinct(rows: Array, tokens: Array, count: int, width: int) -> Array:
    """A matrix of each row's first distinct tokens. `rows` is in order."""
    firsts = np.sort(np.unique(rows.astype(np.int64) << 32 | tokens, return_index=True)[1])
    rows, matrix = rows[firsts], np.zeros((count, width), np.int32)
    column = places_in_rows(rows)
    matrix[rows[column < width], column[column < width]] = tokens[firsts[column < width]]
    return matrix


def _plain(texts: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")))


def _words(runs: pa.Array) -> list[list[str]]:
    is_unspaced = pc.match_substring_regex(runs, UNSPACED).to_pylist()
    return [
        [run[at : at + 2] for at in range(max(len(run) - 1, 1))] if in_pairs else [run] * bool(run)
        for run, in_pairs in zip(runs.to_pylist(), is_unspaced, strict=True)
    ]


def _tokens(field: str, lists: pa.Array, split: Callable[[pa.Array], list[list[str]]]) -> Array:
    """Only the distinct values pass through Python."""
    encoded, mark = pc.list_flatten(lists).fill_null("").dictionary_encode(), FIELDS.index(field) + 1
    hashed = [[crc32(word.encode()) >> 4 << 2 | mark for word in words] for words in split(encoded.dictionary)]
    found = pa.array(hashed, pa.list_(pa.int32())).take(encoded.indices)
    rows = pc.list_parent_indices(lists).take(pc.list_parent_indices(found)).to_numpy()
    return first_distinct(rows, found.flatten().to_numpy(), len(lists), MOST_TOKENS[field])
