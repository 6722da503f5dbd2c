"""The one way in which loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, **options: Any) -> Function:
    """Compile with numba, on one thread, keeping the machine code on disk where possible."""
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy", **options)(function))
    except RuntimeError:
        # numba refuses to cache when neither the package nor HOME is writable.
        return cast(Function, numba.njit(error_model="numpy", **options)(function))


def compiled_unordered(function: Function) -> Function:
    """Also lets the compiler regroup a sum of floats, which it must do to vectorise it."""
    return compiled(function, fastmath={"reassoc", "contract"}, _nrt=False)


def compiled_leaf(function: Function) -> Function:
    """For a small function that allocates nothing. Counting references to its arrays would cost more than its work."""
    return compiled(function, _nrt=False)
