"""Write a file whole or not at all."""

from __future__ import annotations

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft's path, and move the draft to `path` if the block ends without an error.

    The draft has the same name as `path`, so that writers can go by its suffix. Enter the block
    before the long work: a path that cannot be written is then refused at once.

    A new file gets the rights that its folder gives, and a replaced one keeps its own.
    """
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it exists and is not a regular file.")
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: the folder {target.parent} is read-only.")
    # Beside the target, because a rename is atomic only within one file system.
    folder = target.parent / f".shapquad-{secrets.token_hex(8)}"
    try:
        # An existing file may be private, so its draft is. A new file's draft must not be: Windows
        # reads 0o700 as rights for the owner alone, which a file inherits and keeps when it moves.
        folder.mkdir(0o700 if target.exists() else 0o755)
        yield (draft := folder / target.name)
        if target.exists():
            _replace_keeping_rights(target, draft)
        else:
            draft.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _replace_keeping_rights(target: Path, draft: Path) -> None:
    if sys.platform == "win32":
        # Unlike a rename, this call gives the new file the access control list of the old one.
        replace_file = ctypes.WinDLL("kernel32", use_last_error=True).ReplaceFileW
        if not replace_file(str(target), str(draft), None, 0, None, None):
            raise ctypes.WinError(ctypes.get_last_error())
    else:
        shutil.copymode(target, draft)
        draft.replace(target)
