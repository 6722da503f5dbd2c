"""ABCPRec's bridge: the penalty λ_s sim(u) ‖c_u - v_u‖²."""

import numpy as np
import torch
from torch import Tensor

from sparkugc.engine.blocks import Array
from sparkugc.models.factors.optimizers import OPTIMIZERS
from sparkugc.models.factors.plan import Plan


def apply_bridge(plan: Plan, state: dict[str, Tensor], sim: Array, consumed: Array, audience: Array) -> None:
    """One epoch's descent on the penalty, for the users whose two vectors an owner has just merged.

    Inside a partition only one copy of v_u would feel the pull, and averaging would dilute it.
    Here it is equally strong at any number of partitions. `consumed` and `audience` count the
    pairs that touch c_u and v_u.
    """
    if plan.model.bridged is None:
        return
    consumer, creator = plan.model.bridged
    # The penalty comes with every triple of a user drawn uniformly. Where pairs are drawn instead,
    # a triple carries 1 / history length of it, which is once an epoch.
    times = consumed.sum() / max(np.count_nonzero(consumed), 1) if plan.sampling == "users" else 1
    consumer_step = OPTIMIZERS[plan.optimizer](plan.learning_rate).step_size(state[f"{consumer}.memory"])
    # Step sizes fall with the root of a row's touches. v_u's own memory is a mean over partitions,
    # so using it would tie the pull to their number.
    creator_step = consumer_step * torch.from_numpy(np.sqrt((consumed + 1) / (audience + 1))).float()[:, None]
    strength = torch.from_numpy(float(plan.bridge * times) * sim)[:, None]
    descend(state[consumer], state[creator], strength, consumer_step, creator_step)


def descend(c: Tensor, v: Tensor, strength: Tensor, c_step: Tensor, v_step: Tensor) -> None:
    """Follow the gradient of strength · ‖c - v‖² exactly, so that no strength overshoots."""
    both = c_step + v_step
    closed = (c - v) * (-torch.expm1(-2 * strength * both) / both)
    c -= c_step * closed
    v += v_step * closed
