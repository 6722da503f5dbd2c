"""The factor models. Each scores an item for a user as `bias + query · key`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

# A consumer row is read only as its own user's query. A creator row is read by everyone who
# meets that creator's items. The model side has a single row, which all users share.
Side: TypeAlias = Literal["consumer", "creator", "item", "model"]
Rows: TypeAlias = Mapping[str, "Tensor"]


@dataclass(frozen=True)
class Table:
    """A matrix of parameters, with one row for each member of its side."""

    side: Side
    width: int
    start: Literal["noise", "zero", "popularity"] = "noise"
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

    def query(self, user: Rows) -> Tensor:
        return user["c"]

    @abstractmethod
    def key(self, item: Rows) -> Tensor: ...

    def bias(self, item: Rows) -> Tensor:
        return item["b"][:, 0]


ITEM_BIAS = Table("item", 1, start="popularity", penalised=False)


class Abcprec(FactorModel):
    """b_i + c_u·g_i + c_u·v_p(i), with the penalty λ_s sim(u) ‖c_u - v_u‖²."""

    bridged = ("c", "v")

    def tables(self) -> dict[str, Table]:
        return {
            "c": Table("consumer", self.dimensions),
            "v": Table("creator", self.dimensions, start="zero"),
            "g": Table("item", self.dimensions, start="zero"),
            "b": ITEM_BIAS,
        }

    def key(self, item: Rows) -> Tensor:
        return item["g"] + item["v"]


FACTOR_MODELS: dict[str, type[FactorModel]] = {"abcprec": Abcprec}
