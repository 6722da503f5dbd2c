"""Export to Redis: a list of ids under a key for each user, which one transaction replaces whole.

The sorted set PREFIX:exported names every key that an export has written, with the number of the last one to do so.
It tells those keys from the site's own, and which of them this export has passed over, so that they must go.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
from redis import Redis as Client

from sparkugc.config.schema import Redis
from sparkugc.engine.blocks import Block, joined, message, of_kind, read_message
from sparkugc.engine.engine import Blocks
from sparkugc.engine.spark import SparkEngine, StoredTable
from sparkugc.engine.tasks import Batches
from sparkugc.errors import ExportError
from sparkugc.output.export.tasks import PATIENCE_SECONDS, in_one_line, password_for
from sparkugc.output.layout import LIST_TABLES
from sparkugc.output.ranks import list_starts

# For each table: its keys after the prefix, and the column that their lists hold.
KEYS = {
    "recommendations": ("user:{user_id}", "item_id"),
    "fallback": ("fallback", "item_id"),
    "similar_items": ("similar:{item_id}", "similar_item_id"),
    "recommended_creators": ("creators:{user_id}", "creator_id"),
    "feeds": ("feed:{feed}:user:{user_id}", "item_id"),
    "feed_fallback": ("feed:{feed}:fallback", "item_id"),
}
KEYS_DELETED_AT_ONCE = 1000


def check(chosen: Redis) -> None:
    with _connect(chosen.url, password_for(chosen)) as server:
        server.ping()


def export(engine: SparkEngine, chosen: Redis, tables: Mapping[str, StoredTable]) -> None:
    connect, registry = partial(_connect, chosen.url, password_for(chosen)), f"{chosen.prefix}:exported"
    with connect() as server:
        number = int(max((score for _, score in server.zrange(registry, -1, -1, withscores=True)), default=0)) + 1
    writer, outer = Writer(connect, chosen.prefix, registry, number), Blocks()
    for table, rows in tables.items():
        outer += engine.read(
            partial(writer.write_inner, table), rows.select(*LIST_TABLES[table], "rank", KEYS[table][1])
        )
    reports = engine.keep("redis", engine.run(writer.write_outer, 1, outer)).reports
    with connect() as server:
        while stale := server.zrangebyscore(registry, "-inf", number - 1, 0, KEYS_DELETED_AT_ONCE):
            server.pipeline().unlink(*stale).zrem(registry, *stale).execute()
    if foreign := [key for each in reports for key in read_message(each)]:
        raise ExportError(
            f"The key {foreign[0]!r} exists, and {registry} does not name it as an export's. All other lists were "
            "written. If the server has evicted that set, delete every key with the prefix, and choose a "
            "maxmemory-policy other than allkeys. If the key is the site's, choose another export.redis.prefix."
        )


def _connect(url: str, password: str | None) -> Any:
    return Client.from_url(url, password=password, socket_timeout=PATIENCE_SECONDS, socket_connect_timeout=10)


@dataclass(frozen=True)
class Writer:
    connect: Callable[[], Any]
    prefix: str
    registry: str
    number: int

    def write_inner(self, table: str, task: int, batches: Batches) -> Iterator[Block]:
        """A task's first and last list may go on in another task's files, so they are passed to `write_outer`."""
        keys, outer, held, foreign = LIST_TABLES[table], list[pa.Table](), None, list[str]()
        with in_one_line(), self.connect() as server:
            for batch in filter(len, batches):
                rows = pa.concat_tables([*([held] if held else []), pa.table(batch)])
                starts = np.flatnonzero(list_starts(rows, keys))
                if len(starts):
                    first = 0 if outer else starts[0]
                    outer = outer or [rows[:first]]
                    foreign = (foreign + self._write(server, table, rows[first : starts[-1]]))[:1]
                held = rows[starts[-1] :] if len(starts) else rows
        if held:
            rows = pa.concat_tables([*outer, held])
            yield Block(0, table, task, {name: rows[name].combine_chunks() for name in rows.column_names})
        yield message(table, foreign, task)

    def write_outer(self, partition: int, inbox: list[Block]) -> Iterator[Block]:
        foreign = []
        with in_one_line(), self.connect() as server:
            for table in {block.kind for block in inbox}:
                order = [(name, "ascending") for name in (*LIST_TABLES[table], "rank")]
                foreign += self._write(server, table, pa.table(joined(of_kind(inbox, table))).sort_by(order))
        yield message("outer", foreign[:1])

    def _write(self, server: Any, table: str, rows: pa.Table) -> list[str]:
        """The rows are whole lists. Gives the keys that it has left alone, since no export wrote them."""
        if not len(rows):
            return []
        starts = [0, *np.flatnonzero(list_starts(rows, LIST_TABLES[table])).tolist()]
        keys = [self._key(table, owner) for owner in rows.take(starts).to_pylist()]
        foreign, listed = (
            self._foreign(server, keys),
            rows[KEYS[table][1]].cast(pa.string()).cast(pa.binary()).to_pylist(),
        )
        transaction = server.pipeline()
        for key, (first, last) in zip(keys, pairwise([*starts, len(rows)]), strict=True):
            if key not in foreign:
                transaction.unlink(key).rpush(key, *listed[first:last])
        if own := set(keys) - foreign:
            transaction.zadd(self.registry, dict.fromkeys(own, self.number)).execute()
        return sorted(foreign)

    def _key(self, table: str, owner: dict[str, Any]) -> str:
        # Escaped, so that a colon in a feed's or a group's name cannot make one key of two.
        feed = (quote(owner[name], safe="") for name in ("feed", "feed_group") if owner.get(name) is not None)
        return f"{self.prefix}:{KEYS[table][0].format_map(owner | {'feed': ':'.join(feed)})}"

    def _foreign(self, server: Any, keys: list[str]) -> set[str]:
        unknown = [key for key, number in zip(keys, server.zmscore(self.registry, keys), strict=True) if number is None]
        if not unknown or not server.exists(*unknown):
            return set()
        # In one transaction, since another attempt of this task may be writing them.
        transaction = server.pipeline().zmscore(self.registry, unknown)
        for key in unknown:
            transaction.exists(key)
        numbers, *exist = transaction.execute()
        return {key for key, number, exists in zip(unknown, numbers, exist, strict=True) if exists and number is None}
