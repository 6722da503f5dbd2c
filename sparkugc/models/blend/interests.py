"""What users' latest items and own posts are about, and how well a candidate's content matches that."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array, diags_array

from sparkugc.data.tokens import FIELDS, field_of
from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.compiled import compiled, compiled_unordered
from sparkugc.engine.sparse import Ragged, find, row_starts
from sparkugc.models.blend.signals import MATCH_SIGNALS, USUAL_MATCH, authorship
from sparkugc.retrieval.content import Documents, Vocabulary, likeness
from sparkugc.retrieval.scan import ItemBlock
from sparkugc.retrieval.tiles import dot, unit_length

# A user's interests are the mean of their latest items. In their recent interests, each item counts this much less
# than the one after it.
LATEST_ITEMS, DECAY = 300, 0.8
COMPARED_ONE_BY_ONE = 16
# A reason is one of the user's latest items, whose likeness is beyond what a common word gives.
REASONS_AMONG, LEAST_RELATED = 64, 0.1
FIELD_COUNT = len(FIELDS)
USUAL_WEIGHTS = np.array([USUAL_MATCH.get(name, 0) for name in MATCH_SIGNALS[:-1]], np.float32)


class Histories(NamedTuple):
    """Each user's documents as compressed rows, the latest first, and the means of their vectors."""

    starts: Array
    documents: Array
    recency: Array
    mean: Array
    recent_mean: Array


@dataclass(frozen=True)
class Interests:
    vocabulary: Vocabulary
    # The pool's items by place, followed by one for each user's items outside the pool.
    documents: Documents
    histories: Histories
    appeal: Array  # of the pool's items
    authorship: Array  # of the users

    @classmethod
    def of(cls, pool: ItemBlock, users: Arrays, pairs: Ragged, works: Ragged, has_times: bool) -> Self:
        """The edges have their item's `place` in the pool, or -1."""
        content, count = pool.extra["pool_content"], len(pairs.starts) - 1
        vocabulary = Vocabulary(content["token"], content["share"])
        documents = Documents(*(content[name] for name in Documents._fields))
        edges = [(each.rows, each.columns["place"], each.columns["age"]) for each in (pairs, works)]
        if len(outside := np.flatnonzero(users["has_outside"])):
            edges.append((outside, len(documents.vector) + np.arange(len(outside)), np.full(len(outside), np.inf)))
            other = {name: users[f"outside_{name}"][outside] for name in ("tokens", "vector")}
            documents = documents.followed_by(Documents.of(other, vocabulary))
        rows, places, ages = map(np.concatenate, zip(*edges, strict=True))
        has_content = np.append((np.diff(documents.starts) > 0) | documents.vector.any(axis=1), False)
        # A replay ages a log without times at random, which says nothing of what came last.
        order = np.lexsort((-places, ages if has_times else places * 0, rows))
        order = order[has_content[places[order]]]
        position = np.arange(len(order)) - np.searchsorted(rows[order], rows[order])
        order, position = order[position < LATEST_ITEMS], position[position < LATEST_ITEMS]
        recency = (DECAY**position if has_times else np.ones(len(order))).astype(np.float32)
        starts, places, shape = row_starts(rows[order], count), places[order], (count, len(documents.vector))
        means = (
            unit_length(csr_array((weights, places, starts), shape) @ documents.vector)
            for weights in (np.ones_like(recency), recency)
        )
        return cls(
            vocabulary,
            documents,
            Histories(starts, places.astype(np.int32), recency, *means),
            content["appeal"],
            authorship(users["signals"]),
        )

    @property
    def term_queries(self) -> csr_array:
        """Of length 1."""
        shape = len(self.histories.mean), len(self.documents.vector)
        weights = csr_array((1 + self.histories.recency, self.histories.documents, self.histories.starts), shape)
        sums = weights @ self.documents.matrix(self.vocabulary)
        return csr_array(diags_array(1 / np.maximum(np.sqrt((sums * sums).sum(axis=1)), 1e-9)) @ sums)

    @property
    def vector_queries(self) -> Array:
        return unit_length(self.histories.mean + self.histories.recent_mean)

    def describe(self, out: Array, column: int, first: int, last: int, starts: Array, places: Array) -> None:
        """Write MATCH_SIGNALS from this column on, for the candidates of the users from `first` up to `last`."""
        fields, profile = self._scratch
        _match_terms(out, column, first, last, starts, places, self.histories, self.documents, fields, profile)
        _match_vectors(
            out,
            column + 3 * FIELD_COUNT,
            first,
            last,
            starts,
            places,
            self.histories,
            self.documents.vector,
            self.appeal,
        )
        _match_authors(out, column, first, last, starts, self.authorship, USUAL_WEIGHTS)

    def most_alike(self, starts: Array, places: Array, citable: Array) -> Array:
        """For each listed place, that of the user's item whose content is most like it, or -1 if none is related.

        `citable` has the sorted keys of the rows and places that may be named.
        """
        own = Ragged(self.histories.starts, {"place": self.histories.documents})
        own = own.where(find(citable, own.rows.astype(np.int64) << 32 | own.columns["place"]) >= 0)
        return _most_alike(starts, places, own.starts, own.columns["place"], self.documents.balanced(self.vocabulary))

    @cached_property
    def _scratch(self) -> tuple[Array, Array]:
        """Each term's field, and a row of: its weight in a user's interests, in the recent ones, the user's items
        that have it, and its share of the pool's."""
        profile = np.zeros((len(self.vocabulary.token), 4), np.float32)
        profile[:, 3] = self.vocabulary.share
        return field_of(self.vocabulary.token).astype(np.uint8), profile


