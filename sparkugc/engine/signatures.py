"""The types with which runs call each compiled loop, so that `sparkugc compile` can compile it without a run.

`make signatures` writes signatures.json from what the tests have compiled. A loop or a type that the file lacks is
compiled when it is first called.
"""

import json
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numba
from numba import types
from numba.extending import is_jitted

FILE = Path(__file__).with_name("signatures.json")


def recorded() -> dict[str, list[Any]]:
    """By each loop's MODULE:NAME."""
    return dict(json.loads(FILE.read_bytes()))


def compile_loop(name: str, signatures: list[Any]) -> None:
    try:
        loop = resolve_name(name)
    except ModuleNotFoundError:
        # As in an archive that leaves torch to the nodes.
        return
    for signature in signatures:
        loop.compile(tuple(map(as_type, signature)))


def as_type(described: Any) -> Any:
    match described:
        case {"tuple": str(name), "of": fields}:
            return types.BaseTuple.from_types(list(map(as_type, fields)), resolve_name(name))
        case [*fields]:
            return types.BaseTuple.from_types(list(map(as_type, fields)))
        case str() if " " in described:
            element, dimensions, layout, access = described.split()
            return types.Array(as_type(element), int(dimensions), layout, readonly=access == "r")
        case str():
            return getattr(numba, described)
    return types.literal(described)


def describe(kind: Any) -> Any:
    match kind:
        case types.BaseNamedTuple():
            name = f"{kind.instance_class.__module__}:{kind.instance_class.__name__}"
            return {"tuple": name, "of": list(map(describe, kind))}
        case types.BaseTuple():
            return list(map(describe, kind))
        case types.Array():
            return f"{kind.dtype} {kind.ndim} {kind.layout} {'w' if kind.mutable else 'r'}"
        case types.Literal():
            return kind.literal_value
    return str(kind)


def loops() -> Iterator[tuple[str, Any]]:
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py")):
        if b"\n@compiled" in path.read_bytes():
            module = import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
            for name, loop in vars(module).items():
                if is_jitted(loop) and loop.py_func.__module__ == module.__name__:
                    yield f"{module.__name__}:{name}", loop


if __name__ == "__main__":
    found = {name: [list(map(describe, each)) for each in loop._cache.signatures()] for name, loop in loops()}
    lines = (f'"{name}": [{", ".join(sorted(set(map(json.dumps, own))))}]' for name, own in found.items() if own)
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
