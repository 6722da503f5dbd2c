"""The panel's co-occurrence counts C_ij, and P_s(j|i) = C_ij / C_ii."""

from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from math import ceil

import numpy as np

from sparkugc.config.schema import NaiveBayes
from sparkugc.data.log import IndexedLog, LogStep, Partition
from sparkugc.engine.blocks import Array, Arrays, Block, joined, of_kind, select_rows
from sparkugc.engine.compiled import compiled, compiled_leaf
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.engine.heaps import EMPTY, pack_key, replace_least, unpack_keys
from sparkugc.engine.ids import take
from sparkugc.engine.selection import choose_best, offer_values
from sparkugc.engine.sparse import Ragged, compress, distinct_sorted, find
from sparkugc.features.popularity import popularity_before
from sparkugc.features.sample import is_sampled, sampled_share


def cooccurrence(settings: NaiveBayes, log: IndexedLog, popularity: Blocks, coverage: Blocks) -> Blocks:
    """Two item tables: `cooccurrence` has item (j), given_item (i) and users (C_ij), after pruning. `item_totals` has
    consumers, panel_consumers (C_ii) and companions (M_i), before it."""
    panel = sample_panel(settings, None, log, popularity, coverage)
    counts = log.keep("counts", neighbour_counter(settings, log, panel), panel.only("counted"))
    return (counts + panel.only("item_totals")).with_figures(neighbours=counts.totals("sums")["neighbours"])


def neighbour_counter(settings: NaiveBayes, log: IndexedLog, panel: Blocks) -> LogStep:
    """The step from the panel's `counted` items to their neighbours. Given an `index`, it counts only the items in it.

    The sampled histories are shared, and a task counts one item at a time and keeps only the best, so unpruned pairs
    are never held or sent.
    """
    shared, share = log.engine.share(panel.only("histories", "counted")), panel.figures["cooccurrence_sample"]
    return partial(_count, settings.with_neighbours().neighbours, share, shared)


def sample_panel(
    settings: NaiveBayes, now: float | None, log: IndexedLog, popularity: Blocks, coverage: Blocks
) -> Blocks:
    """As of `now` days before the cut, if that is given. `coverage` is needed only for a panel of some users."""
    share, panel = sampled_share(log), Blocks()
    if settings.panel < 1:
        # In floats, 0.1 × 30 is a little over 3.
        size = ceil(Fraction(str(settings.panel)) * log.consumer_count)
        panel = log.engine.run(partial(choose_best, size), 1, log.run(_offer_coverage, coverage))
    sample = log.keep("sample", partial(_sample_histories, settings.max_history, share, now), log.only("pairs"), panel)
    consumers = popularity.only("popularity") if now is None else popularity_before(log, popularity, now)
    totals = log.keep("totals", partial(_add_up, share), sample.only("sums"), consumers)
    sums = sample.totals("sums") + totals.totals("sums")
    figures: dict[str, float] = {name: sums[name] for name in ("consumers", "pairs")}
    figures |= {"mean_companions": sums["companions"] / max(sums["panel_consumers"], 1), "cooccurrence_sample": share}
    return (sample.only("histories") + totals).with_figures(**figures)


def share_counted_items(log: IndexedLog, found: Blocks) -> Shared:
    """The items that can be a `given_item`, with their ids and marks. They are no more than the sampled pairs."""
    return log.share(_describe_counted, found.only("item_totals"), log.only("items", "item_ids"))


def published_rows(counted: Shared, partition: Partition) -> Iterator[Arrays]:
    items, pairs = joined(counted.blocks()), partition["cooccurrence"]
    own, given = find(items["item"], pairs["item"]), find(items["item"], pairs["given_item"])
    ids = {"item_id": take(items["item_id"], own), "given_item_id": take(items["item_id"], given)}
    yield ids | {"users": pairs["users"].astype(np.int64), "p_s": pairs["users"] / items["panel_consumers"][given]}


def _describe_counted(partition: Partition) -> Iterator[Block]:
    consumers, items = (
        partition.look_up("item_totals", "item", panel_consumers=0)["panel_consumers"],
        partition["items"],
    )
    counted = select_rows({"item": partition.indices("item"), "panel_consumers": consumers}, consumers > 0)
    described: Arrays = {name: items[name] for name in ("creator", "allowed", "audiences") if name in items}
    described["item_id"] = partition["item_ids"]["item_id"]
    yield partition.block("items", counted | select_rows(described, counted["item"] - partition.first("item")))


def _offer_coverage(partition: Partition) -> Iterator[Block]:
    yield offer_values(partition.number, partition.look_up("coverage", "user", coverage=-np.inf)["coverage"][:, None])


