"""A disk cache for compiled loops that loads the right code or none.

Numba's own watches only the file that holds a loop, so after an upgrade it would run old copies of
the helpers inlined from other files. It numbers a loop's variants as they are saved, so two
processes that compile different ones at once can swap them. And it runs whatever a file holds.

Here each variant has one file, which starts with a checksum of its code and of all that the code
depends on. A stale or damaged file fails that check, so the loop is compiled and saved over it.
"""

import hashlib
import pickle
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.serialize import dumps
from numba.misc.appdirs import AppDirs

from shapquad.files import whole_file

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def _digest_of_sources(path: Path) -> bytes:
    """A hash of the modules in a folder, which may lie in a zip archive."""
    folder: Any = path
    if not path.is_dir():
        archive = next(parent for parent in path.parents if parent.is_file())
        folder = zipfile.Path(archive).joinpath(*path.relative_to(archive).parts)
    sources = {file.name: file for file in folder.iterdir() if file.name.endswith(".py")}
    if not sources:
        raise FileNotFoundError(f"{path} has no sources by which to tell that code is stale.")
    return hashlib.sha256(b"".join(sources[name].read_bytes() for name in sorted(sources))).digest()


def _cache_folders(sources: Path) -> list[Path]:
    """Where the code of a folder's loops may be kept, best first.

    All are read, even those that cannot be written, as in a container image that compiled ahead.
    """
    own = f"{sources.name}_{hashlib.sha256(bytes(sources)).hexdigest()[:16]}"
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, own)]
    return [sources / "__pycache__", Path(AppDirs("numba", appauthor=False).user_cache_dir, own)]


class DiskCache(NullCache):
    """The cache of one loop. Only the constructor raises, as when the sources are missing.

    A later failure, such as a full disk or a change in Numba's internals, costs a compilation.
    """

    def __init__(self, function: Callable[..., Any], needs_runtime: bool) -> None:
        # Its own constructor only looks for a folder, and fails if none is writable.
        self._format, self._needs_runtime = object.__new__(CompileResultCacheImpl), needs_runtime
        source = Path(function.__globals__["__file__"]).absolute()
        self._folders = _cache_folders(source.parent)
        self._name = f"{source.stem}.{function.__name__}"
        # Only these two folders are watched, so a loop may inline code from no others.
        self._sources = b"".join(map(_digest_of_sources, (source.parent, Path(__file__).parent)))

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in self._folders:
            with suppress(Exception):
                path = folder / self._file_name(signature, context.codegen())
                content = path.read_bytes()
                checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
                if checksum == self._checksum(path, code):
                    if self._needs_runtime:  # loading it loads all of Numba's library, in 0.2 s
                        context.refresh()
                    return self._format.rebuild(context, pickle.loads(code))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        for folder in self._folders:
            with suppress(Exception):
                if self._format.check_cachable(result):
                    path = folder / self._file_name(signature, result.codegen)
                    code = dumps(self._format.reduce(result))
                    folder.mkdir(parents=True, exist_ok=True)
                    with whole_file(path) as draft:
                        draft.write_bytes(self._checksum(path, code) + code)
                return

    def _file_name(self, signature: Any, codegen: Any) -> str:
        """Environments and processors that share a folder each have files of their own."""
        releases = sys.version, numba.__version__, llvmlite.__version__
        target = codegen.magic_tuple(), numba.config.BOUNDSCHECK, self._needs_runtime
        variant = hashlib.sha256(repr((signature, releases, target)).encode()).hexdigest()
        return f"{self._name}.{variant[:16]}.nbc"

    def _checksum(self, path: Path, code: bytes) -> bytes:
        return hashlib.sha256(self._sources + path.name.encode() + code).digest()
