"""Seeded logs for the tests. Nothing here needs Spark."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass
class Log:
    events: pd.DataFrame  # user_id, item_id
    items: pd.DataFrame  # item_id, creator_id

    def frames(self, spark):
        return frame(spark, self.events), frame(spark, self.items)

    def write(self, folder, settings=""):
        """The two tables and a configuration that reads them."""
        self.events.to_parquet(folder / "events.parquet")
        self.items.to_parquet(folder / "items.parquet")
        conf = folder / "conf.toml"
        conf.write_text(
            f"{settings}\n[input.interactions]\npath = '{folder}/events.parquet'\n"
            f"[input.items]\npath = '{folder}/items.parquet'\n[output]\npath = '{folder}/out'\n"
        )
        return conf


def frame(spark, table):
    """Through Arrow, which spares every later job a Python worker."""
    spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
    return spark.createDataFrame(table)


def random_log(seed, users=30, items=40, events=300):
    """With repeats, authors on their own items, creators who never consume, and items that are
    unlisted, unconsumed or without a creator."""
    rng = np.random.default_rng(seed)
    appeal = rng.pareto(1.5, items) + 0.05
    appeal[-3:] = 0
    log = {
        "user_id": [f"u{user}" for user in rng.integers(users, size=events)],
        "item_id": [f"i{item}" for item in rng.choice(items, events, p=appeal / appeal.sum())],
    }
    creators = [f"u{user}" if rng.random() < 0.9 else None for user in rng.integers(users // 2, users + 3, size=items)]
    catalogue = pd.DataFrame({"item_id": [f"i{item}" for item in range(items)], "creator_id": creators})
    return Log(pd.DataFrame(log), catalogue.iloc[2:])


@dataclass
class Planted:
    """User u and item i share a taste when u % TASTES == i % TASTES."""

    TASTES = 6
    user: np.ndarray
    item: np.ndarray
    creator: np.ndarray  # of each item
    users: int

    def log(self):
        events = pd.DataFrame({"user_id": self.user, "item_id": self.item})
        return Log(events, pd.DataFrame({"item_id": np.arange(len(self.creator)), "creator_id": self.creator}))


def planted(seed=0, users=240, items=480, per_user=25):
    rng = np.random.default_rng(seed)
    creator = rng.integers(users // Planted.TASTES, size=items) * Planted.TASTES + np.arange(items) % Planted.TASTES
    user = np.repeat(np.arange(users), per_user)
    taste = np.where(rng.random(len(user)) < 0.9, user, rng.integers(users, size=len(user))) % Planted.TASTES
    item = rng.integers(items // Planted.TASTES, size=len(user)) * Planted.TASTES + taste
    user, item = np.unique(np.stack([user, item])[:, user != creator[item]], axis=1)
    return Planted(user, item, creator, users)


def forum(seed=0, users=240, days=24, posts_a_day=24, events_a_day=240, noise=False):
    """Ends as 2024 begins. A post lives for about half a day, among the users of its taste. With `noise`,
    anyone consumes any of the first day's posts at any time."""
    rng = np.random.default_rng(seed)
    posts, events = days * posts_a_day, days * events_a_day
    born = np.full(posts, -1.0) if noise else rng.uniform(0, days, posts)
    creator = rng.integers(users // Planted.TASTES, size=posts) * Planted.TASTES + np.arange(posts) % Planted.TASTES
    item = rng.integers(posts, size=events)
    user = rng.integers(users // Planted.TASTES, size=events) * Planted.TASTES + item % Planted.TASTES
    time = born[item] + rng.exponential(0.7, events)
    if noise:
        user, time = rng.integers(users, size=events), rng.uniform(0, days, events)

    def times(offsets):
        return (pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(offsets - days, "D")).as_unit("us")

    return Log(
        pd.DataFrame({"user_id": user, "item_id": item, "timestamp": times(time)}),
        pd.DataFrame({"item_id": np.arange(posts), "creator_id": creator, "created_at": times(born)}),
    )