def _sample_histories(longest: int, share: float, now: float | None, partition: Partition) -> Iterator[Block]:
    block = partition["pairs"]
    pairs = Ragged(block["starts"], {"item": block["item"]})
    pairs = pairs if now is None else pairs.where(block["age"] > now)
    yield partition.report("sums", consumers=np.count_nonzero(pairs.lengths), pairs=pairs.starts[-1])
    in_panel = (pairs.lengths > 0) & (pairs.lengths <= longest) & is_sampled(share, partition.indices("user"))
    for panel in partition.received("chosen"):
        in_panel &= panel["chosen"][:, 0]
    histories = pairs.take(np.flatnonzero(in_panel))
    lengths = histories.lengths.astype(np.int32)
    yield partition.block("histories", {"length": lengths, "item": histories.columns["item"]})
    items, place = distinct_sorted(histories.columns["item"])
    sums: Arrays = {
        "panel_consumers": np.bincount(place).astype(np.int32),
        "companions": np.bincount(place, np.repeat(lengths - 1, lengths)),
    }
    yield from partition.to_items("sums", {"item": items} | sums)


def _add_up(share: float, partition: Partition) -> Iterator[Block]:
    sums, popular = partition["sums"], partition["popularity"]
    place, known = find(popular["item"], sums["item"]), {name: popular[name] for name in ("item", "consumers")}
    sampled = {
        name: np.bincount(place, sums[name], len(popular["item"])).astype(np.int64)
        for name in ("panel_consumers", "companions")
    }
    scaled = {name: np.rint(count / share).astype(np.int64) for name, count in sampled.items()}
    yield partition.block("item_totals", known | scaled)
    yield partition.block(
        "counted", select_rows(known | {"companions": sampled["companions"]}, sampled["panel_consumers"] > 0)
    )
    yield partition.report("sums", **{name: count.sum() for name, count in scaled.items()})


def _count(limit: int | None, share: float, shared: Shared, partition: Partition) -> Iterator[Block]:
    blocks = shared.blocks()
    histories, items = (joined(of_kind(blocks, kind)) for kind in ("histories", "counted"))
    # An item's rank settles ties in pruning: more consumers first, and then by id. It also packs the busy counters.
    ranked = np.argsort(-items["consumers"], kind="stable")
    rank = np.empty(len(ranked), np.int32)
    rank[ranked] = np.arange(len(ranked))
    own, starts = partition["counted"], np.append(0, np.cumsum(histories["length"]))
    for index in partition.received("index"):
        own = select_rows(own, find(index["item"], own["item"]) >= 0)
    place, own_place = find(items["item"], histories["item"]), find(items["item"], own["item"])
    is_own = np.zeros(len(rank), bool)
    is_own[own_place] = True
    here = np.flatnonzero(is_own[place])
    user = np.searchsorted(starts, here, side="right") - 1
    consumers = compress(find(own_place, place[here]), user, len(own_place))

    room = np.minimum(own["companions"], min(limit or len(rank), len(rank)))
    heap_starts = np.append(0, np.cumsum(room))
    heaps = np.full(heap_starts[-1], EMPTY)
    _count_neighbours(heaps, heap_starts, rank[own_place], *consumers, starts, rank[place].view(np.uint32), len(rank))
    found = heaps != EMPTY
    counts, ranks = unpack_keys(heaps[found])
    rows = {"item": np.repeat(own["item"], room)[found], "given_item": items["item"][ranked[ranks]]}
    yield partition.block("cooccurrence", rows | {"users": np.rint(counts / share).astype(np.int32)})
    yield partition.report("sums", neighbours=len(counts))


@compiled
def _count_neighbours(
    heaps: Array, heap_starts: Array, own_ranks: Array, consumer_starts: Array, consumers: Array,
    history_starts: Array, history: Array, item_count: int,
) -> None:  # fmt: skip
    counts, met = np.zeros(item_count, np.int32), np.empty(item_count + 1, np.uint32)
    for item in range(len(heap_starts) - 1):
        found = np.uint64(0)
        for user in consumers[consumer_starts[item] : consumer_starts[item + 1]]:
            found = _add_history(counts, met, found, history[history_starts[user] : history_starts[user + 1]])
        _keep_best(heaps[heap_starts[item] : heap_starts[item + 1]], counts, met[:found], own_ranks[item])


@compiled_leaf
def _add_history(counts: Array, met: Array, found: np.uint64, history: Array) -> np.uint64:
    for place in range(len(history)):
        other = history[place]
        met[found] = other
        found += np.uint64(counts[other] == 0)
        counts[other] += 1
    return found


@compiled_leaf
def _keep_best(heap: Array, counts: Array, met: Array, own: int) -> None:
    """Also clears the counts."""
    for place in range(len(met)):
        other = met[place]
        key = pack_key(counts[other], np.int64(other))  # type: ignore[arg-type]
        counts[other] = 0
        if other != own and key > heap[0]:
            replace_least(heap, key)
