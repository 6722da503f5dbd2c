"""The error of sim(u) and co-occurrence where they are counted against a sample of the users, without Spark."""

from unittest.mock import patch

import numpy as np

from benchmarks.memory_log import indexed, table
from sparkugc.config.loading import parse_settings
from sparkugc.engine.sparse import find_unsorted
from sparkugc.features.cache import Features
from sparkugc.models.registry import recommender_for

SHARES = (0.5, 0.18)
# The counts from which on a pair of items is judged. Below the first, most pairs are chance.
COMMON = (5, 20)


def main(site, options):
    given, settings = site.indexed, parse_settings({})
    user, item = np.divmod(np.unique(given.user.astype(np.int64) * len(given.creator) + given.item), len(given.creator))
    log = indexed(user, item, given.creator, len(given.user_ids), partitions=8)
    counting = recommender_for("blend").counting(settings, log.items.count)

    def counted(share):
        with patch("sparkugc.features.sample.MOST_SAMPLED_PAIRS", share * log.pair_count):
            features = Features(log, settings)
            pairs = table(features.cooccurrence(counting), "cooccurrence")
            keys = pairs["item"].astype(np.int64) << 32 | pairs["given_item"]
            return table(features.role_similarity, "role_similarity"), keys, pairs["users"]

    exact, keys, users = counted(1)
    has_audience = exact["audience"] > 0
    for share in SHARES:
        sampled, sampled_keys, sampled_users = counted(share)
        errors = {name: np.abs(sampled[name] - exact[name])[has_audience].mean() for name in ("h1", "h2")}
        told = (f"{name} {exact[name][has_audience].mean():.4f}, off by {error:.4f}" for name, error in errors.items())
        print(f"{share:.0%} of the users: mean", "; ".join(told))
        for least in COMMON:
            place, truth = find_unsorted(sampled_keys, keys[users >= least]), users[users >= least]
            error = np.median(np.abs(sampled_users[place] / truth - 1)[place >= 0])
            print(f"  of the pairs with {least} users or more, {np.mean(place >= 0):.0%} are kept, off by {error:.0%}")
