"""Blocks and tables in a folder that every task can open by its path, as that of an output on a local disk.

Tasks then read a kept result in place, with no shuffle, and encode Parquet with Arrow. Through the JVM either takes
several times as long.
"""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq

from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import is_among
from sparkugc.engine.serialization import from_bytes, to_bytes


class BlockFolder(NamedTuple):
    """A subfolder for each receiver, with a file for each block."""

    path: Path
    kinds: tuple[str, ...] | None = None

    def save(self, block: Block) -> None:
        if is_among(block.kind, self.kinds):
            with _drafted(self.path / str(block.to) / f"{block.sender} {quote(block.kind, safe='')}") as draft:
                draft.write_bytes(to_bytes(block.arrays))

    def load(self, group: int = 0, groups: int = 1) -> list[Block]:
        """Those whose receiver is in this group. They are mapped, so an array that is not read costs nothing."""
        blocks = []
        for file in (file for to in self.path.iterdir() if int(to.name) % groups == group for file in to.iterdir()):
            sender, _, kind = unquote(file.name).partition(" ")
            if not sender.startswith(".") and is_among(kind, self.kinds):
                with file.open("rb") as opened:
                    content = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)
                blocks.append(Block(int(file.parent.name), kind, int(sender), from_bytes(content)))
        return blocks


def load_group(folders: Iterable[BlockFolder], group: int, groups: int) -> list[Block]:
    blocks = (block for folder in folders for block in folder.load(group, groups))
    return sorted(blocks, key=lambda block: (block.to, block.kind, block.sender))


def write_parquet(
    file: Path, schema: pa.Schema, constants: Mapping[str, str], batches: Iterable[pa.RecordBatch]
) -> None:
    # Vectors are floats, which neither repeat nor compress.
    raw = [each.name for each in schema if pa.types.is_binary(each.type) or pa.types.is_list(each.type)]
    repeating = [each.name for each in schema if each.name not in raw and not pa.types.is_floating(each.type)]
    whole = pa.schema([*schema, *((name, pa.dictionary(pa.int8(), pa.string())) for name in constants)])
    options = {"use_dictionary": [*repeating, *constants], "write_statistics": [*repeating, *constants]}
    with (
        _drafted(file) as draft,
        pq.ParquetWriter(
            draft, whole, compression="none" if raw else "snappy", store_schema=False, **options
        ) as writer,
    ):
        for batch in batches:
            same = pa.repeat(pa.scalar(0, pa.int8()), batch.num_rows)
            added = (pa.DictionaryArray.from_arrays(same, [text]) for text in constants.values())
            writer.write_batch(pa.record_batch([*batch.columns, *added], schema=whole))


@contextmanager
def _drafted(file: Path) -> Iterator[Path]:
    """A task may be killed, or run twice at once. Readers pass over names that start with a dot."""
    file.parent.mkdir(exist_ok=True)
    yield (draft := file.with_name(f".{uuid4().hex}"))
    draft.replace(file)
