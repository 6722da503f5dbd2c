"""The pool: the items that the blend can propose, with all that it needs of them. Its size is bounded.

It holds the most trending items, and the most trending of those that may be shown. Audiences and a feed's groups have
even shares of the latter, so that a small one has its place. A pool is built for one or several
moments at once. Users' partitions send it sums and never rows, so what moves is bounded for each partition.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sparkugc.config.schema import Settings
from sparkugc.data.log import IndexedLog, LogStep, Partition
from sparkugc.engine.blocks import Array, Arrays, Block, joined, select_rows
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.selection import choose_best, offer_values
from sparkugc.engine.sparse import find
from sparkugc.features.trending import USUAL_HALF_LIFE
from sparkugc.models.blend.older_history import older_columns
from sparkugc.models.blend.pool_content import describe_content, outside_content
from sparkugc.models.blend.signals import ITEM_SIGNALS, ItemCounts, add_creator_signals
from sparkugc.models.blend.sums import describe_creators, item_embeddings, mean_embeddings
from sparkugc.models.factors.equations import Abcprec
from sparkugc.models.factors.state_layout import parameters
from sparkugc.models.naive_bayes.model import Estimates, priors
from sparkugc.models.naive_bayes.scorer import neighbour_rows
from sparkugc.models.warm_start import days_since
from sparkugc.retrieval.catalogue import item_rows
from sparkugc.retrieval.scan import AUDIENCE_KINDS, ListOptions

# With times few items are alive. Without, even one with a few consumers may suit a user who knows its creator.
POOL_ITEMS_WITH_TIMES, POOL_ITEMS_WITHOUT = 2**16, 2**18
# What the component models of a pool hold.
COMPONENT_TABLES = ("user_state", "item_state", "cooccurrence", "item_totals", "coverage", "role_similarity")
# The columns that have one value for each moment.
BY_MOMENT = ("member", "exists", "log_trend", "signals", "embedding")
INDEX_COLUMNS = ("item", "creator", "shown", "member", "audiences")
# What one task makes for a log without times.
WHOLE_KINDS = ("least_squares", "user_neighbours")
SHARED_KINDS, USER_KINDS = (
    ("pool", "neighbours", "pool_content", *WHOLE_KINDS),
    ("user_model", "fans", "outside_content", "older_ties"),
)


@dataclass(frozen=True)
class PoolPlan:
    settings: Settings
    figures: Mapping[str, Any]  # of the component models
    moments: tuple[float, ...]  # in days before the cut, the earliest first
    # For a replay, to which no rule applies: the step that counts the neighbours of its items.
    count_neighbours: LogStep | None = None
    has_content: bool = False
    has_older_history: bool = False  # the log is a condensed one, and the components have what it lacks

    @property
    def is_replay(self) -> bool:
        return self.count_neighbours is not None

    def half_life(self, log: IndexedLog) -> float | None:
        return (self.figures["half_life"] or USUAL_HALF_LIFE) if log.has_times else None


def pool_size(log: IndexedLog) -> int:
    return POOL_ITEMS_WITH_TIMES if log.has_times else POOL_ITEMS_WITHOUT


def build_pool(plan: PoolPlan, log: IndexedLog, components: Blocks, features: Blocks) -> Blocks:
    """Blocks of SHARED_KINDS and USER_KINDS. `features` has the items' `consumption`, `fallback` and `content`."""
    engine, items = log.engine, log.only("items") + features.only("consumption")
    chosen = _choose(plan, log, items) if log.items.count > pool_size(log) else Blocks()
    of_items = components.only("item_state", "item_totals"), log.only("item_ids"), features.only("fallback", "content")
    of_users = log.run(
        partial(_describe_users, plan),
        log.only("users"),
        components.only("user_state", "coverage", "role_similarity", "older_history"),
    )
    rows = engine.keep("rows", log.run(partial(_describe_items, plan), items, chosen, *of_items) + of_users)

    index = engine.share(rows.only("index"))
    edges, rules = log.only("pairs", "works"), Blocks() if plan.is_replay else log.only(*AUDIENCE_KINDS)
    options = ListOptions.of(plan.settings.recommend)
    creators = log.run(
        partial(describe_creators, plan.moments, options, index),
        edges,
        rules,
        rows.only("creator_vectors", "user_model"),
        components.only("older_ties"),
    )
    embeddings = item_embeddings(plan.moments, index, log, edges + rows.only("user_model"))
    counts = components.only("cooccurrence")
    if plan.count_neighbours:
        counts = log.run(plan.count_neighbours, components.only("counted"), rows.only("index"))
    pool = log.run(partial(_assemble, plan, index), rows.only("rows", "estimates"), counts, creators, embeddings)
    if plan.has_content:
        pool += engine.run(log.adapted(partial(describe_content, plan.moments[0])), 1, rows.only("content_rows"))
        if log.items.count > pool_size(log) and not plan.has_older_history:
            pool += outside_content(plan.moments[0], index, log, features)
    pool = engine.keep("pool", pool)

    return (pool + rows.only("user_model")).with_figures(**rows.totals("pool"), **pool.totals("short"))


