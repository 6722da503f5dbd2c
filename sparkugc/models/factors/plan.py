"""Everything that a training task must know besides its arrays."""

from dataclasses import dataclass
from typing import Literal

from sparkugc.models.factors.equations import FactorModel, Side, Table

COMMON_ITEMS = 2**15
# An epoch over more pairs than this costs real time.
CHEAP_PAIRS = 1_000_000
# What a later training starts from: for each table, the sides whose rows it holds.
STATE_TABLES: dict[str, tuple[Side, ...]] = {
    "user_state": ("consumer", "creator"),
    "item_state": ("item",),
    "shared_state": ("model",),
}


def is_thrifty(stopping: str | None, loss: str, pairs: int) -> bool:
    """Whether only large gains earn another epoch. Under BPR all gains are small."""
    return stopping != "patient" and loss == "softmax" and pairs > CHEAP_PAIRS


@dataclass(frozen=True)
class Plan:
    model: FactorModel
    users: int
    items: int
    pairs: int
    partitions: int
    seed: int = 0
    device: str = "auto"
    loss: Literal["softmax", "bpr"] = "softmax"
    optimizer: Literal["adagrad", "adam"] = "adagrad"
    sampling: Literal["pairs", "users"] = "pairs"
    negatives: int = 512
    batch_size: int = 4096
    learning_rate: float = 0.1
    # None: chosen from the data, by `regularisation`.
    l2: float | None = None
    creator_l2: float | None = None
    # What `l2` rises to once validation shows that the log can bear it.
    full_l2: float | None = None
    # The validation AUC of popularity alone, once it is known.
    first_auc: float | None = None
    bridge: float = 1.0
    similarity: Literal["h1", "h2"] = "h2"
    # None: until validation stops improving, or `max_epochs`.
    epochs: int | None = None
    max_epochs: int = 60
    stopping: Literal["patient", "thrifty"] = "thrifty"
    # Of a training that continues from an earlier one's rows: the share of the pairs that are new to them.
    new_share: float | None = None

    @property
    def is_thrifty(self) -> bool:
        return is_thrifty(self.stopping, self.loss, self.pairs)

    @property
    def common_stride(self) -> int:
        """Every partition holds each item whose index is a multiple of this, consumed there or not.

        Without such common negatives, users on a small, sparse site learn to prefer whatever their
        own partition lacks.
        """
        return -(-self.items // COMMON_ITEMS)

    def size(self, side: Side) -> int:
        return {"consumer": self.users, "creator": self.users, "item": self.items, "model": 1}[side]

    def pace(self, table: Table) -> float:
        """A factor on the learning rate. A few epochs cannot settle the noise of an item's few consumers."""
        return 0.5 if self.is_thrifty and table.side == "item" and table.penalised else 1

    def penalty(self, side: Side) -> float:
        return (self.creator_l2 if side == "creator" else self.l2) or 0.0
