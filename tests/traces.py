"""A user who is to be erased, and finding what is left of their ids in a folder."""

import gzip
import zlib

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from logs import Log, forum

GONE = "a-user-<&>"


def named_log():
    """The user and their posts have the lowest ids, which a file's statistics then hold."""
    log = forum(users=30, days=8, posts_a_day=8, events_a_day=70)
    author = log.items[log.items.created_at.between("2023-12-29", "2023-12-30")].creator_id.mode()[0]
    users = {number: GONE if number == author else f"user-{number:02}" for number in range(30)}
    items = {item: f"{'a-post' if by == author else 'post'}-{item:03}" for item, by in log.items.creator_id.items()}
    events = log.events.assign(user_id=log.events.user_id.map(users), item_id=log.events.item_id.map(items))
    return Log(
        events, log.items.assign(item_id=log.items.item_id.map(items), creator_id=log.items.creator_id.map(users))
    )


def erased(folder, user=GONE, *others):
    pd.DataFrame({"user_id": [user, *others]}).to_parquet(folder / "erased.parquet")
    return {"input__erased_users__path": folder / "erased.parquet"}


def delete_from_input(log, folder):
    """As a site does before it thinks of the recommender."""
    items, events = log.items[log.items.creator_id != GONE], log.events[log.events.user_id != GONE]
    items.to_parquet(folder / "items.parquet")
    events[events.item_id.isin(items.item_id)].to_parquet(folder / "events.parquet")


def traces(folder, ids):
    """The files that hold one of these ids: in their bytes, in any value of a row, or in a compressed part."""
    wanted = [each.encode() for each in ids]
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [
        path for path in files if any(each in content for content in _contents(path.read_bytes()) for each in wanted)
    ]


def _contents(raw):
    yield raw
    if raw.startswith(b"PAR1"):
        file = pq.ParquetFile(pa.BufferReader(raw))
        yield repr(file.read().to_pylist()).encode()
        # A column's dictionary may hold a value that no row uses.
        texts = [each.name for each in file.schema_arrow if pa.types.is_string(each.type)]
        for column in pq.ParquetFile(pa.BufferReader(raw), read_dictionary=texts).read(texts).columns:
            yield repr([chunk.dictionary.to_pylist() for chunk in column.chunks]).encode()
    elif raw.startswith(b"\x1f\x8b"):
        yield gzip.decompress(raw)
    elif raw.startswith(b"Obj\x01"):
        # Avro, as Iceberg's manifests are. The file's last 16 bytes precede each block, and so do two numbers.
        for block in raw.split(raw[-16:])[1:-1]:
            ends = [place for place, byte in enumerate(block[:20]) if byte < 128]
            yield zlib.decompress(block[ends[1] + 1 :], -15)
