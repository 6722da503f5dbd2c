"""The indexed log that every later stage reads."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from math import inf
from typing import Any

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from sparkugc.engine.exchange import Cluster

INDEX_COLUMNS = frozenset({"user", "item", "given_item", "similar_item"})
# Less work than this does not repay the start of a task.
FEWEST_PAIRS_PER_TASK = 50_000


@dataclass(frozen=True)
class Dataset:
    """Users and items are numbered from 0 in the order of their ids, so ties by index are ties by id.

    An `age` is in days before the cut. A pair's is that of its first event, and an item's that of its
    creation or first event. It is infinite where there is no time.
    """

    cluster: Cluster
    users: DataFrame  # user, user_id, smoothing (their own λ, or null): consumers and creators
    # item, item_id, creator (-1: none), creator_id, age, and three narrowing marks: listed (in the
    # items table), allowed (and not blocked), shown (and not too old)
    items: DataFrame
    pairs: DataFrame  # user, item, creator, events, weight, age, held_out: one row for each distinct pair
    readers: DataFrame  # the columns of `users`, for those who get a list. Strangers follow the known users.
    user_count: int
    item_count: int
    pair_count: int
    reader_limit: int  # above every reader's index
    mean_weight: float = 1.0
    cut: int | None = None  # in microseconds since 1970. None: the log has no times.
    # Whole days without any event or new item, just before the cut. Freshness is measured from their start.
    idle_days: int = 0
    last_event_age: float = inf
    items_are_undated: bool = False  # there is an items table, without times
    hidden: DataFrame | None = None  # user, item: consumed, but teaching nothing
    blocked_creators: DataFrame | None = None  # user, creator
    # What the input held, and the rows left out by cause.
    counts: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    unusual_accounts: Sequence[Row] = ()
    similarity_share: float = 1.0  # of the users, among whom sim(u) is counted

    @property
    def has_times(self) -> bool:
        return self.cut is not None

    @property
    def useful_tasks(self) -> int:
        """As many tasks as can run at once, or fewer for a small log."""
        return min(self.cluster.slots, 1 + self.pair_count // FEWEST_PAIRS_PER_TASK)

    @contextmanager
    def scoped(self) -> Iterator[Dataset]:
        """The same log. Whatever is computed from it in the block is freed when the block ends."""
        with closing(self.cluster.branch()) as cluster:
            yield replace(self, cluster=cluster)

    def digest(self) -> list[str]:
        """Differs whenever the log, as the run sees it, does."""
        hashes = (
            frame.select(F.xxhash64(F.lit(name), *frame.columns).alias("row")) for name, frame in self._frames().items()
        )
        # No table repeats a row, so none cancels another.
        total = reduce(DataFrame.union, hashes).agg(F.bit_xor("row")).collect()[0][0]
        return [str(total), *(frame.schema.simpleString() for frame in self._frames().values())]

    def moved_to(self, cluster: Cluster) -> Dataset:
        kept: dict[str, Any] = {name: cluster.keep(frame) for name, frame in self._frames().items()}
        return replace(self, cluster=cluster, **{"readers": kept["users"]} | kept)

    def _frames(self) -> dict[str, DataFrame]:
        frames = {name: value for name, value in vars(self).items() if isinstance(value, DataFrame)}
        return {name: frame for name, frame in frames.items() if name == "users" or frame is not self.users}

    def with_ids(self, frame: DataFrame) -> DataFrame:
        """Replace the index columns, such as `user` or `given_item`, by `user_id` or `given_item_id`."""
        columns = [f"{name}_id" if name in INDEX_COLUMNS else name for name in frame.columns]
        for name in sorted(INDEX_COLUMNS.intersection(frame.columns)):
            frame = frame.join(self._dictionary(name), name, "inner")
        return frame.select(*columns)

    def with_indices(self, frame: DataFrame) -> DataFrame:
        """The reverse of `with_ids`. Rows with an id that this log does not know are left out."""
        indices = {f"{name}_id": name for name in sorted(INDEX_COLUMNS) if f"{name}_id" in frame.columns}
        columns = [indices.get(name, name) for name in frame.columns]
        for key, name in indices.items():
            dictionary = self._dictionary(name)
            if frame.schema[key].dataType != dictionary.schema[key].dataType:
                as_text = F.col(key).cast("string")
                frame, dictionary = frame.withColumn(key, as_text), dictionary.withColumn(key, as_text)
            frame = frame.join(dictionary, key, "inner")
        return frame.select(*columns)

    def per_user(self, frame: DataFrame) -> DataFrame:
        """Mark a frame with at most one row per user as the smaller side of a join."""
        return self.cluster.lookup(frame, self.user_count)

    def per_item(self, frame: DataFrame) -> DataFrame:
        return self.cluster.lookup(frame, self.item_count)

    def _dictionary(self, name: str) -> DataFrame:
        if name == "user":
            return self.per_user(self.users.select("user", "user_id").toDF(name, f"{name}_id"))
        return self.per_item(self.items.select("item", "item_id").toDF(name, f"{name}_id"))
