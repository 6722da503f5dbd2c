"""The factor models. Each scores an item for a user as `bias + query · key`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    from torch import Tensor

# A consumer row is read only as its own user's query. A creator row is read by everyone who
# meets that creator's items. The model side has a single row, which all users share.
type Side = Literal["consumer", "creator", "item", "model"]
type Rows = Mapping[str, "Tensor"]


@dataclass(frozen=True)
class Table:
    """A matrix of parameters, with one row for each member of its side."""

    side: Side
    width: int
    start: Literal["noise", "zero", "popularity"] = "zero"
    penalised: bool = True


@dataclass(frozen=True)
class FactorModel(ABC):
    """A model's equation, over rows that the trainer has gathered.

    `user` maps each table of the consumer and creator sides to one row per user, and `item` each
    table of the item and creator sides to one row per item. Both hold the model side's row.
    """

    dimensions: int
    query_reads_creator_row: ClassVar[bool] = False
    # The consumer table and the creator table that sim(u) draws together.
    bridged: ClassVar[tuple[str, str] | None] = None

    @property
    def width(self) -> int:
        """The length of a query and of a key."""
        return self.dimensions

    @abstractmethod
    def tables(self) -> dict[str, Table]: ...

    @property
    def strengths(self) -> list[str]:
        """The settings that regularise this model."""
        return ["l2", *["creator_l2"] * self.has("creator"), *["bridge"] * bool(self.bridged)]

    def has(self, side: Side) -> bool:
        return any(table.side == side for table in self.tables().values())

    def query(self, user: Rows) -> Tensor:
        return user["c"]

    @abstractmethod
    def key(self, item: Rows) -> Tensor: ...

    def bias(self, item: Rows) -> Tensor:
        return item["b"][:, 0]


ITEM_BIAS = Table("item", 1, "popularity", penalised=False)


class Bpr(FactorModel):
    """b_i + c_u·g_i"""

    def tables(self) -> dict[str, Table]:
        return {"c": Table("consumer", self.dimensions, "noise"), "g": Table("item", self.dimensions), "b": ITEM_BIAS}

    def key(self, item: Rows) -> Tensor:
        return item["g"]


class Nbcprec(Bpr):
    """b_i + c_u·g_i + c_u·v_p(i)"""

    def tables(self) -> dict[str, Table]:
        return super().tables() | {"v": Table("creator", self.dimensions)}

    def key(self, item: Rows) -> Tensor:
        return item["g"] + item["v"]


class Abcprec(Nbcprec):
    """Nbcprec's score, with the penalty λ_s sim(u) ‖c_u - v_u‖²."""

    bridged = ("c", "v")


class Fm(Nbcprec):
    """b_i + b_p(i) + c_u·g_i + c_u·v_p(i) + g_i·v_p(i)"""

    def tables(self) -> dict[str, Table]:
        return super().tables() | {"b_p": Table("creator", 1)}

    def bias(self, item: Rows) -> Tensor:
        # The same model with g and v stored longer, and c shorter. At full weight this product
        # grows with the square of each step, and training diverges.
        affinity = (item["g"] * item["v"]).sum(dim=1) / self.dimensions**0.5
        return item["b"][:, 0] + item["b_p"][:, 0] + affinity


class Vista(FactorModel):
    """c_u·g_i + f_u·f_p(i)"""

    query_reads_creator_row = True

    @property
    def width(self) -> int:
        return 2 * self.dimensions

    def tables(self) -> dict[str, Table]:
        size = self.dimensions
        return {"c": Table("consumer", size, "noise"), "f": Table("creator", size, "noise"), "g": Table("item", size)}

    def query(self, user: Rows) -> Tensor:
        return _side_by_side(user["c"], user["f"])

    def key(self, item: Rows) -> Tensor:
        return _side_by_side(item["g"], item["f"])

    def bias(self, item: Rows) -> Tensor:
        return item["g"].new_zeros(len(item["g"]))


class Cprec(FactorModel):
    """Nbcprec's score, with c_u = W_c x_u and v_u = W_p x_u."""

    query_reads_creator_row = True

    def tables(self) -> dict[str, Table]:
        size, matrix = self.dimensions, Table("model", self.dimensions**2, penalised=False)
        return {
            "x": Table("creator", size, "noise"),
            "g": Table("item", size),
            "b": ITEM_BIAS,
            "w_c": matrix,
            "w_p": matrix,
        }

    def query(self, user: Rows) -> Tensor:
        return user["x"] + self._times(user["w_c"], user["x"])

    def key(self, item: Rows) -> Tensor:
        return item["g"] + self._times(item["w_p"], item["x"])

    def _times(self, stored: Tensor, core: Tensor) -> Tensor:
        # Stored as W_c - I and W_p, times the root of K: they start at zero, and a step that suits
        # a vector's entries suits theirs.
        return core @ (stored[0].view(self.dimensions, self.dimensions).T / self.dimensions**0.5)


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    import torch

    return torch.cat([left, right], dim=1)


FACTOR_MODELS: dict[str, type[FactorModel]] = {
    model.__name__.lower(): model for model in (Bpr, Vista, Fm, Cprec, Nbcprec, Abcprec)
}


def factor_model_of(name: str) -> type[FactorModel] | None:
    """The factor model that the model of this name is, or has as a part."""
    return Abcprec if name == "blend" else FACTOR_MODELS.get(name)
