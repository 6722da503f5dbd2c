"""L2 strengths from the data. They decide list quality more than any other setting."""

from collections.abc import Mapping
from dataclasses import replace

from sparkugc.models.factors.plan import Plan

# Each loss has gradients of its own size.
L2_SCALE = {"softmax": 0.35, "bpr": 0.08}
CREATOR_L2_SCALE = 0.02
CONSUMERS_PER_ITEM = (3, 150)
# Where tastes are faint, the full L2 of a sparse log holds every vector at zero. So training starts
# with no more than that of a log this dense.
CAUTIOUS_CONSUMERS = 15
CREATOR_L2_RANGE = (0.002, 1.0)


def regularised(plan: Plan, found: Mapping[str, float]) -> Plan:
    """Fill in the strengths that are not set. `found` holds the partitions' counts, added up."""
    if plan.l2 is None:
        # The noise in an item's vector falls with the root of its consumers.
        consumers = _clamp(plan.pairs / max(found["active_items"], 1), CONSUMERS_PER_ITEM)
        scale = L2_SCALE[plan.loss]
        plan = replace(plan, l2=scale / max(consumers, CAUTIOUS_CONSUMERS) ** 0.5, full_l2=scale / consumers**0.5)
    if plan.creator_l2 is None:
        strength = _clamp(CREATOR_L2_SCALE * _creator_tightness(found), CREATOR_L2_RANGE)
        # Without a consumer side the creator row is the user's only vector, which must stay free to learn.
        plan = replace(plan, creator_l2=strength if plan.model.has("consumer") else min(strength, plan.penalty("item")))
    return plan


def strengthened(plan: Plan, auc: float) -> Plan:
    """Tastes are strong once the vectors have halved the errors of popularity alone."""
    if plan.first_auc is None:
        return replace(plan, first_auc=auc)
    return replace(plan, l2=plan.full_l2) if plan.full_l2 and 1 - auc < (1 - plan.first_auc) / 2 else plan


def _creator_tightness(found: Mapping[str, float]) -> float:
    """If the creator accounts for the share ρ of an item's variance, its vector's prior is
    (1 - ρ) / ρ times as tight as the item's own. L2 falls once per touch, and a creator is touched
    through each of its items, so their number divides that. ρ is estimated as the share of pairs,
    beyond chance, whose user also consumed something else by the same creator.
    """
    beyond_chance = found["loyal"] - found["loyal_by_chance"]
    loyalty = max(beyond_chance / max(found["attributed"] - found["loyal_by_chance"], 1), 1e-9)
    items_per_creator = max(found["active_items"] / max(found["active_creators"], 1), 1)
    return (1 - loyalty) / loyalty / items_per_creator


def _clamp(value: float, bounds: tuple[float, float]) -> float:
    return min(max(value, bounds[0]), bounds[1])
