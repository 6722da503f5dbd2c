"""How large settings may be, checked before anything parses, copies or prints them. docs/input.md lists the limits."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from sparkugc.errors import InputError

# Of the file in bytes, and of all keys and texts together in characters.
MAX_SIZE = 2**20
MAX_DEPTH = 32
MAX_TEXT = 500_000
# With the sections that lead to it.
MAX_KEY = 500
MAX_ENTRIES = 1000
MAX_VALUES = 10_000
MAX_INTEGER_BITS = 64
MAX_PARTITIONS = 4096
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."

# A string that is never closed matches too, so that no text is scanned twice.
STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|'
    r"'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*",
    re.DOTALL,
)
DEEP_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_DEPTH}}}")


def excerpt(text: str, length: int = 60) -> str:
    """Both ends of a text that is too long for a message."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-length // 2 :]}"


def is_too_deep(toml: str) -> bool:
    """The parser recurses into brackets, and takes quadratic time and memory on a dotted key."""
    bare = STRING_OR_COMMENT.sub("s", toml)
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[\[\]{}]", bare))
    return any(depth > MAX_DEPTH for depth in depths) or bool(DEEP_KEY.search(bare))


def check_size(given: Mapping[str, Any]) -> None:
    """Stops at the first excess, so it also ends on a mapping that holds itself."""
    for values, size in enumerate(accumulate(_sizes(given, "", 0))):
        if values > MAX_VALUES:
            raise InputError(f"The settings hold more than the limit of {MAX_VALUES:,} values.")
        if size > MAX_SIZE:
            raise InputError(f"The settings hold more than the limit of {MAX_SIZE:,} characters.")


def _sizes(value: Any, name: str, depth: int) -> Iterator[int]:
    """The characters of the value, and of each one inside it with its key."""
    if excess := _excess(value, name, depth):
        raise InputError(f"{excerpt(name) or 'settings'} {excess}")
    if isinstance(value, Mapping):
        yield sum(map(len, value))
        for key, inner in value.items():
            yield from _sizes(inner, f"{name}.{key}" if name else key, depth + 1)
    elif isinstance(value, list | tuple | set):
        yield 0
        for inner in value:
            yield from _sizes(inner, name, depth + 1)
    else:
        yield len(value) if isinstance(value, str | bytes) else 0


def _excess(value: Any, name: str, depth: int) -> str | None:
    if depth > MAX_DEPTH:
        return TOO_DEEP
    if len(name) > MAX_KEY:
        return f"is a key of {len(name):,} characters, and the limit is {MAX_KEY:,}."
    if isinstance(value, str | bytes) and len(value) > MAX_TEXT:
        return f"has {len(value):,} characters, and the limit is {MAX_TEXT:,}."
    if isinstance(value, Mapping | list | tuple | set) and len(value) > MAX_ENTRIES:
        return f"has {len(value):,} entries, and the limit is {MAX_ENTRIES:,}."
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        return "has a key that is not text."
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        return f"is an integer beyond the limit of {MAX_INTEGER_BITS} bits."
    return None
