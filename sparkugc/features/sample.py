"""The users against whom sim(u) and co-occurrence are counted. Their pairs go to every executor."""

from sparkugc.data.log import IndexedLog
from sparkugc.engine.blocks import Array
from sparkugc.engine.hashing import hash_fraction

# Half as many again as the larger of the ABCPRec paper's data sets has.
MOST_SAMPLED_PAIRS = 2**24


def sampled_share(log: IndexedLog) -> float:
    return min(MOST_SAMPLED_PAIRS / log.pair_count, 1)


def is_sampled(share: float, users: Array) -> Array:
    return hash_fraction("features", 0, users) < share
