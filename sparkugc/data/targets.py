"""The rules that name users: who gets a list, their own smoothing, and the creators whom they have blocked."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.assembly import digest
from sparkugc.data.dataset import Dataset
from sparkugc.data.log import Partition
from sparkugc.data.rules import Rules
from sparkugc.data.samples import sampled
from sparkugc.engine.blocks import Array, Arrays, Block, message, of_kind, read_message, select_rows
from sparkugc.engine.ids import factorize, places_among
from sparkugc.engine.serialization import from_column
from sparkugc.engine.sparse import Ragged


def with_named_targets(dataset: Dataset, rules: Rules, preferences: DataFrame | None, settings: Settings) -> Dataset:
    tables = {} if preferences is None else {"preferences": preferences}
    if is_limited := "target_users" in rules.tables:
        tables["named"] = rules.without("excluded_users", rules.tables["target_users"]).where(
            sampled(settings, "user_id")
        )
    if "blocked_creators" in rules.tables:
        creators = dataset.per_user(
            dataset.users.select(F.col("user_id").alias("creator_id"), F.col("user").alias("creator"))
        )
        tables["blocked"] = rules.tables["blocked_creators"].join(creators, "creator_id").select("user_id", "creator")
    if not tables:
        return dataset
    log, addressed = dataset.log, [dataset.addressed(frame, "user", kind) for kind, frame in tables.items()]
    step = partial(_choose, is_limited, not settings.recommend.active_days)
    targets = log.keep("targets", step, log.only("targets", "users"), *addressed)
    counts, digests = zip(*map(read_message, of_kind(targets.reports, "targets")), strict=True)
    return replace(
        dataset, log=log.replacing("targets", targets, target_count=sum(counts)), digest=[*dataset.digest, *digests]
    )


def select_targets(targets: Arrays, rows: Array) -> Arrays:
    targets = dict(targets)
    blocked = Ragged(targets.pop("blocked_starts"), {"blocked": targets.pop("blocked")}).take(rows)
    return select_rows(targets, rows) | {"blocked_starts": blocked.starts} | blocked.columns


def _choose(is_limited: bool, admits_strangers: bool, partition: Partition) -> Iterator[Block]:
    targets = {name: partition["targets"][name] for name in ("user", "user_id")}
    none = targets["user_id"][:0]

    def rows_of(kind: str, **empty: np.ndarray) -> Arrays:
        found = partition[kind] if partition.received(kind) else {"user_id": none} | empty
        return {
            name: column if name == "user_id" or isinstance(column, np.ndarray) else from_column(column)
            for name, column in found.items()
        }

    def places(ids: pa.Array) -> np.ndarray:
        return places_among(ids, targets["user_id"])

    if is_limited:
        named = rows_of("named")["user_id"]
        targets = select_rows(targets, from_column(pc.is_in(targets["user_id"], named)))
        # They share one index, so that naming someone whom the log has never seen leaves the model as it is.
        strangers = (
            pc.filter(named, pc.invert(pc.is_in(named, partition["users"]["user_id"]))) if admits_strangers else none
        )
        ids, (of_known, _) = factorize(targets["user_id"], strangers)
        user = np.full(len(ids), partition.log.users.count, np.int32)
        user[of_known] = targets["user"]
        targets = {"user": user, "user_id": ids}

    count, preferences = len(targets["user"]), rows_of("preferences", smoothing=np.empty(0))
    smoothing = np.full(count + 1, np.nan)
    smoothing[places(preferences["user_id"])] = preferences["smoothing"]
    blocks = rows_of("blocked", creator=np.empty(0, np.int32))
    row = places(blocks["user_id"])
    blocked = Ragged.sorted_from(row[row >= 0], count, {"creator": blocks["creator"][row >= 0]}, "creator")
    targets |= {"smoothing": smoothing[:-1], "blocked_starts": blocked.starts, "blocked": blocked.columns["creator"]}
    yield partition.block("targets", targets)
    yield message("targets", [count, digest(targets)], partition.number)
