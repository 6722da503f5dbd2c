"""The two losses, for each of a batch's positives.

`scores` is (groups, lines, items), and is overwritten. It holds x + ln(weight), so that a sum of its exponentials
estimates a mean over the catalogue.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

# Stands for the logarithm of 0, and keeps all finite for a user who consumed every negative.
MASKED = -1e4
# A positive competes with this many average negatives, however many are drawn.
RIVALS = 4096


class Cells(NamedTuple):
    """Of a `Batch`."""

    log_weights: Tensor  # (groups, items)
    positives: Tensor
    consumed: Tensor


def softmax(scores: Tensor, cells: Cells) -> Tensor:
    """-ln(exp(x_ui) / (exp(x_ui) + RIVALS · mean_j exp(x_uj)))"""
    positive, log_mean = PositivesAndRivals.apply(scores, cells.positives, cells.consumed)
    lines = cells.positives // scores.shape[-1]
    own_weight = cells.log_weights[lines // scores.shape[1], cells.positives % scores.shape[-1]]
    return softplus(log_mean.index_select(0, lines) - positive + (own_weight + math.log(RIVALS)))


def bpr(scores: Tensor, cells: Cells) -> Tensor:
    """-mean_j ln σ(x_ui - x_uj)"""
    plain, lines = (scores - cells.log_weights[:, None]).flatten(0, 1), cells.positives // scores.shape[-1]
    weights = cells.log_weights.exp().repeat_interleave(scores.shape[1], dim=0)
    weights.view(-1).index_fill_(0, cells.consumed, 0)
    margins = plain.index_select(0, lines) - plain.flatten().index_select(0, cells.positives)[:, None]
    return (softplus(margins) * weights.index_select(0, lines)).sum(dim=1)


class PositivesAndRivals(torch.autograd.Function):
    """The scores in some cells, and each line's log-sum-exp without the consumed ones.

    Left to autograd, this would take twice the passes over the scores, which are a step's largest tensor.
    """

    @staticmethod
    def forward(context: Any, scores: Tensor, positives: Tensor, consumed: Tensor) -> tuple[Tensor, Tensor]:
        flat = scores.detach().view(-1)
        chosen = flat.index_select(0, positives)
        flat.index_fill_(0, consumed, MASKED)
        shares = scores.softmax(dim=-1)
        context.kept = shares, positives
        return chosen, (scores.amax(dim=-1) - shares.amax(dim=-1).log_()).view(-1)

    @staticmethod
    def backward(context: Any, to_chosen: Tensor, to_lines: Tensor) -> tuple[Tensor, None, None]:
        shares, positives = context.kept
        shares.mul_(to_lines.view(*shares.shape[:-1], 1)).view(-1).index_add_(0, positives, to_chosen)
        return shares, None, None


LOSSES = {"softmax": softmax, "bpr": bpr}
# Each loss for one positive when all scores are equal.
AT_CHANCE = {"softmax": math.log(1 + RIVALS), "bpr": math.log(2)}
