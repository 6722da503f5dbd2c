"""Finding items by their content, among a bounded number of them: through an inverted index of weighted terms."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from sparkugc.data.tokens import FIELDS, field_of
from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.compiled import compiled, compiled_leaf
from sparkugc.engine.sparse import expand, find, row_starts
from sparkugc.engine.vectors import dot, norms
from sparkugc.retrieval.lists import Lists, offer, score_key

# What bounds the cost of a query: its heaviest terms, and for each the items with the best prior.
TERMS_SEARCHED, ITEMS_OF_A_TERM = 24, 96
# What each of FIELDS counts for in the likeness of two items, and what their vectors do. Sharing a category says least.
FIELD_WEIGHTS, VECTOR_WEIGHT = (0.3, 0.7, 1.0), 2.0


class Vocabulary(NamedTuple):
    """The tokens of some items. A *term* is a place in it."""

    token: Array
    share: Array  # of the items that have it

    @classmethod
    def of(cls, tokens: Array) -> "Vocabulary":
        token, items = np.unique(tokens[tokens > 0], return_counts=True)
        return cls(token, (items / (len(tokens) + 1)).astype(np.float32))


class Documents(NamedTuple):
    """Items' terms as sorted compressed rows, with TF-IDF weights of length 1 in each field, and their vectors."""

    starts: Array
    terms: Array
    weights: Array
    vector: Array

    @classmethod
    def of(cls, content: Arrays, vocabulary: Vocabulary) -> "Documents":
        """A token that the vocabulary lacks could match nothing, and is left out."""
        tokens = np.sort(content["tokens"], axis=1)
        rows, columns = np.nonzero(tokens)
        terms = find(vocabulary.token, tokens[rows, columns])
        rows, terms = rows[terms >= 0], terms[terms >= 0]
        weights, group = -np.log(vocabulary.share[terms]), rows * len(FIELDS) + field_of(vocabulary.token[terms])
        weights /= np.sqrt(np.bincount(group, weights**2))[group].astype(np.float32)
        return cls(row_starts(rows, len(content["tokens"])), terms, weights, content["vector"].astype(np.float32))

    def matrix(self, vocabulary: Vocabulary) -> csr_array:
        return csr_array((self.weights, self.terms, self.starts), (len(self.vector), len(vocabulary.token)))

    def balanced(self, vocabulary: Vocabulary) -> "Documents":
        """Each has length 1 as a whole, so that the product of two is their likeness."""
        weights = self.weights * np.sqrt(FIELD_WEIGHTS, dtype=np.float32)[field_of(vocabulary.token[self.terms])]
        rows, vector = expand(self.starts), self.vector * np.float32(VECTOR_WEIGHT**0.5)
        lengths = np.sqrt(np.bincount(rows, weights**2, len(vector)) + norms(vector) ** 2 + 1e-12).astype(np.float32)
        return self._replace(weights=weights / lengths[rows], vector=vector / lengths[:, None])

    def followed_by(self, other: "Documents") -> "Documents":
        starts = np.append(self.starts, other.starts[1:] + self.starts[-1])
        return Documents(starts, *(np.concatenate(both) for both in zip(self[1:], other[1:], strict=True)))


def offer_by_terms(
    lists: Lists, rows: Array, queries: csr_array, documents: Documents, items: Arrays, priors: Array
) -> None:
    """Each row is offered items that share a term with its query, by the prior plus the product of their weights.

    An item's number is its row in `documents`. Only the terms and items that are searched count toward the product.
    """
    order, rank = np.argsort(-priors, kind="stable"), np.full(len(documents.vector), -1)
    rank[items["item"][order]] = np.arange(len(order))
    of_entry = rank[expand(documents.starts)]
    entries = np.flatnonzero(of_entry >= 0)
    entries = entries[np.argsort(documents.terms[entries].astype(np.int64) << 32 | of_entry[entries])]
    postings = row_starts(documents.terms[entries], queries.shape[1]), of_entry[entries], documents.weights[entries]
    _search(
        lists, rows, queries.indptr.astype(np.int64), queries.indices.astype(np.int32), queries.data.astype(np.float32),
        *postings, items["item"][order], items["creator"][order], priors[order].astype(np.float32),
    )  # fmt: skip


@compiled_leaf
def likeness(documents: Documents, row: int, others: Documents, place: int) -> float:
    """Of two balanced documents."""
    total, own, other = dot(documents.vector, row, others.vector, place), documents.starts[row], others.starts[place]
    while own < documents.starts[row + 1] and other < others.starts[place + 1]:
        term, other_term = documents.terms[own], others.terms[other]
        if term == other_term:
            total += documents.weights[own] * others.weights[other]
        own, other = own + (term <= other_term), other + (other_term <= term)
    return total


@compiled
def likenesses(documents: Documents, rows: Array, others: Documents, places: Array) -> Array:
    found = np.empty(len(rows), np.float32)
    for pair in range(len(rows)):
        found[pair] = likeness(documents, rows[pair], others, places[pair])
    return found


@compiled
def _search(
    lists: Lists, rows: Array, starts: Array, terms: Array, weights: Array,
    posting_starts: Array, postings: Array, posted_weights: Array, items: Array, creators: Array, priors: Array,
) -> None:  # fmt: skip
    products, met = np.zeros(len(items), np.float32), np.empty(TERMS_SEARCHED * ITEMS_OF_A_TERM + 1, np.int64)
    for row in rows:
        count, first = 0, starts[row]
        for entry in first + np.argsort(-weights[first : starts[row + 1]], kind="mergesort")[:TERMS_SEARCHED]:
            start = posting_starts[terms[entry]]
            for posting in range(start, min(posting_starts[terms[entry] + 1], start + ITEMS_OF_A_TERM)):
                product = weights[entry] * posted_weights[posting]
                met[count] = postings[posting]
                count += (products[postings[posting]] == 0) & (product > 0)
                products[postings[posting]] += product
        for place in met[:count]:
            key, products[place] = score_key(priors[place] + products[place], items[place]), 0
            if key > lists.heaps[row, 0]:
                offer(lists, row, key, items[place], creators[place])
