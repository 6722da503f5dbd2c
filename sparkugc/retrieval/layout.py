"""Which ranking task has which users, and which block which items."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Item i is in block i % blocks. Users go by ranges, not strides: each file then holds its own range of ids."""

    parts: int
    users_per_part: int
    blocks: int
