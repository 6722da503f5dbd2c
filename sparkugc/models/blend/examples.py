"""What the blend learns from: shortlists drawn up at an earlier moment, and what their users consumed next."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from sparkugc.engine.blocks import Block
from sparkugc.engine.memory_exchange import Exchange
from sparkugc.engine.sparse import expand, find
from sparkugc.models.blend.candidates import Sources
from sparkugc.models.blend.graph import Graph, sweep
from sparkugc.models.blend.pairs import Shortlists
from sparkugc.models.blend.signals import SIGNALS
from sparkugc.retrieval.layout import Layout
from sparkugc.retrieval.scan import Order, meet, new_lists


@dataclass(frozen=True)
class Lesson:
    """The labels are the pairs of the day that began `now` days before the cut, for this share of the users."""

    now: float
    share: float


def gather_examples[Blocks](
    graph: Graph, layout: Layout, sources: Sources, lessons: list[Lesson], exchange: Exchange[Blocks],
    indexed: Blocks, own: list[Blocks], streamed: list[Blocks],
) -> list[Blocks]:  # fmt: skip
    examples = []
    for number, lesson in enumerate(lessons):
        users, items = sweep(graph, layout, exchange, indexed, lesson.now)
        of_users, of_items = exchange.only(users, "user_signals"), exchange.only(items, "item_signals")
        step = partial(draw_examples, sources, lesson, number * graph.parts)
        examples.append(exchange.keep(exchange.run(step, *own, of_users, streamed=[*streamed, of_items])))
        exchange.release(users)
        exchange.release(items)
    return examples


def draw_examples(sources: Sources, lesson: Lesson, sender: int, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    """The users have a `lot` from 0 to 1, and their histories the `age` of each pair."""
    for everyone, catalogue in meet(inbox):
        history, rows = everyone.history, expand(everyone.history_starts)
        is_past = (history["age"] > lesson.now) | (history["events"] == 0)
        is_label = ~is_past & (history["age"] > lesson.now - 1) & (history["creator"] != everyone.users["user"][rows])
        chosen = (np.bincount(rows[is_label], minlength=len(everyone)) > 0) & (everyone.users["lot"] < lesson.share)
        if not chosen.any():
            return
        audience, labels = (everyone.with_history(kept).only(chosen) for kept in (is_past, is_label))
        shortlists = Shortlists.drawn_up(sources, new_lists(audience, Order(1)), audience, catalogue)
        candidates, label_rows = shortlists.candidates, expand(labels.history_starts)

        signals = np.zeros((len(candidates.items), len(SIGNALS)), np.float16)
        could_be_shown, shown_items = np.zeros(len(label_rows), bool), 0
        for block in map(sources.eligible, catalogue):
            could_be_shown |= np.isin(labels.history["item"], block.items["item"])
            shown_items += len(block.items["item"])
            for found in shortlists.describe(block, shortlists.audience.personal):
                signals[found.entries] = found.signals
        label_keys = label_rows.astype(np.int64) << 32 | labels.history["item"]
        label = find(label_keys, expand(candidates.starts).astype(np.int64) << 32 | candidates.items)
        arrays = {
            "lot": audience.users["lot"],
            "length": np.diff(candidates.starts),
            "relevant": np.bincount(label_rows[could_be_shown], minlength=len(audience)),
            "eligible": shown_items - np.diff(audience.history_starts),
            "label": np.where(label >= 0, labels.history["weight"][label], 0).astype(np.float32),
            "signals": signals,
        }
        yield Block(0, "examples", sender + part, arrays)
