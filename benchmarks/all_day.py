"""The blend's lists through consecutive days of a real log, in one process without Spark: a night, and then refreshes.

python -m benchmarks.all_day FOLDER --first 2021-11-09 --days 7 [--content FILE [--model NAME]] [--seed 0]

FOLDER has interactions.parquet and items.parquet, and FILE has item_id, category, tags and title. It prints nDCG@10
under the protocols next_day and all_day, over all days' lists together. Only the first night is cold.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.memory_log import indexed, table
from benchmarks.site import GAINS
from sparkugc.config.loading import parse_settings
from sparkugc.data.log import MICROS_A_DAY, IndexedLog, Partition
from sparkugc.data.tokens import label_tokens, word_tokens
from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import InMemory
from sparkugc.engine.sparse import find
from sparkugc.features.cache import Features, Given
from sparkugc.features.text_vectors import TextModel
from sparkugc.models.registry import recommender_for
from sparkugc.retrieval.scan import ListOptions, UserBatch, rank_users

BLEND = recommender_for("blend")


@dataclass
class Moment:
    """The log so far, and the site's number for each of its users and items."""

    log: IndexedLog
    user: np.ndarray
    item: np.ndarray


class Forum:
    """Users and items are numbered in the order of their ids, and times are in days."""

    def __init__(self, events, items):
        def days(times):
            return times.values.astype("datetime64[us]").astype(np.int64) / MICROS_A_DAY

        items = items.sort_values("item_id")
        self.item_ids, user_ids = (
            pd.Index(items.item_id),
            pd.Index(sorted({*events.user_id, *items.creator_id.dropna()})),
        )
        self.creator, self.created = user_ids.get_indexer(items.creator_id), days(items.created_at)
        events = events.sort_values("timestamp").drop_duplicates(["user_id", "item_id"])
        numbers = {"user": user_ids.get_indexer(events.user_id), "item": self.item_ids.get_indexer(events.item_id)}
        events = pd.DataFrame(numbers | {"time": days(events.timestamp)})
        self.first_event = events.groupby("user").time.min()
        self.pairs, self.content = events[self.creator[events.item] != events.user], None
        self.born = self.created.copy()
        np.minimum.at(self.born, self.pairs.item, self.pairs.time)

    def describe(self, content, vectors):
        """`vectors` has a row for each of the content's."""
        rows = pd.Index(content.item_id).get_indexer(self.item_ids)
        content, labels = content.iloc[rows], pa.list_(pa.string())
        tokens = (
            label_tokens(
                "category", pa.array([[None if pd.isna(name) else name] for name in content.category], labels)
            ),
            label_tokens("tags", pa.array([None if tags is None else list(tags) for tags in content.tags], labels)),
            word_tokens(pa.array(content.title.tolist(), pa.string(), from_pandas=True)),
        )
        self.content = {"tokens": np.hstack(tokens), "embedding": vectors[rows]}

    def at(self, now):
        pairs, items = self.pairs[self.pairs.time < now], np.flatnonzero(self.born < now)
        users = np.setdiff1d(np.append(pairs.user, self.creator[items]), -1)
        numbered = find(users, pairs.user.values), find(items, pairs.item.values), find(users, self.creator[items])
        log = indexed(*numbered, len(users), age=now - pairs.time.values, born=now - self.born[items])
        log = replace(log, cut=round(now * MICROS_A_DAY))
        if self.content:
            rows = InMemory.holding(
                [Block(0, "content", 0, {name: each[items] for name, each in self.content.items()})]
            )
            log = log.replacing("content", rows, has_content=True, embedding_width=self.content["embedding"].shape[1])
        return Moment(log, users, items)


def moved(model, then, now, kinds):
    """These tables of the model, under a later moment's numbers."""
    blocks = []
    for block in InMemory.listed(model.blocks.only(*kinds)):
        axes = {name: name.removeprefix("given_") for name in block.arrays.keys() & {"user", "item", "given_item"}}
        indices = {name: find(getattr(now, axis), getattr(then, axis)[block[name]]) for name, axis in axes.items()}
        blocks += [replace(block, arrays=block.arrays | indices), Block(0, f"{block.kind}_index", 0, indices)]
    return replace(model, blocks=InMemory.holding(blocks))