def pool_members(plan: PoolPlan, log: IndexedLog, features: Blocks, feeds: Sequence[Blocks]) -> Blocks:
    """The item table `kept`, without other columns. It reports their number, their pairs and the shown ones.

    `feeds` has each feed's `items`, whose pools count too.
    """
    kept, pairs = Blocks(), features.only("consumption")
    for number, items in enumerate([log.only("items"), *feeds]):
        chosen = _choose(plan, log, items + pairs)
        kept = log.keep(f"kept_{number}", _members, chosen, log.only("items"), pairs, kept)
    return kept


def _choose(plan: PoolPlan, log: IndexedLog, items: Blocks) -> Blocks:
    return log.engine.run(partial(choose_best, pool_size(log)), 1, log.run(partial(_offer_items, plan), items))


def _members(partition: Partition) -> Iterator[Block]:
    is_member = partition["chosen"]["chosen"].any(axis=1) | partition.look_up("kept", "item")["known"]
    yield partition.block("kept", {"item": partition.indices("item")[is_member]})
    pairs = is_member[partition["consumption"]["place"]].sum()
    yield partition.report(
        "kept", items=is_member.sum(), pairs=pairs, shown=partition["items"]["shown"][is_member].sum()
    )


def _counts(plan: PoolPlan, partition: Partition, scale: Array | float = 1) -> list[ItemCounts]:
    created, half_life = partition.log.known_ages(partition["items"]["age"]), plan.half_life(partition.log)
    return [ItemCounts(partition["consumption"], created, now, half_life, scale) for now in plan.moments]


def _offer_items(plan: PoolPlan, partition: Partition) -> Iterator[Block]:
    shown = partition["items"]["listed" if plan.is_replay else "shown"]
    columns = (
        np.where(counts.exists & among, counts.log_trend, -np.inf)
        for counts in _counts(plan, partition)
        for among in (True, shown)
    )
    values = np.column_stack(list(columns)).astype(np.float32)
    yield offer_values(partition.number, values, partition["items"].get("audiences"), shared=slice(1, None, 2))


