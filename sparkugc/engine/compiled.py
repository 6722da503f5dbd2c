"""The one way in which loops are compiled."""

import re
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from sparkugc.engine.blocks import Array

# Rows are asked of the memory this far ahead of their use.
AHEAD = 8
FLOATS_IN_A_CACHE_LINE = 16


def compiled[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile with numba, on one thread, keeping the machine code on disk where possible."""
    try:
        dispatcher = numba.njit(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:
        # numba refuses to cache when neither the package nor HOME is writable.
        return cast(Function, numba.njit(error_model="numpy", **options)(function))
    # numba watches only the function's own file, though its machine code holds loops and constants of others.
    index = dispatcher._cache._cache_file
    index._source_stamp = index._source_stamp, _digest_with_imports(function.__module__)
    return cast(Function, dispatcher)


@cache
def _digest_with_imports(module: str) -> bytes:
    """Of the module's source, and that of all the package's modules from which it imports."""
    source = (Path(__file__).parents[2] / f"{module.replace('.', '/')}.py").read_bytes()
    imported = (name.decode() for name in re.findall(rb"^from (sparkugc\.\S+) import", source, re.MULTILINE))
    return sha256(b"".join([source, *map(_digest_with_imports, imported)])).digest()


def compiled_unordered[Function: Callable[..., Any]](function: Function) -> Function:
    """Also lets the compiler regroup a sum of floats, which it must do to vectorise it."""
    return compiled(function, fastmath={"reassoc", "contract"}, _nrt=False)


def compiled_leaf[Function: Callable[..., Any]](function: Function) -> Function:
    """For a small function that allocates nothing. Passing its arrays, and counting references to them, would cost
    more than its work."""
    return compiled(function, _nrt=False, forceinline=True)


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing_context: Any, array: Any, place: Any) -> Any:
    """In a compiled loop: start loading the entry at this place of a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        for_reading_from_any_cache = [cgutils.int32_t(value) for value in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *for_reading_from_any_cache])

    return numba.void(array, numba.intp), generate


@compiled_unordered
def prefetch_row(table: Array, rows: Array, place: int) -> None:
    """For a loop over `rows` that is at this place."""
    first, column = rows[min(place + AHEAD, len(rows) - 1)] * table.shape[1], 0
    while column <= table.shape[1]:
        _prefetch(table, first + column)
        column += FLOATS_IN_A_CACHE_LINE
