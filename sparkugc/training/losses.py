"""The two losses, for each of a batch's positives.

`positive` is (positives,) and `lines` gives each one's line. `negative` and `weights` are
(lines, negatives); a line's weights estimate the mean over the items that its user never consumed.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

# Keeps the logarithm finite for a user who consumed every negative.
TINY = 1e-30
# A positive competes with this many average negatives, however many are drawn.
RIVALS = 4096


def softmax(positive: Tensor, lines: Tensor, negative: Tensor, weights: Tensor) -> Tensor:
    """-ln(exp(x_ui) / (exp(x_ui) + RIVALS · mean_j exp(x_uj)))"""
    highest = negative.detach().amax(dim=1, keepdim=True)
    mean = ((negative - highest).exp_() * weights).sum(dim=1)
    log_rivals = torch.log(RIVALS * mean + TINY) + highest[:, 0]
    return softplus(log_rivals.index_select(0, lines) - positive)


def bpr(positive: Tensor, lines: Tensor, negative: Tensor, weights: Tensor) -> Tensor:
    """-mean_j ln σ(x_ui - x_uj)"""
    margins = negative.index_select(0, lines) - positive[:, None]
    return (softplus(margins) * weights.index_select(0, lines)).sum(dim=1)


LOSSES = {"softmax": softmax, "bpr": bpr}
# Each loss for one positive when all scores are equal.
AT_CHANCE = {"softmax": math.log(1 + RIVALS), "bpr": math.log(2)}
