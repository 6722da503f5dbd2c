"""A generated site, as users have them: daily folders, text ids, long tails, planted tastes, and items that fade."""

import os
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.generate import BY_CREATOR, BY_TOPIC, FOLLOWED, TASTES_PER_USER, TOPICS, Groups, text_ids
from benchmarks.site import NEXT_NIGHT

DAYS, LAST_NIGHT = 180, date(2024, 6, 29)
# Each shape's events in that many days, and its days. The users follow the first, so `site-long` has those of `site`.
SHAPES = {
    "site-tiny": (16_000, DAYS),
    "site-small": (1_000_000, DAYS),
    "site": (10_000_000, DAYS),
    "site10": (100_000_000, DAYS),
    "site-long": (10_000_000, 10 * DAYS),
}
CONTENT_COLUMNS, MOST_DESCRIBED = ("category", "tags", "embedding"), 1_000_000
EVENTS_PER_USER, EVENTS_PER_ITEM = 50, 20
CREATING = 0.4


@dataclass(frozen=True)
class World:
    """Items are numbered in the order of their birth, in days from the first."""

    born: np.ndarray
    creator: np.ndarray
    topic: np.ndarray
    appeal: np.ndarray
    everyone: Groups
    fans: Groups  # of each topic, once for each of a user's tastes
    followers: Groups  # of each creator, once for each whom a user follows

    @classmethod
    def drawn(cls, events, days, rng):
        users, items = events // EVENTS_PER_USER, events // EVENTS_PER_ITEM * days // DAYS
        sizes = 1 / np.arange(3, TOPICS + 3)
        tastes = rng.choice(TOPICS, (users, TASTES_PER_USER), p=sizes / sizes.sum())
        productivity = rng.lognormal(sigma=1.2, size=users) * (rng.random(users) < CREATING)
        creator = rng.choice(users, items, p=productivity / productivity.sum())
        subject = np.where(rng.random(users) < 0.7, tastes[:, 0], rng.permutation(tastes[:, 0]))
        topic = np.where(rng.random(items) < 0.8, subject[creator], rng.permutation(subject[creator]))
        appeal = rng.lognormal(sigma=1.2, size=items) * rng.lognormal(sigma=0.6, size=users)[creator]
        followed = creator[Groups(topic, appeal, TOPICS).draw(np.tile(tastes, 2)[:, :FOLLOWED].ravel(), rng)]
        activity = 0.3 + rng.lognormal(sigma=1.1, size=users)
        return cls(
            np.sort(rng.uniform(0, days, items)),
            creator,
            topic,
            appeal,
            Groups(np.zeros(users, int), activity),
            Groups(tastes.ravel(), np.outer(activity, 0.5 ** np.arange(TASTES_PER_USER)).ravel(), TOPICS),
            Groups(followed, np.repeat(activity, FOLLOWED), users),
        )

    def content(self, seed):
        """A category, three tags and 64 numbers for each item, all of which tell a part of its topic."""
        rng, count = np.random.default_rng([seed, 1]), len(self.topic)
        tags = np.where(
            rng.random((count, 3)) < 0.5, 5 * self.topic[:, None], rng.integers(5 * TOPICS, size=(count, 3))
        )
        tags = text_ids("t", (tags + rng.integers(5, size=tags.shape)).ravel())
        vectors = rng.normal(size=(TOPICS, 64))[self.topic] + 2 * rng.normal(size=(count, 64))
        lists = (
            pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * width, values)
            for width, values in ((3, tags), (64, np.float32(vectors.ravel())))
        )
        return text_ids("c", self.topic % 20), *lists

    def day(self, number, count, rng):
        """User, item and time of the day's events. An item's appeal falls as (1 + age in days)^-1.5."""
        born = self.born[: np.searchsorted(self.born, number + 1)]
        # The integral of that curve, from each end of the day to infinity, but for a factor.
        early, late = ((1 + np.maximum(end - born, 0)) ** -0.5 for end in (number, number + 1))
        chances = self.appeal[: len(born)] * (early - late)
        item = rng.choice(len(born), count, p=chances / chances.sum())
        time = born[item] + rng.uniform(late[item], early[item]) ** -2 - 1

        way, user = rng.random(count), self.everyone.draw(np.zeros(count, int), rng)
        by_creator = (way > 1 - BY_CREATOR) & self.followers.holds(self.creator[item])
        by_topic = (way < BY_TOPIC) & self.fans.holds(self.topic[item])
        user[by_topic] = self.fans.draw(self.topic[item[by_topic]], rng) // TASTES_PER_USER
        user[by_creator] = self.followers.draw(self.creator[item[by_creator]], rng) // FOLLOWED
        order = np.argsort(time)
        return user[order], item[order], time[order]


def write(shape, seed, folder):
    """The site on the night after its last day, and in a subfolder on the next night.

    Each has train.parquet, items.parquet, date.txt and test.parquet: the first events of that date, of known users on
    others' items that exist as it begins. Unless it is very large, described.parquet has the items with content.
    """
    (events, days), rng = shape, np.random.default_rng(seed)
    nights, first_day = {days: folder, days + 1: folder / NEXT_NIGHT}, LAST_NIGHT - timedelta(days=days)
    world, store = World.drawn(events, days + 2, rng), partial(_write_table, first_day)
    item_count, seen = len(world.born), []
    for number in range(days + 2):
        user, item, time = world.day(number, events // DAYS, rng)
        day, pairs = first_day + timedelta(days=number), user * item_count + item
        if night := nights.get(number):
            listed, earlier = np.flatnonzero(world.born < number), np.concatenate(seen)
            is_known = np.isin(user, earlier // item_count, kind="table") & (item < len(listed))
            tested = np.setdiff1d(pairs[is_known & (user != world.creator[item])], earlier)
            store(night / "test.parquet", user_id=tested // item_count, item_id=tested % item_count)
            store(
                night / "items.parquet", item_id=listed, creator_id=world.creator[listed], created_at=world.born[listed]
            )
            if item_count <= MOST_DESCRIBED:
                items = pq.read_table(night / "items.parquet")
                for name, column in zip(CONTENT_COLUMNS, world.content(seed), strict=True):
                    items = items.append_column(name, column[: len(listed)])
                pq.write_table(items, night / "described.parquet", row_group_size=2**16)
            (night / "date.txt").write_text(str(day))
        files = [night / f"train.parquet/day={day}/events.parquet" for cut, night in nights.items() if number < cut]
        if files:
            store(files[0], user_id=user, item_id=item, timestamp=time)
        for file in files[1:]:
            file.parent.mkdir(parents=True)
            os.link(files[0], file)
        seen.append(pairs)


def _write_table(first_day, file, **columns):
    def stored(name, values):
        if name.endswith("_id"):
            return text_ids("i" if name == "item_id" else "u", values)
        return np.datetime64(first_day, "us") + (values * 86_400e6).astype(np.int64)

    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({name: stored(name, values) for name, values in columns.items()}), file)
