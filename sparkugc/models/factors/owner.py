"""An owner's half of a round: merge the partitions' copies of its rows, and hand them out again.

Of n partitions, owner `i % n` has item i, and both vectors of user i.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import Array, Block, joined, of_kind, part_size, report
from sparkugc.models.factors.bridge import apply_bridge
from sparkugc.models.factors.equations import Side, Table
from sparkugc.models.factors.indexing import add_to, blank
from sparkugc.models.factors.optimizers import OPTIMIZERS
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.rows import for_transport
from sparkugc.models.factors.shard import SHARED_SIDES, SIDES
from sparkugc.models.factors.state import resume

START_NOISE = 0.05


def start_rows(plan: Plan, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    blocks = list(inbox)
    requests = of_kind(blocks, "request")
    touches = _total_touches(plan, part, requests)
    rng = np.random.default_rng([plan.seed, part])
    optimizer = OPTIMIZERS[plan.optimizer](plan.learning_rate)
    state = {}
    for name, table in plan.model.tables().items():
        state[name] = blank_rows(table, touches[table.side][0])
        if table.start == "noise":
            state[name] += START_NOISE * torch.from_numpy(rng.standard_normal(state[name].shape, np.float32))
        state[f"{name}.memory"] = torch.zeros(len(state[name]), optimizer.memory_width(table.width))
    for seeds in of_kind(blocks, "seeds"):
        own = next(name for name, table in plan.model.tables().items() if table.start == "noise")
        add_to(state[own], torch.from_numpy(seeds["user"] // plan.partitions), torch.from_numpy(seeds["seed"]).float())
    resume(plan, state, touches["item"][0], blocks)
    yield from _hand_out(plan, part, state, touches, requests)
    active = {f"active_{side}s": np.array(np.count_nonzero(touches[side][0])) for side in SIDES}
    held_out = np.array(np.diff(touches["model"], axis=0).sum())
    yield report("owner", part, **active, held_out=held_out)


def merge_rows(plan: Plan, with_held_out: bool, hand_to: str, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    """Average each row's copies, and the optimizer's memories of it.

    Summing the changes instead overshoots on popular rows. Weighting the copies by their consumers would favour a
    row's pushes as a positive over those as a negative, which come from all partitions.
    """
    blocks = list(inbox)
    requests, trained = of_kind(blocks, "request"), of_kind(blocks, "trained")
    touches = _total_touches(plan, part, requests)
    state, copies = {}, _copies(touches, requests)
    for name, table in plan.model.tables().items():
        places = [torch.from_numpy(request[f"{table.side}.places"].astype(np.int64)) for request in requests]
        count = torch.from_numpy(copies[table.side])
        for label in (name, f"{name}.memory"):
            state[label] = blank(len(count), trained[0][label].shape[1])
            for copy, at in zip(trained, places, strict=True):
                add_to(state[label], at, torch.from_numpy(copy[label]).float())
            state[label].div_(count.clamp(min=1))
        unheld = torch.from_numpy(np.flatnonzero(copies[table.side] == 0))
        state[name][unheld] = blank_rows(table, np.zeros(len(unheld)))
    if of_kind(blocks, "similarity"):
        similarity = joined(of_kind(blocks, "similarity"))
        sim = np.zeros(touches["consumer"].shape[1], np.float32)
        sim[similarity["user"] // plan.partitions] = similarity["sim"]
        apply_bridge(plan, state, sim, *(touches[side][int(with_held_out)] for side in ("consumer", "creator")))
    yield from _hand_out(plan, part, state, touches, of_kind(blocks, hand_to))
    finite = all(bool(table.sum().isfinite()) for table in state.values())
    yield report("owner", part, not_finite=not finite)


def blank_rows(table: Table, touches: Array) -> Tensor:
    if table.start == "popularity":
        # Starting from the logarithm of popularity leaves the vectors free to learn taste.
        return torch.from_numpy(np.log(touches + 0.5)).float()[:, None]
    return torch.zeros(len(touches), table.width)


def _total_touches(plan: Plan, part: int, requests: list[Block]) -> dict[Side, Array]:
    totals = {side: np.zeros((2, part_size(plan.size(side), part, plan.partitions)), np.int64) for side in SIDES}
    for request in requests:
        for side in SIDES:
            totals[side][:, request[f"{side}.places"]] += request[f"{side}.counts"]
    return totals


def _copies(touches: dict[Side, Array], requests: list[Block]) -> dict[Side, Array]:
    """How many partitions hold each row, as a column."""
    counts = {side: np.zeros((touches[side].shape[1], 1), np.float32) for side in SIDES}
    for request in requests:
        for side in SIDES:
            counts[side][request[f"{side}.places"]] += 1
    return counts


def _hand_out(
    plan: Plan, part: int, state: dict[str, Tensor], touches: dict[Side, Array], requests: list[Block]
) -> Iterator[Block]:
    outgoing: dict[str, tuple[Side, Array]] = {
        f"{side}.touches": (side, touches[side].T.astype(np.float32)) for side in ("consumer", "item")
    }
    for side, copies in _copies(touches, requests).items():
        outgoing |= {f"{side}.copies": (side, copies.clip(max=255).astype(np.uint8))} if side in SHARED_SIDES else {}
    for name, table in plan.model.tables().items():
        outgoing[name] = table.side, for_transport(state[name])
        outgoing[f"{name}.memory"] = table.side, state[f"{name}.memory"].numpy()
    for request in requests:
        rows = {label: array.take(request[f"{side}.places"], axis=0) for label, (side, array) in outgoing.items()}
        yield Block(request.sender, "rows", part, rows)
