"""Training as a program: from the log's partitions to the trainer's, through its rounds, and back."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from math import log2

from sparkugc.config.limits import MAX_PARTITIONS
from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Block, joined
from sparkugc.engine.engine import Blocks
from sparkugc.models.factors.equations import FactorModel
from sparkugc.models.factors.plan import CHEAP_PAIRS, STATE_TABLES, Plan
from sparkugc.models.factors.rounds import Training
from sparkugc.models.factors.seeding import seed_users
from sparkugc.models.factors.shard import build_shard, lay_out, request_rows
from sparkugc.models.factors.training_set import TrainingSet, send_pairs, to_owners

# Each further partition adds traffic and slows convergence a little, so one takes about this many.
PAIRS_PER_PARTITION = 1_600_000
# What training reads of the log.
TRAINING_KINDS = ("pairs", "items")
VECTOR_TABLES = ("user_vectors", "item_vectors")


def default_partitions(pairs: float) -> int:
    """From the data alone, so that a larger cluster gives the same model."""
    fewest = 2 if pairs > CHEAP_PAIRS else 1
    return min(2 ** round(log2(max(pairs / PAIRS_PER_PARTITION, fewest))), MAX_PARTITIONS)


def model_tables(model: FactorModel) -> list[str]:
    return [*VECTOR_TABLES, *(name for name, sides in STATE_TABLES.items() if any(map(model.has, sides)))]


def train(
    plan: Plan, chosen: TrainingSet, with_vectors: bool, log: IndexedLog, similarity: Blocks, start: Blocks
) -> Blocks:
    """The model's tables, with its `history`. A warm start takes the STATE_TABLES of an earlier training."""
    engine = log.engine
    pairs = log.run(partial(send_pairs, plan, chosen), log.only("pairs", "items"))
    requests = log.run(partial(_request_export, plan), log.only("items"), similarity)
    prepared = engine.keep("shards", engine.run(partial(_build_shard, plan), plan.partitions, pairs) + requests)
    plan, state = replace(plan, pairs=prepared.totals("shard")["pairs"]), Blocks()
    if start.sources:
        state = log.run(partial(_send_state, plan), start.only(*STATE_TABLES))
    elif plan.is_thrifty:
        state = seed_users(plan, chosen, log)
    training = Training(plan, engine, prepared, log.partitions, with_vectors)
    return training.fit(state).with_figures(history=asdict(training.history))


def _build_shard(plan: Plan, part: int, inbox: list[Block]) -> Iterator[Block]:
    return build_shard(plan, part, joined(inbox))


def _request_export(plan: Plan, partition: Partition) -> Iterator[Block]:
    """Asks the owners for the rows of this partition's users and items, and tells them each user's sim(u)."""
    layout = lay_out(partition.indices("user"), partition.indices("item"), partition["items"]["creator"], True)
    yield partition.block("layout", layout)
    yield from request_rows(plan, partition.number, "export", layout, {})
    for table in partition.received("role_similarity"):
        yield from to_owners(plan, partition, "similarity", {"user": table["user"], "sim": table[plan.similarity]})


def _send_state(plan: Plan, partition: Partition) -> Iterator[Block]:
    for table in partition.inbox:
        rows = {"index": next(iter(table.arrays.values())), "state": table["state"]}
        yield from to_owners(plan, partition, table.kind, rows)