@compiled
def _most_alike(starts: Array, places: Array, own_starts: Array, own: Array, documents: Documents) -> Array:
    found = np.full(len(places), -1, np.int32)
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            best = LEAST_RELATED
            for place in own[own_starts[row] : min(own_starts[row + 1], own_starts[row] + REASONS_AMONG)]:
                alike = likeness(documents, places[entry], documents, place)
                if alike > best:
                    best, found[entry] = alike, place
    return found


@compiled
def _match_terms(
    out: Array, column: int, first: int, last: int, starts: Array, places: Array,
    histories: Histories, documents: Documents, fields: Array, profile: Array,
) -> None:  # fmt: skip
    lengths, sums = np.empty((FIELD_COUNT, 2), np.float32), np.empty((FIELD_COUNT, 3), np.float32)
    for row in range(first, last):
        own = histories.documents[histories.starts[row] : histories.starts[row + 1]]
        lengths[:] = 0
        for position, document in enumerate(own):
            for at in range(documents.starts[document], documents.starts[document + 1]):
                term, weight = documents.terms[at], documents.weights[at]
                for kind, added in enumerate((weight, weight * histories.recency[histories.starts[row] + position])):
                    lengths[fields[term], kind] += (2 * profile[term, kind] + added) * added
                    profile[term, kind] += added
                profile[term, 2] += np.float32(1 / (len(own) + 1))
        scales = 1 / np.sqrt(lengths + np.float32(1e-12))
        for entry in range(starts[row], starts[row + 1]):
            for field in range(FIELD_COUNT):
                sums[field, 0] = sums[field, 1] = sums[field, 2] = 0
            for at in range(documents.starts[places[entry]], documents.starts[places[entry] + 1]):
                term, weight = documents.terms[at], documents.weights[at]
                sums[fields[term], 0] += weight * profile[term, 0]
                sums[fields[term], 1] += weight * profile[term, 1]
                sums[fields[term], 2] = max(sums[fields[term], 2], profile[term, 2] / profile[term, 3])
            line = entry - starts[first]
            for field in range(FIELD_COUNT):
                out[line, column + 3 * field] = sums[field, 0] * scales[field, 0]
                out[line, column + 3 * field + 1] = sums[field, 1] * scales[field, 1]
                out[line, column + 3 * field + 2] = np.log(np.float32(1) + sums[field, 2]) if sums[field, 2] else 0
        for document in own:
            for term in documents.terms[documents.starts[document] : documents.starts[document + 1]]:
                profile[term, 0] = profile[term, 1] = profile[term, 2] = 0


@compiled_unordered
def _match_vectors(
    out: Array, column: int, first: int, last: int, starts: Array, places: Array,
    histories: Histories, vectors: Array, appeal: Array,
) -> None:  # fmt: skip
    for row in range(first, last):
        latest = min(histories.starts[row + 1], histories.starts[row] + COMPARED_ONE_BY_ONE)
        for entry in range(starts[row], starts[row + 1]):
            place, line, best = places[entry], entry - starts[first], np.float32(0)
            for at in range(histories.starts[row], latest):
                best = max(best, np.float32(dot(vectors, histories.documents[at], vectors, place)))
            out[line, column] = dot(histories.mean, row, vectors, place)
            out[line, column + 1] = dot(histories.recent_mean, row, vectors, place)
            out[line, column + 2] = best
            out[line, column + 3] = appeal[place]


@compiled_unordered
def _match_authors(
    out: Array, column: int, first: int, last: int, starts: Array, authorship: Array, weights: Array
) -> None:
    for row in range(first, last):
        for line in range(starts[row] - starts[first], starts[row + 1] - starts[first]):
            total = np.float32(0)
            for signal in range(len(weights) if authorship[row] else 0):
                total += weights[signal] * out[line, column + signal]
            out[line, column + len(weights)] = authorship[row] * total
