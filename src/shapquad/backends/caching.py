"""Numba's disk cache, without its two ways of loading the wrong code.

Numba watches only the file that holds a loop, so after an upgrade it would run old copies of the
helpers inlined from other files. And it numbers a loop's variants as they are saved, so two
processes that compile different ones at once can swap them. Here a file's name is a hash of all
that its code depends on.
"""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile


@cache
def _digest_of_sources(folder: Path) -> str:
    """A loop draws on its own folder, and on the shared modules beside this one."""
    digest = hashlib.sha256()
    for source in sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")}):
        digest.update(source.read_bytes())
    return digest.hexdigest()


class _FileForEachVariant(IndexDataCacheFile):
    def _name(self, key: Any) -> str:
        identity = repr((key, self._source_stamp, numba.__version__, numba.config.BOUNDSCHECK))
        return self._data_name(int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8]))

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk costs the next process time, and nothing else
            self._save_data(self._name(key), data)

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            return self._load_data(self._name(key))


class DiskCache(FunctionCache):
    """Raises RuntimeError if no cache directory is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        sources = _digest_of_sources(Path(inspect.getfile(function)).parent)
        self._cache_file = _FileForEachVariant(self.cache_path, self._impl.filename_base, sources)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """As Numba's, but without importing its whole library first, which takes 0.2 s.

        Only compiling needs that library, and compiling loads it for itself.
        """
        return self._load_overload(signature, context)
