"""What users' latest items and own posts are about, and how well a candidate's content matches that."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array, diags_array

from sparkugc.data.tokens import FIELDS, field_of
from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.compiled import compiled, compiled_unordered, prefetch_row
from sparkugc.engine.sparse import Ragged, find, places_in_rows, row_starts
from sparkugc.engine.vectors import norms, unit_length
from sparkugc.models.blend.signals import MATCH_SIGNALS, USUAL_MATCH, authorship
from sparkugc.retrieval.content import Documents, Vocabulary, likeness
from sparkugc.retrieval.scan import ItemBlock

# A user's interests are the mean of their latest items. In their recent interests, each item counts this much less
# than the one after it.
LATEST_ITEMS, DECAY = 300, 0.8
COMPARED_ONE_BY_ONE = 16
# A user's focus counts this many items of no subject, so that a few items make no specialist.
BLANK_ITEMS = 3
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
    focus: Array  # the mean's length before it was scaled to 1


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
        position = places_in_rows(rows[order])
        order, position = order[position < LATEST_ITEMS], position[position < LATEST_ITEMS]
        recency = (DECAY**position if has_times else np.ones(len(order))).astype(np.float32)
        starts, places, shape = row_starts(rows[order], count), places[order], (count, len(documents.vector))
        sums = [
            csr_array((each, places, starts), shape) @ documents.vector for each in (np.ones_like(recency), recency)
        ]
        focus = (norms(sums[0]) / (np.diff(starts) + BLANK_ITEMS)).astype(np.float32)
        return cls(
            vocabulary,
            documents,
            Histories(starts, places.astype(np.int32), recency, unit_length(sums[0]), unit_length(sums[1]), focus),
            content["appeal"],
            authorship(users["signals"]),
        )

    @cached_property
    def term_queries(self) -> csr_array:
        """Of length 1."""
        shape = len(self.histories.mean), len(self.documents.vector)
        weights = csr_array((1 + self.histories.recency, self.histories.documents, self.histories.starts), shape)
        sums = weights @ self.documents.matrix(self.vocabulary)
        return csr_array(diags_array(1 / np.maximum(np.sqrt((sums * sums).sum(axis=1)), 1e-9)) @ sums)

    @cached_property
    def vector_queries(self) -> Array:
        return unit_length(self.histories.mean + self.histories.recent_mean)

    def describe(self, out: Array, column: int, first: int, last: int, starts: Array, places: Array) -> None:
        """Write MATCH_SIGNALS from this column on, for the candidates of the users from `first` up to `last`."""
        _match_terms(out, column, first, last, starts, places, self.histories, self.documents, *self._scratch)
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
    def _scratch(self) -> tuple[Array, Array, Array]:
        """Each term's field, and a row of: its weight in a user's interests, in the recent ones, its lift,
        and its share of the pool's."""
        profile = np.zeros((len(self.vocabulary.token), 4), np.float32)
        profile[:, 3] = self.vocabulary.share
        return field_of(self.vocabulary.token).astype(np.uint8), profile, np.empty((FIELD_COUNT, 5), np.float32)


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


@compiled_unordered
def _match_terms(
    out: Array, column: int, first: int, last: int, starts: Array, places: Array,
    histories: Histories, documents: Documents, fields: Array, profile: Array, sums: Array,
) -> None:  # fmt: skip
    """`sums` is for a few numbers of each field."""
    term_starts, terms, weights = documents.starts, documents.terms, documents.weights
    for row in range(first, last):
        begin, end = histories.starts[row], histories.starts[row + 1]
        for field in range(FIELD_COUNT):
            sums[field, 3] = sums[field, 4] = 1e-12
        for entry in range(begin, end):
            document = histories.documents[entry]
            for at in range(term_starts[document], term_starts[document + 1]):
                term, weight, recent = terms[at], weights[at], weights[at] * histories.recency[entry]
                # The squared lengths grow as the terms are added.
                sums[fields[term], 3] += (2 * profile[term, 0] + weight) * weight
                sums[fields[term], 4] += (2 * profile[term, 1] + recent) * recent
                profile[term, 0] += weight
                profile[term, 1] += recent
                profile[term, 2] += 1 / ((end - begin + 1) * profile[term, 3])
        for field in range(FIELD_COUNT):
            sums[field, 3], sums[field, 4] = sums[field, 3] ** -0.5, sums[field, 4] ** -0.5
        for entry in range(starts[row], starts[row + 1]):
            for field in range(FIELD_COUNT):
                sums[field, 0] = sums[field, 1] = sums[field, 2] = 0
            for spot in range(np.uint64(term_starts[places[entry]]), np.uint64(term_starts[places[entry] + 1])):
                own = np.uint32(terms[spot])
                sums[fields[own], 0] += weights[spot] * profile[own, 0]
                sums[fields[own], 1] += weights[spot] * profile[own, 1]
                sums[fields[own], 2] = max(sums[fields[own], 2], profile[own, 2])
            signals = out[entry - starts[first], column:]
            for field in range(FIELD_COUNT):
                signals[3 * field] = sums[field, 0] * sums[field, 3]
                signals[3 * field + 1] = sums[field, 1] * sums[field, 4]
                signals[3 * field + 2] = np.log(np.float32(1) + sums[field, 2]) if sums[field, 2] else 0
        for document in histories.documents[begin:end]:
            for term in terms[term_starts[document] : term_starts[document + 1]]:
                profile[term, 0] = profile[term, 1] = profile[term, 2] = 0


@compiled
def _match_vectors(
    out: Array, column: int, first: int, last: int, starts: Array, places: Array,
    histories: Histories, vectors: Array, appeal: Array,
) -> None:  # fmt: skip
    """By one matrix product for each user."""
    queries = np.empty((2 + COMPARED_ONE_BY_ONE, vectors.shape[1]), np.float32)
    keys = np.empty((np.diff(starts[first : last + 1]).max(), vectors.shape[1]), np.float32)
    for row in range(first, last):
        own = histories.documents[histories.starts[row] : histories.starts[row + 1]][:COMPARED_ONE_BY_ONE]
        candidates = places[starts[row] : starts[row + 1]]
        queries[0], queries[1] = histories.mean[row], histories.recent_mean[row]
        _gather(queries[2:], vectors, own)
        _gather(keys, vectors, candidates)
        products = queries[: 2 + len(own)] @ keys[: len(candidates)].T
        best = np.zeros(len(candidates), np.float32)
        for other in range(2, len(products)):
            for entry in range(len(best)):
                best[entry] = max(best[entry], products[other, entry])
        for entry in range(len(best)):
            line = starts[row] - starts[first] + entry
            out[line, column], out[line, column + 1] = products[0, entry], products[1, entry]
            out[line, column + 2], out[line, column + 3] = best[entry], histories.focus[row] * products[0, entry]
            out[line, column + 4], out[line, column + 5] = histories.focus[row], appeal[candidates[entry]]


@compiled_unordered
def _gather(out: Array, vectors: Array, rows: Array) -> None:
    for line in range(len(rows)):
        prefetch_row(vectors, rows, line)
        row = rows[line]
        for column in range(out.shape[1]):
            out[line, column] = vectors[row, column]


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