def _describe_items(plan: PoolPlan, partition: Partition) -> Iterator[Block]:
    items, rows = partition["items"], item_rows(partition)
    counts = _counts(plan, partition, items.get("scale", 1))
    member = np.ones((len(rows["item"]), len(counts)), bool)
    for selection in partition.received("chosen"):
        member = selection["chosen"][:, ::2] | selection["chosen"][:, 1::2]
    exists, held = np.column_stack([each.exists for each in counts]), member.any(axis=1)
    rows |= {"shown": items["listed"]} if plan.is_replay else {}

    # In its examples, the reranker met the youngest items before the component models did. So it must meet them now:
    # through their creator alone.
    is_cold = items["age"] <= plan.moments[0] + (plan.figures.get("settling_days") or -np.inf)
    estimates = Estimates(plan.settings.naive_bayes, plan.figures).of_items(partition)
    estimates["p"][is_cold] = 0
    own = parameters(
        Abcprec(plan.figures["width"]), "item_state", partition.inbox, np.where(is_cold, -1, rows["item"])[held]
    )
    rows |= priors(estimates) | {"member": member, "exists": exists}
    rows |= {name: items[name] for name in ("age", "scale") if name in items}
    rows = select_rows(rows, held) | {
        "vector": own["g"].astype(np.float16),
        "bias": own["b"][:, 0],
        "log_trend": np.column_stack([each.log_trend[held] for each in counts]).astype(np.float32),
        "signals": np.stack([each.signals()[held] for each in counts], axis=1),
    }
    yield partition.block("rows", rows)
    yield partition.block("estimates", select_rows(estimates, held))
    yield partition.block("index", {name: rows[name] for name in INDEX_COLUMNS if name in rows})
    if plan.has_content:
        audience = {"audience": rows["signals"][:, 0, ITEM_SIGNALS.index("consumers")], "exists": rows["exists"][:, 0]}
        content = select_rows(partition["content"], held) | {"age": partition.log.known_ages(rows["age"])}
        yield partition.block("content_rows", content | audience, to=0)

    pairs, labels, in_pool = partition["consumption"], 0, 0
    for moment, now in enumerate(plan.moments):
        place = pairs["place"][(pairs["age"] <= now) & (pairs["age"] > now - 1)]
        place = place[exists[place, moment] & items["listed"][place]]
        labels, in_pool = labels + len(place), in_pool + int(member[place, moment].sum())
    yield partition.report("pool", labels=labels, labels_in_pool=in_pool, shown=rows["shown"].sum())


def _describe_users(plan: PoolPlan, partition: Partition) -> Iterator[Block]:
    users, similarity, mean = (
        partition.indices("user"),
        str(plan.settings.model.similarity),
        plan.figures["mean_coverage"],
    )
    vectors = parameters(Abcprec(plan.figures["width"]), "user_state", partition.inbox, users)
    sim = partition.look_up("role_similarity", "user", **{similarity: np.float32(0)})[similarity]
    coverage = partition.look_up("coverage", "user", coverage=float(mean))["coverage"] - mean
    model = {"user": users, "vector": vectors["c"].astype(np.float16), "role_similarity": sim}
    model["coverage"] = coverage.astype(np.float32)
    elapsed = days_since(plan.figures, partition.log) if plan.has_older_history else 0
    yield partition.block("user_model", model | older_columns(partition, elapsed))
    yield partition.block("creator_vectors", {"vector": vectors["v"].astype(np.float16)})


def _assemble(plan: PoolPlan, index: Shared, partition: Partition) -> Iterator[Block]:
    rows = dict(partition["rows"])
    rows["vector"], (works, audience) = rows["vector"].astype(np.float32), np.zeros((2, *rows["member"].shape))
    for creators in partition.received("creators"):
        place = find(rows["item"], creators["item"])
        rows["vector"][place] += creators["vector"]
        works[place], audience[place] = creators["works"], creators["audience"][:, None]
    for sums in partition.received("audiences"):
        audience[find(rows["item"], sums["item"])] += sums["pairs"]
    rows["signals"] = rows["signals"].copy()
    add_creator_signals(rows["signals"], works, audience)
    rows["embedding"] = mean_embeddings(rows["item"], len(plan.moments), plan.figures["width"], partition)
    yield partition.block("pool", rows | {"scored": np.ones(len(works), bool)})

    pairs, members = partition["cooccurrence"], joined(index.blocks())["item"]
    pairs = select_rows(pairs, find(rows["item"], pairs["item"]) >= 0)
    pairs = select_rows(pairs, find(members, pairs["given_item"]) >= 0)
    yield partition.block("neighbours", neighbour_rows(pairs, partition["estimates"]))
    yield from (block for block in partition.inbox if block.kind in ("fans", *WHOLE_KINDS))


def at_moment(pool: Arrays, moment: int) -> Arrays:
    def of_moment(column: Array) -> Array:
        return np.ascontiguousarray(column[:, moment])

    return pool | {name: of_moment(pool[name]) for name in BY_MOMENT if name in pool}