def gains(events, moment, features, model, settings):
    """Of each event, in its user's top 10, or for an unknown user in the fallback's."""
    ranker, places = BLEND.ranker(model, features, settings), find(moment.user, events.user.values)
    partition, found = Partition(moment.log, 0, InMemory.listed(ranker.inputs(moment.log))), {}
    for batch in ranker.ranking.batches(10, UserBatch.of(partition).take(np.setdiff1d(places, -1)), partition):
        listed = rank_users(ranker.ranking.scorer, ListOptions(10), batch, ranker.ranking.load_catalogue())
        pairs = zip(batch.users["user"][listed["row"]], moment.item[listed["item"]], strict=True)
        found |= zip(pairs, GAINS[listed["rank"] - 1], strict=True)
    fallback = moment.item[np.argsort(-table(features.trending, "fallback")["fallback"], kind="stable")[:10]]
    found |= {(-1, item): gain for item, gain in zip(fallback, GAINS, strict=False)}
    return events.assign(gain=[found.get(pair, 0) for pair in zip(places, events.item, strict=True)])


def replay(forum, first, days, periods, seed):
    """nDCG@10 by protocol. Each of the `periods`, in hours, is a multiple of the shortest."""
    settings, model, night, next_day, graded = parse_settings({"seed": seed}), None, None, [], []
    for day in pd.Timestamp(first).timestamp() // 86_400 + np.arange(days):
        before, night = night, forum.at(day)
        features = Features(night.log, settings)
        model = BLEND.fit(features, settings, model and moved(model, before, night, BLEND.starting_tables))
        axes = features.content.only("content_axes") if forum.content else None
        given = Given(half_life=model.figures["half_life"], content_axes=axes)
        today = forum.pairs[forum.pairs.time.between(day, day + 1, "left")]
        today = today.assign(day=day, hour=np.floor((today.time - day) * 24 + 1e-6))
        for hour in range(0, 24, min(periods)):
            due = [period for period in periods if not hour % period]
            if (events := today[today.hour.between(hour, hour + max(due) - 1)]).empty:
                continue
            now = forum.at(day + hour / 24)
            events = gains(
                events,
                now,
                Features(now.log, settings, given),
                moved(model, night, now, BLEND.ranking_tables),
                settings,
            )
            graded += [events[events.hour < hour + period].assign(period=period) for period in due]
            if not hour:
                known = events[(forum.first_event[events.user].values < day) & (forum.created[events.item] < day)]
                by_user = known.groupby("user").gain.agg(["sum", "size"])
                next_day.append(by_user["sum"] / np.cumsum(GAINS)[np.minimum(by_user["size"], 10) - 1])
    all_day = pd.concat(graded).groupby(["period", "user", "day"]).gain.mean().groupby("period").mean()
    return {"next day": pd.concat(next_day).mean()} | {f"every {hours} h": value for hours, value in all_day.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--first", required=True)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--hours", type=int, nargs="*", default=[6, 1], help="between refreshes")
    parser.add_argument("--without-kind", help="leave out the events of this kind, such as those that have only a date")
    parser.add_argument("--content", type=Path)
    parser.add_argument("--model", help="of sentence-transformers")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    events, items = (pd.read_parquet(options.folder / f"{name}.parquet") for name in ("interactions", "items"))
    forum = Forum(events[events.kind != options.without_kind] if options.without_kind else events, items)
    if options.content:
        content = pd.read_parquet(options.content)
        titles = content.title.fillna("").tolist()
        forum.describe(
            content, TextModel(options.model, "auto").embed(titles) if options.model else np.zeros((len(titles), 0))
        )
    for protocol, value in replay(forum, options.first, options.days, [24, *options.hours], options.seed).items():
        print(f"{protocol}: {value:.4f}")
