"""A partition's half of a round: take rows from their owners, train for an epoch, and send them back."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import DRIVER, Arrays, Block, of_kind
from sparkugc.engine.devices import choose_device
from sparkugc.engine.sparse import expand
from sparkugc.models.factors.equations import Side
from sparkugc.models.factors.learner import Learner
from sparkugc.models.factors.losses import AT_CHANCE
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.regularisation import strengthened
from sparkugc.models.factors.rows import HeldRows
from sparkugc.models.factors.sampling import Sampler
from sparkugc.models.factors.shard import SHARED_SIDES
from sparkugc.models.factors.stopping import FEWEST_VALIDATED
from sparkugc.models.factors.validation import validate

# A longer stride overshoots. Above 2 a popular row swings at first, which only a training of many epochs can afford.
LONGEST_STRIDE, LONGEST_THRIFTY_STRIDE = 8**0.5, 1.87


def train_partition(
    plan: Plan, epoch: int, rates: tuple[float, float], with_held_out: bool, validating: bool,
    part: int, inbox: Iterable[Block],
) -> Iterator[Block]:  # fmt: skip
    """The learning rate goes evenly from the first of `rates` to the last.

    When `validating`, also reports how the rows, as they arrived, rank the held-out pairs.
    """
    blocks = list(inbox)
    (shard,) = of_kind(blocks, "shard")
    held = HeldRows(plan, shard, of_kind(blocks, "rows"), choose_device(plan.device))
    user, item, held_out = expand(shard["starts"]), shard["item"], shard["held_out"]
    used = ~held_out | with_held_out
    popularity = held.assemble("item.touches", "item").numpy()[:-1, int(with_held_out)]
    # Few partitions hold a rare item. Giving each the same share of its weight as a negative as
    # it has of its consumers keeps the sum over partitions the same for every item.
    share = np.bincount(item[used], minlength=len(popularity)) / np.maximum(popularity, 1)
    mass = np.where(shard["item.ids"] % plan.common_stride == 0, popularity > 0, plan.partitions * share)

    report: Arrays = {}
    if validating and held_out.any():
        report = validate(held, user, item, held_out, mass, popularity)
        # The other partitions' figures would come a round later, and a large log has only a few rounds.
        if report["validated"] >= FEWEST_VALIDATED:
            plan = strengthened(plan, float(report["auc"] / report["validated"]))
    learner = Learner(plan, held)
    loss, positives = torch.zeros((), dtype=torch.float64, device=held.device), 0
    if used.any():
        sampler = Sampler(
            plan, user[used], item[used], shard["weight"][used], held.counts["consumer"], mass, popularity
        )
        for batch in sampler.epoch(np.random.default_rng([plan.seed, epoch, part])):
            loss += learner.step(batch, rates[0] + (rates[1] - rates[0]) * min(positives / len(sampler.user), 1))
            positives += len(batch.positives)
    report |= {"loss": np.array(loss.item()), "positives": np.array(positives)}
    report["loss_at_chance"] = np.array(positives * AT_CHANCE[plan.loss])
    yield Block(DRIVER, "partition", part, report)
    yield from held.send_back(part, learner.memories, _strides(held))


def _strides(held: HeldRows) -> dict[Side, Tensor]:
    """Under Adagrad a row moves with the root of its touches. So the mean of k copies falls short of one
    partition's row by the root of k, which each copy makes up for."""
    if held.plan.partitions == 1 or held.plan.optimizer != "adagrad":
        return {}
    longest = LONGEST_THRIFTY_STRIDE if held.plan.is_thrifty else LONGEST_STRIDE
    return {side: held.assemble(f"{side}.copies", side).sqrt_().clamp_(max=longest) for side in SHARED_SIDES}
