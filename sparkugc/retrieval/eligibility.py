"""Whether an item may stand in a list. `is_eligible` decides that for every list, new or published earlier.

An item requires some *audiences*, each known by a key, and a list may hold it only if its owner has them all.
A feed's group is one more such key. Items whose first key is the same form a *section*, and a search for a list's
items goes through its owner's sections alone, so that it costs nothing for the items that they cannot see.
"""

from typing import NamedTuple

import numpy as np

from sparkugc.engine.blocks import NO_CREATOR, NOBODY, PUBLIC, Array, Arrays
from sparkugc.engine.compiled import compiled, compiled_leaf
from sparkugc.engine.sparse import Ragged, find, row_holds

# Who has created nothing, not even the items without a creator.
NO_OWNER = NO_CREATOR - 1


class Eligibility(NamedTuple):
    """A row for each list. The compressed rows are sorted."""

    users: Array
    history_starts: Array
    history: Array  # the items that the user has consumed or been shown too often
    blocked_starts: Array
    blocked: Array  # creators
    membership_starts: Array
    memberships: Array
    # A row for each item by its number, filled up with PUBLIC. On a site without audiences it has no columns.
    required: Array

    @classmethod
    def of(
        cls,
        users: Array,
        history: Ragged | None = None,
        blocked: Ragged | None = None,
        memberships: Ragged | None = None,
    ) -> "Eligibility":
        """With memberships, no item is eligible until `for_items` has said what it requires."""

        def compressed(rows: Ragged | None, name: str, kind: type) -> tuple[Array, Array]:
            if rows is None:
                return np.zeros(len(users) + 1, np.int64), np.empty(0, kind)
            return rows.starts, rows.columns[name]

        return cls(
            users,
            *compressed(history, "item", np.int32),
            *compressed(blocked, "creator", np.int32),
            *compressed(memberships, "audience", np.int64),
            np.empty((0, int(memberships is not None)), np.int64),
        )

    @classmethod
    def without_owners(cls, count: int, memberships: Ragged | None = None) -> "Eligibility":
        return cls.of(np.full(count, NO_OWNER, np.int32), memberships=memberships)

    def for_items(self, items: Arrays) -> "Eligibility":
        """From their `item` and `audiences`. No other item is then eligible."""
        if "audiences" not in items:
            return self
        required = np.full((items["item"].max(initial=-1) + 1, items["audiences"].shape[1]), NOBODY, np.int64)
        required[items["item"]] = items["audiences"]
        return self._replace(required=required)


@compiled_leaf
def is_eligible(rules: Eligibility, row: int, item: int, creator: int) -> bool:
    for column in range(rules.required.shape[1]):
        audience = rules.required[item, column] if item < len(rules.required) else NOBODY
        if audience != PUBLIC and not row_holds(rules.membership_starts, rules.memberships, row, audience):
            return False
    return (
        creator != rules.users[row]
        and not row_holds(rules.history_starts, rules.history, row, item)
        and not row_holds(rules.blocked_starts, rules.blocked, row, creator)
    )


@compiled
def are_eligible(rules: Eligibility, rows: Array, items: Array, creators: Array) -> Array:
    found = np.empty(len(rows), np.bool_)
    for entry in range(len(rows)):
        found[entry] = is_eligible(rules, rows[entry], items[entry], creators[entry])
    return found


def is_public(items: Arrays) -> Array:
    return ~items["audiences"].any(axis=1) if "audiences" in items else np.ones(len(items["item"]), bool)


def as_memberships(audiences: Array) -> Ragged:
    """Of someone who has just what each of these items requires."""
    keys = np.sort(audiences, axis=1)
    return Ragged(np.append(0, np.cumsum((keys > PUBLIC).sum(axis=1))), {"audience": keys[keys > PUBLIC]})


class Searches(NamedTuple):
    """For each of some lists, the stretches of the items' order that hold its sections."""

    starts: Array
    firsts: Array
    lasts: Array


def by_section(rules: Eligibility, rows: Array, items: Arrays, order: Array) -> tuple[Array, Searches]:
    """The items' places by section, and in this order within each, and where to search for each of these rows."""
    if "audiences" not in items:
        return order, Searches(np.arange(len(rows) + 1), np.zeros(len(rows), np.int64), np.full(len(rows), len(order)))
    order = order[np.argsort(items["audiences"][order, 0], kind="stable")]
    keys, firsts = np.unique(items["audiences"][order, 0], return_index=True)
    held = Ragged(rules.membership_starts, {"audience": rules.memberships}).take(rows)
    with_public = np.insert(held.columns["audience"], held.starts[:-1], PUBLIC)
    found = Ragged(held.starts + np.arange(len(rows) + 1), {"section": find(keys, with_public)})
    found = found.where(found.columns["section"] >= 0)
    section = found.columns["section"]
    return order, Searches(found.starts, firsts[section], np.append(firsts, len(order))[section + 1])
