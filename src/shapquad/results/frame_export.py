"""Build data frames in the library that the caller's data came in."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats
from shapquad.data import FrameTable, as_table, is_sparse
from shapquad.data.cells import objects
from shapquad.results.result import Result


def frame_library(data: Any) -> Any:
    """A frame's Narwhals Implementation. For other data, that of the first library installed."""
    import narwhals.stable.v2 as nw

    if data is not None and isinstance(table := as_table(data), FrameTable):
        return table.frame.implementation
    for name in ("pandas", "polars", "pyarrow"):
        if find_spec(name):
            return nw.Implementation.from_string(name)
    raise ImportError("A data frame needs pandas, polars or PyArrow: pip install pandas")


def make_frame(columns: Iterable[tuple[str, Any]], like: Any = None, row_index: Any = None) -> Any:
    """A frame of named arrays in the library of `like`. Object arrays hold text or None."""
    import narwhals.stable.v2 as nw

    named = distinct_columns(columns)
    library = frame_library(like)
    if library.is_pandas_like():
        return library.to_native_namespace().DataFrame(named, index=row_index)
    for name, values in named.items():
        if values.dtype == object:
            named[name] = nw.new_series(name, values.tolist(), nw.String(), backend=library)
    return nw.from_dict(named, backend=library).to_native()


def name_column(names: Sequence[Hashable]) -> NDArray[Any]:
    """Names as one column of a frame: integers if all are, else text."""
    if names and all(isinstance(name, int | np.integer | np.bool_) for name in names):
        return np.array(names)
    return objects([str(name) for name in names])


def distinct_columns(
    columns: Iterable[tuple[str, Any]], reserved: Iterable[str] = ()
) -> dict[str, Any]:
    """The columns by name, with underscores added to names that are reserved or come again.

    Letter case is ignored in reserved names, as SQL engines and Spark ignore it.
    """
    columns = list(columns)
    forbidden = {name.casefold() for name in reserved}
    wanted = {name.casefold() for name, _ in columns}
    named = {}
    for name, values in columns:
        if name in named or name.casefold() in forbidden:
            while name in named or name.casefold() in forbidden or name.casefold() in wanted:
                name += "_"
        named[name] = values
    return named


def columns_by_output(
    names: Iterable[Hashable], values: Any, result: Result
) -> Iterator[tuple[str, Floats]]:
    """Name the columns of `(n, len(names))` values or, with an output axis, of each output's."""
    suffixes = [f"_{output}" for output in result.output_axis or []] or [""]
    titles = [f"{name}{suffix}" for name in names for suffix in suffixes]
    if not is_sparse(values):
        planes = values if values.ndim == 3 else values[:, :, None]
        for position, title in enumerate(titles):
            yield title, planes[:, *divmod(position, len(suffixes))]
        return
    stored = values.reshape(len(result), len(titles)).tocsc()
    for title, start, stop in zip(titles, stored.indptr[:-1], stored.indptr[1:], strict=True):
        column = np.zeros(len(result))
        column[stored.indices[start:stop]] = stored.data[start:stop]
        yield title, column


def long_entries(values: Any) -> tuple[tuple[NDArray[np.intp], ...], Floats]:
    """The coordinates and value of every entry (if sparse, every stored one), row by row."""
    if not is_sparse(values):
        return tuple(axis.ravel() for axis in np.indices(values.shape)), values.ravel()
    stored = values.tocoo()
    order = np.lexsort(stored.coords[::-1])
    return tuple(axis[order].astype(np.intp) for axis in stored.coords), stored.data[order]
