"""Results as data frames in the caller's library, and as shap's own Explanation for its plots."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints
from shapquad.data import FrameTable, as_table, is_sparse
from shapquad.data.cells import objects
from shapquad.results.feature_data import is_numeric_matrix, own_columns, read_column
from shapquad.results.output_choice import WithOutputs
from shapquad.results.result import Result

ERROR_ENDING = "_standard_error"


def frame_library(data: Any) -> Any:
    """A frame's Narwhals Implementation, or a named library's, or else the first one installed."""
    import narwhals.stable.v2 as nw

    if isinstance(data, str):
        return nw.Implementation.from_string(data)
    if data is not None and isinstance(table := as_table(data), FrameTable):
        return table.frame.implementation
    for name in ("pandas", "polars", "pyarrow"):
        if find_spec(name):
            return nw.Implementation.from_string(name)
    raise ImportError("A data frame needs pandas, polars or PyArrow: pip install pandas")


class Coded(NamedTuple):
    """The column `labels[codes]`, which a frame's library makes without an object for each line."""

    labels: NDArray[Any]
    codes: Ints


def make_frame(
    columns: Iterable[tuple[str, Any]], like: Any = None, row_index: Any = None, copy: bool = True
) -> Any:
    """A frame of named arrays or `Coded` columns, in the library of `like`.

    Object arrays hold text or None. Without `copy`, the frame may keep the arrays themselves.
    """
    import narwhals.stable.v2 as nw

    library = frame_library(like)

    def column(cells: Any) -> Any:
        if isinstance(cells, Coded):
            return column(cells.labels)[cells.codes]
        if cells.dtype == object:
            return nw.new_series("", cells.tolist(), nw.String(), backend=library)
        return nw.new_series("", cells, backend=library)

    named = distinct_columns(columns)
    if not library.is_pandas_like():
        return nw.from_dict(
            {n: column(own) for n, own in named.items()}, backend=library
        ).to_native()
    pandas = library.to_native_namespace()
    named |= {n: _decoded(own, pandas) for n, own in named.items() if isinstance(own, Coded)}
    return _with_index(pandas.DataFrame(named, copy=copy), row_index)


def _decoded(column: Coded, pandas: Any) -> Any:
    """A Series of the type that pandas infers from the few labels, and not from all the lines."""
    labels = pandas.Series(column.labels)
    if isinstance(labels.dtype, np.dtype):
        return pandas.Series(column.labels[column.codes], dtype=labels.dtype, copy=False)
    return pandas.Series(labels.array.take(column.codes), copy=False)


def _with_index(frame: Any, row_index: Any) -> Any:
    if row_index is not None and frame_library(frame).is_pandas_like():
        frame.index = row_index
    return frame


def stacked_frames(frames: Sequence[Any], row_index: Any) -> Any:
    """Frames from `make_frame` without an index, one below the other."""
    import narwhals.stable.v2 as nw

    if len(frames) == 1:
        return _with_index(frames[0], row_index)
    whole = nw.maybe_reset_index(nw.concat(list(map(nw.from_native, frames))))
    return _with_index(whole.to_native(), row_index)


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


def titles_by_output(
    names: Iterable[Hashable], result: WithOutputs, ending: str = ""
) -> Iterator[str]:
    """Such as "Age" or, with an output axis, "Age_good" and "Age_bad"."""
    suffixes = [f"_{output}" for output in result.output_axis or []] or [""]
    return (f"{name}{suffix}{ending}" for name in names for suffix in suffixes)


def columns_by_output(
    names: Iterable[Hashable], values: Any, result: Result, ending: str = ""
) -> Iterator[tuple[str, Floats]]:
    """Name the columns of `(n, len(names))` values or, with an output axis, of each output's."""
    titles = list(titles_by_output(names, result, ending))
    if not is_sparse(values):
        planes = values if values.ndim == 3 else values[:, :, None]
        for position, title in enumerate(titles):
            yield title, planes[:, *divmod(position, planes.shape[2])]
        return
    stored = values.reshape(len(result), len(titles)).tocsc()
    for title, start, stop in zip(titles, stored.indptr[:-1], stored.indptr[1:], strict=True):
        column = np.zeros(len(result), stored.dtype)
        column[stored.indices[start:stop]] = stored.data[start:stop]
        yield title, column


def scale_column(result: Result, n_lines: int, label: str | None = None) -> list[tuple[str, Any]]:
    """A table's last column, "scale", if the caller has named the scale."""
    if not result.is_scale_named:
        return []
    return [("scale", objects([label or result.scale]).repeat(n_lines))]


def long_entries(values: Any) -> tuple[tuple[Ints, ...], Floats]:
    """New arrays of the coordinates and value of each entry (if sparse, stored one), row by row."""
    if not is_sparse(values):
        rows, *others = np.indices(values.shape, sparse=True)
        axes = [rows, *(axis.astype(np.min_scalar_type(-axis.size)) for axis in others)]
        coordinates = (np.broadcast_to(axis, values.shape).flatten() for axis in axes)
        return tuple(coordinates), values.flatten()
    stored = values.tocoo()
    order = np.lexsort(stored.coords[::-1])
    return tuple(axis[order].astype(np.intp) for axis in stored.coords), stored.data[order]


def shap_explanation(
    result: Result, values: Floats, errors: Floats | None = None, *further_groups: str
) -> Any:
    """A shap.Explanation of dense values, for the result's features and any further groups.

    shap computes with `data` and prints `display_data`, so categories go into the first as codes
    and into the second as text.
    """
    import shap

    data, texts = _data_and_texts(result, len(further_groups))
    display_data = None
    if texts:
        display_data = data.astype(object)
        for feature, text in texts.items():
            display_data[:, feature] = text
    outputs = result.output_axis
    return shap.Explanation(
        values,
        base_values=result.base_values.copy(),
        data=data,
        display_data=display_data,
        feature_names=[str(name) for name in (*result.feature_names, *further_groups)],
        output_names=None if outputs is None else [str(name) for name in outputs],
        error_std=errors,
    )


def _data_and_texts(result: Result, n_further: int) -> tuple[Floats, dict[int, Any]]:
    """A number for each row and feature, and the text to show for features that are no numbers."""
    columns = np.pad(own_columns(result), (0, n_further), constant_values=-1)
    data = np.zeros((len(result), len(columns)))
    texts: dict[int, Any] = dict.fromkeys(np.flatnonzero(columns < 0).tolist(), "group")
    features = np.flatnonzero(columns >= 0)
    if not len(features):
        return data, texts
    table = as_table(result.data)
    if is_numeric_matrix(table):
        data[:, features] = table.numbers(columns[features], np.float64)
        return data, texts
    for feature in features.tolist():
        column = read_column(table, columns[feature])
        if column.labels is None:
            data[:, feature] = column.numbers
        else:
            data[:, feature] = np.nan_to_num(column.numbers, nan=len(column.labels))
            texts[feature] = column.texts()
    return data, texts
