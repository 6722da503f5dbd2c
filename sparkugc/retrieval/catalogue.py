"""The items as ranking tasks read them: copied once to each executor, in groups of a bounded size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil

from sparkugc.data.log import IndexedLog, Partition
from sparkugc.engine.blocks import Arrays, Block, joined, of_kind, select_rows
from sparkugc.engine.engine import Blocks, Shared
from sparkugc.retrieval.scan import Catalogue, ItemBlock

# A group passes through the driver's memory, and a task holds one at a time.
GROUP_BYTES = 2**27
# Its ids, marks and fallback score.
BYTES_OF_AN_ITEM = 64

# The model's columns for each of a partition's items, `scored` among them.
type ItemColumns = Callable[[Partition], Arrays]


@dataclass(frozen=True)
class SharedCatalogue:
    shared: Shared

    def __iter__(self) -> Iterator[ItemBlock]:
        for group in self.shared:
            tables = {kind: joined(of_kind(group, kind)) for kind in {block.kind for block in group}}
            if "items" in tables:
                yield ItemBlock(tables.pop("items"), tables)

    def load(self) -> Catalogue:
        """A single group is joined only once."""
        return list(self) if len(self.shared.loaders) == 1 else self


def group_count(log: IndexedLog, model_bytes: float, with_unshown: bool, group_bytes: int | None = None) -> int:
    """`model_bytes` is what the model adds for all items together."""
    share = 1 if with_unshown else log.shown_count / log.items.count
    wanted = ceil(share * (model_bytes + BYTES_OF_AN_ITEM * log.items.count) / (group_bytes or GROUP_BYTES))
    return min(max(wanted, 1), log.partitions)


def catalogue_blocks(log: IndexedLog, columns: ItemColumns, groups: int, with_unshown: bool, *inputs: Blocks) -> Blocks:
    """Blocks of `items`, addressed to their group. The inputs hold the `fallback` scores, and what `columns` reads."""
    return log.run(partial(_catalogue_block, columns, groups, with_unshown), log.only("items", "item_ids"), *inputs)


def share_catalogue(log: IndexedLog, name: str, blocks: Blocks, groups: int) -> SharedCatalogue:
    """Each group is fetched on its own, so where there are several the blocks are first kept."""
    if groups == 1:
        return SharedCatalogue(log.engine.share(blocks))
    kept = log.engine.keep(name, blocks)
    return SharedCatalogue(log.engine.share(kept, groups))


def item_rows(partition: Partition) -> Arrays:
    """The columns that every model's catalogue has."""
    held = partition["items"]
    items = {name: held[name] for name in ("creator", "shown", "allowed", "audiences") if name in held}
    return {"item": partition.indices("item")} | items | partition["item_ids"] | partition["fallback"]


def _catalogue_block(columns: ItemColumns, groups: int, with_unshown: bool, partition: Partition) -> Iterator[Block]:
    rows = item_rows(partition) | columns(partition)
    yield partition.block("items", select_rows(rows, rows["shown"] | with_unshown), to=partition.number % groups)
