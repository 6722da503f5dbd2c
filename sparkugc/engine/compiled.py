"""The one way in which loops are compiled."""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from sparkugc.engine.blocks import Array
from sparkugc.engine.code_cache import CodeCache

# Rows are asked of the memory this far ahead of their use.
AHEAD = 8
FLOATS_IN_A_CACHE_LINE = 16


def compiled[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile with numba, on one thread, keeping the machine code on disk where possible."""
    dispatcher = numba.njit(error_model="numpy", **options)(function)
    dispatcher._cache = CodeCache(function)
    compile_signature = dispatcher.compile

    def compile_in_turn(signature: Any) -> Any:
        with dispatcher._cache.locked():
            return compile_signature(signature)

    dispatcher.compile = compile_in_turn
    return cast(Function, dispatcher)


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
