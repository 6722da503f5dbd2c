"""A generated site, as users have them: daily folders, text ids, long tails, planted tastes, and items that fade."""

import os
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.generate import BY_CREATOR, BY_TOPIC, FOLLOWED, TASTES_PER_USER, TOPICS, Groups, text_ids
from benchmarks.site import NEXT_NIGHT

# Each shape's events.
SHAPES = {"site-tiny": 16_000, "site-small": 1_000_000, "site": 10_000_000, "site10": 100_000_000}
DAYS, FIRST_DAY = 180, date(2024, 1, 1)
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


def write(events, seed, folder):
    """The site on the night after its last day, and in a subfolder on the next night.

    Each has train.parquet, items.parquet, date.txt and test.parquet: the first events of that date, of known users on
    others' items that exist as it begins.
    """
    rng, nights = np.random.default_rng(seed), {DAYS: folder, DAYS + 1: folder / NEXT_NIGHT}
    world = World.drawn(events, DAYS + 2, rng)
    item_count, seen = len(world.born), []
    for number in range(DAYS + 2):
        user, item, time = world.day(number, events // DAYS, rng)
        day, pairs = FIRST_DAY + timedelta(days=number), user * item_count + item
        if night := nights.get(number):
            listed, earlier = np.flatnonzero(world.born < number), np.concatenate(seen)
            is_known = np.isin(user, earlier // item_count, kind="table") & (item < len(listed))
            tested = np.setdiff1d(pairs[is_known & (user != world.creator[item])], earlier)
            _write(night / "test.parquet", user_id=tested // item_count, item_id=tested % item_count)
            _write(
                night / "items.parquet", item_id=listed, creator_id=world.creator[listed], created_at=world.born[listed]
            )
            (night / "date.txt").write_text(str(day))
        files = [night / f"train.parquet/day={day}/events.parquet" for cut, night in nights.items() if number < cut]
        if files:
            _write(files[0], user_id=user, item_id=item, timestamp=time)
        for file in files[1:]:
            file.parent.mkdir(parents=True)
            os.link(files[0], file)
        seen.append(pairs)


def _write(file, **columns):
    def stored(name, values):
        if name.endswith("_id"):
            return text_ids("i" if name == "item_id" else "u", values)
        return np.datetime64(FIRST_DAY, "us") + (values * 86_400e6).astype(np.int64)

    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({name: stored(name, values) for name, values in columns.items()}), file)
