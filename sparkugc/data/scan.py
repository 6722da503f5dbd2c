"""The one pass over the input. Each chunk of rows is counted, and its ids are set apart for numbering."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkugc.data.log import MICROS_A_DAY
from sparkugc.data.reading.columns import MISSING_WORDS
from sparkugc.engine.blocks import DRIVER, Array, Block, message, report
from sparkugc.engine.serialization import from_column
from sparkugc.engine.tasks import Batches, chunked

# About two million events. The larger a chunk, the more often it repeats an id, which then moves only once.
CHUNK_BYTES = 96 * 2**20
SAMPLED_IDS, KINDS_NAMED = 32, 5


def scan_events(cut: int, is_untyped: bool, task: int, batches: Batches) -> Iterator[Block]:
    """The rows have user_id, item_id, time, fault and example, and weight and excluded where those can vary.

    With a condensed log they also have `repeats` and `carried`, and some lack one of the ids.
    """
    for home, (chunk, rows) in _chunks(task, batches):
        yield _count_faults(chunk, rows)
        rows = rows.filter(rows["fault"].is_null())
        if "carried" in rows.schema.names:
            carried = from_column(rows["carried"])
            yield report("carried", chunk, rows=carried.sum(), new_events=from_column(rows["repeats"])[~carried].sum())
            yield from _marked(cut, home, chunk, rows)
            rows = rows.filter(pc.and_(rows["user_id"].is_valid(), rows["item_id"].is_valid()))
        users = rows["user_id"].dictionary_encode()
        user = users.indices.to_numpy()
        if is_untyped:
            yield _count_words(chunk, users.dictionary, np.bincount(user))
        if "excluded" in rows.schema.names:
            is_kept = ~from_column(rows["excluded"])
            rows, user = rows.filter(is_kept), user[is_kept]
        items = rows["item_id"].dictionary_encode()
        item, count = items.indices.to_numpy(), len(items.dictionary)
        age = _ages(cut, rows["time"], np.inf)
        weight = from_column(rows["weight"]) if "weight" in rows.schema.names else np.ones(len(age), np.float32)
        repeats = from_column(rows["repeats"]) if "repeats" in rows.schema.names else np.ones(len(age), np.int32)
        yield Block(
            home, "events", chunk, {"user": user, "item": item, "age": age, "weight": weight, "repeats": repeats}
        )

        events = np.bincount(user, minlength=len(users.dictionary)).astype(np.int32)
        idle = np.full(len(events), np.inf)
        yield Block(home, "event_users", chunk, {"id": users.dictionary, "events": events, "idle": idle})
        earliest, latest = np.full(count, -np.inf), np.full(count, np.inf)
        np.maximum.at(earliest, item, age)
        np.minimum.at(latest, item, age if weight.all() else np.where(weight > 0, age, np.inf))
        summary = {
            "events": np.bincount(item, minlength=count).astype(np.int32),
            "earliest": earliest,
            "latest": latest,
        }
        summary["has_weight"] = np.bincount(item, weight, count) > 0
        yield Block(home, "event_items", chunk, {"id": items.dictionary} | summary)
        yield _sample(chunk, users.dictionary, items.dictionary)


def _marked(cut: int, home: int, chunk: int, rows: pa.RecordBatch) -> Iterator[Block]:
    """The users and items of a condensed log, which are numbered whether or not they have a pair in it."""
    users, items = (rows.filter(rows[other].is_null()) for other in ("item_id", "user_id"))
    users = users.filter(pc.invert(users["excluded"])) if "excluded" in rows.schema.names else users
    idle = np.where(from_column(users["weight"]) > 0, _ages(cut, users["time"], np.inf), np.inf)
    yield Block(
        home, "event_users", -1 - chunk, {"id": users["user_id"], "events": np.ones(len(idle), np.int32), "idle": idle}
    )
    summary = {"events": np.zeros(len(items), np.int32), "earliest": _ages(cut, items["time"], np.inf)}
    has_time = from_column(items["weight"]) > 0
    summary |= {"latest": np.where(has_time, summary["earliest"], np.inf), "has_weight": has_time}
    yield Block(home, "event_items", -1 - chunk, {"id": items["item_id"]} | summary)


def scan_items(cut: int, task: int, batches: Batches) -> Iterator[Block]:
    """The rows have item_id, creator_id, time (before the cut, or null), fault, example, digest and some marks."""
    for home, (chunk, rows) in _chunks(task, batches):
        yield _count_faults(chunk, rows)
        rows = rows.filter(rows["item_id"].is_valid())
        yield report("items", chunk, digest=from_column(rows["digest"]).sum())
        marks = {name: from_column(rows[name]) for name in ("created", "excluded", "sampled")}
        ids = {"id": rows["item_id"], "creator_id": rows["creator_id"]}
        yield Block(home, "listed_items", chunk, ids | marks | {"age": _ages(cut, rows["time"], np.nan)})


def scan_blocked_items(task: int, batches: Batches) -> Iterator[Block]:
    for home, (chunk, rows) in _chunks(task, batches):
        yield Block(home, "blocked_items", chunk, {"id": rows["item_id"]})


def _chunks(task: int, batches: Batches) -> Iterator[tuple[int, tuple[int, pa.RecordBatch]]]:
    """The partition that will go on with each chunk, and the chunk with its number."""
    return enumerate(chunked(task, batches, CHUNK_BYTES), task)


def _ages(cut: int, times: pa.Array, if_null: float) -> Array:
    ages = (cut - times.fill_null(0).to_numpy()) / MICROS_A_DAY
    return np.where(from_column(times.is_null()), if_null, ages) if times.null_count else ages


def _count_faults(chunk: int, rows: pa.RecordBatch) -> Block:
    faulty = pa.table(rows.select(["fault", "example"]).filter(rows["fault"].is_valid()))
    faults = faulty.group_by("fault", use_threads=False).aggregate([([], "count_all"), ("example", "min")])
    kinds = pc.value_counts(faulty.filter(pc.field("fault") == "unknown_kind")["example"]).to_pylist()
    found = {
        "rows": rows.num_rows,
        "later_files": pc.unique(faulty.filter(pc.field("fault") == "later")["example"]).drop_null().to_pylist(),
        "faults": {row["fault"]: (row["count_all"], row["example_min"]) for row in faults.to_pylist()},
        "kinds": sorted(((kind["values"], kind["counts"]) for kind in kinds), key=lambda kind: -kind[1])[:KINDS_NAMED],
    }
    return message("census", found, chunk)


def _count_words(chunk: int, ids: pa.Array, events: Array) -> Block:
    is_word = from_column(pc.is_in(ids, pa.array(MISSING_WORDS, ids.type)))
    has_digit = from_column(pc.match_substring_regex(ids, r"\d"))
    return report(
        "words", chunk, words=events[is_word].sum(), others=events[~is_word].sum(), with_digit=events[has_digit].sum()
    )


def _sample(chunk: int, users: pa.Array, items: pa.Array) -> Block:
    """From which the driver cuts the ids into ranges of about equal size."""
    drawn = {"user": users, "item": items}
    sample = {axis: ids.take(np.arange(0, len(ids), len(ids) // SAMPLED_IDS + 1)) for axis, ids in drawn.items()}
    return Block(DRIVER, "sample", chunk, sample)
