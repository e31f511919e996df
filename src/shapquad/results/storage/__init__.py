"""Results as plain Parquet files. docs/file-format.md describes the format."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shapquad.releases import require_supported
from shapquad.results.result import Result

# Endings that would make other programs misread a Parquet file.
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".json")


def save(result: Result, path: str | os.PathLike[str]) -> Path:
    """What `Result.save` does."""
    if (suffix := Path(path).suffix.lower()) in _OTHER_FORMATS:
        raise ValueError(
            f"save writes Parquet, and not {suffix}. Name the file .parquet, or write the table "
            f"that to_frame() gives."
        )
    _with_pyarrow("writing").save(result, path)
    return Path(path)


def load(path: str | os.PathLike[str], *, data: Any = None) -> Any:
    """The `Explanation` or `Interactions` that `save` or `shapquad explain` wrote to this file.

    It runs no code from the file.

    Args:
        data: The explained rows, in the file's order, for a file that was written without them.
    """
    return _with_pyarrow("reading").load(path, data)


def _with_pyarrow(module: str) -> Any:
    if not find_spec("pyarrow"):
        raise ImportError("Saving and loading results needs PyArrow: pip install pyarrow")
    loaded = import_module(f"{__name__}.{module}")
    require_supported("pyarrow")
    return loaded
