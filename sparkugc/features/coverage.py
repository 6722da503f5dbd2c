"""Coverage w(u): minus the KL divergence between the site's consumption and one user's."""

from collections.abc import Iterator, Mapping
from functools import partial
from math import log as ln

import numpy as np

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Array, Block, select_rows
from sparkugc.engine.engine import Blocks

# A sum of floats depends on their order, which would then decide ties at the panel's edge. These stay below 64.
FIXED_POINT = float(2**56)


def coverage(log: IndexedLog, popularity: Blocks) -> Blocks:
    """A user table of Σ p(d) ln(1 + 2 n_ud) - ln(|D| + 2 N_u) + entropy(p), for consumers."""
    terms = log.run(partial(_send_terms, popularity.figures["events"]), popularity.only("consumers", "consumption"))
    found = log.keep("sums", partial(_add_up, popularity.figures), terms)
    return found.with_figures(mean_coverage=found.totals("coverage")["sum"] / log.consumer_count)


def _send_terms(all_events: int, partition: Partition) -> Iterator[Block]:
    pairs = partition["consumers"] | partition["consumption"]
    share = np.bincount(pairs["place"], pairs["events"]) / all_events
    terms = (share[pairs["place"]] * np.log1p(2.0 * pairs["events"]) * FIXED_POINT).astype(np.int64)
    firsts = np.flatnonzero(np.diff(pairs["user"], prepend=-1))
    sums = {
        "overlap": np.add.reduceat(terms, firsts),
        "events": np.add.reduceat(pairs["events"], firsts, dtype=np.int64),
    }
    return partition.to_users("terms", {"user": pairs["user"][firsts]} | sums)


def _add_up(site: Mapping[str, float], partition: Partition) -> Iterator[Block]:
    terms = partition["terms"]

    def total(name: str) -> Array:
        sums = np.zeros(partition.size("user"), np.int64)
        np.add.at(sums, terms["user"] - partition.first("user"), terms[name])
        return sums

    entropy, events = ln(site["events"]) - site["events_log_events"] / site["events"], total("events")
    found = total("overlap") / FIXED_POINT - np.log(site["consumed_items"] + 2 * events) + entropy
    table = select_rows({"user": partition.indices("user"), "coverage": found}, events > 0)
    yield partition.block("coverage", table)
    yield partition.report("coverage", sum=table["coverage"].sum())
