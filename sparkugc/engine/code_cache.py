"""Where compiled loops are kept. It is numba's cache, which here also reads what a read-only install has brought."""

import fcntl
import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock

# A processor's name and features. An image is built on another machine than it runs on, and any server has these.
PORTABLE = ("x86-64-v3", "+avx2,+bmi2,+f16c,+fma") if platform.machine() == "x86_64" else ("generic", "")


class _ReadOnlyLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        """numba would refuse a folder that it cannot write to."""


class _Anywhere(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (*caching.CacheImpl._locator_classes, _ReadOnlyLocator)


class CodeCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Anywhere

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # numba watches only the function's own file, though its machine code holds loops and constants of others.
        stamp, name = _digest_with_imports(function.__module__), self._impl.filename_base
        in_package = Path(function.__code__.co_filename).with_name("__pycache__")
        self._cache_file, self._in_package = (
            caching.IndexDataCacheFile(folder, name, stamp) for folder in (self.cache_path, in_package)
        )

    def signatures(self) -> list[Any]:
        return [signature for signature, *_ in self._cache_file._load_index()]

    def load_overload(self, signature: Any, context: Any) -> Any:
        if found := super().load_overload(signature, context):
            return found
        _, (system, *processor), code = self._index_key(signature, context.codegen())
        can_run = set(PORTABLE[1].split(",")) - {""} <= set(processor[1].split(","))
        for target in (processor, *[PORTABLE] * can_run):
            if stored := self._in_package.load((signature, (system, *target), code)):
                return self._impl.rebuild(context, stored)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """So that one of a machine's workers compiles the loop, and the others then load it."""
        # numba's own lock comes first, as it does when one loop calls another.
        with global_compiler_lock, ExitStack() as stack:
            with suppress(OSError):
                lock = os.open(f"{self.cache_path}/{self._impl.filename_base}.lock", os.O_CREAT | os.O_RDWR, 0o666)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


@cache
def _digest_with_imports(module: str) -> bytes:
    """Of the module's source, and that of all the package's modules from which it imports."""
    source = (Path(__file__).parents[2] / f"{module.replace('.', '/')}.py").read_bytes()
    imported = (name.decode() for name in re.findall(rb"^from (sparkugc\.\S+) import", source, re.MULTILINE))
    return sha256(b"".join([source, *map(_digest_with_imports, imported)])).digest()
