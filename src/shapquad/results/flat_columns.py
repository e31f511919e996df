"""An explanation as named columns of plain arrays: for frames, files and clusters alike."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shapquad.arrays import Floats, Ints
from shapquad.data import is_sparse
from shapquad.memory import require_memory
from shapquad.results.feature_values import describe_cells, read_cells
from shapquad.results.frames import distinct_columns, name_column
from shapquad.results.keys import require_count
from shapquad.results.values import largest_per_row, take_along

if TYPE_CHECKING:
    from shapquad.results.explanation import Explanation
    from shapquad.results.result import Result

Columns: TypeAlias = dict[str, NDArray[Any]]
Direction: TypeAlias = Literal["both", "up", "down"]

_SCORES = {"both": np.absolute, "up": np.positive, "down": np.negative}


def flat_columns(
    explanation: Explanation,
    output: ArrayLike | None = None,
    *,
    reasons: int = 0,
    direction: Direction = "both",
    reserved: Iterable[str] = (),
) -> Columns:
    """One column for each feature, then "base_value", "output" and any reasons.

    With an output axis there is one of each for every output, named like "Age_bad". A name that
    is taken gets underscores at its end; features have the first claim after `reserved`. Names
    and types depend only on the model and the arguments, so chunks of rows agree.

    Args:
        output: The model's output, shaped like `base_values`. By default `explanation.outputs`;
            where that is None, there is no "output" column.
        reasons: How many of each row's top reasons to add, as in `reason_columns`.
        reserved: The names of columns that the caller will put beside these.
    """
    if is_sparse(explanation.values):
        require_memory(
            8 * int(np.prod(explanation.values.shape)),
            "A dense column for each feature",
            "Use to_frame(long=True) or reasons(), or slice the rows or features first.",
        )
    reserved = list(reserved)
    own = columns_by_output(explanation.feature_names, explanation.values, explanation)
    columns = distinct_columns(own, reserved)
    added = total_columns(explanation, output)
    if reasons:
        added += reason_columns(explanation, reasons, direction).items()
    return columns | distinct_columns(added, [*reserved, *columns])


def total_columns(
    explanation: Explanation, output: ArrayLike | None = None
) -> list[tuple[str, NDArray[Any]]]:
    """The base value and output columns of `flat_columns`, before names are made distinct."""
    totals = {"base_value": explanation.base_values}
    if (output := explanation.outputs if output is None else output) is not None:
        totals["output"] = np.asarray(output, dtype=np.float64)
        if totals["output"].shape != explanation.base_values.shape:
            raise ValueError(
                f"output has shape {np.shape(output)}, not {explanation.base_values.shape}."
            )
    return list(columns_by_output(totals, np.stack(list(totals.values()), axis=1), explanation))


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


def long_columns(explanation: Explanation) -> Columns:
    """One line for each row, feature and output; for sparse values, for the stored ones."""
    (rows, features, *outputs), values = long_entries(explanation.values)
    numbers = np.full(len(values), np.nan)
    labels = np.full(len(values), None, dtype=object)
    for _, places, column in read_cells(explanation, rows, features):
        if column is not None and column.labels is None:
            numbers[places] = column.numbers
        elif column is not None:
            labels[places] = np.where(np.isnan(column.numbers), None, column.texts())  # type: ignore[call-overload]
    columns = {"row": rows, "feature": name_column(explanation.feature_names)[features]}
    if explanation.output_axis is not None:
        columns["output_name"] = name_column(explanation.output_axis)[outputs[0]]
    return columns | {"value": values, "feature_value": numbers, "feature_label": labels}


def reason_columns(
    explanation: Explanation,
    top: int = 3,
    direction: Direction = "both",
    output_name: Hashable | None = None,
) -> Columns:
    """Each row's `top` reasons: "reason_1" ("Job = freelance"), "reason_1_value", and so on.

    A row with fewer non-zero values in that direction is filled with "" and 0. With an output
    axis, "reasons_for" comes first and names the output: `output_name`, a binary classifier's
    positive class, or each row's highest class.
    """
    require_count("top", top)
    if direction not in _SCORES:
        raise ValueError(f'direction must be "both", "up" or "down", not {direction!r}.')
    top = min(top, len(explanation.feature_names))
    columns: Columns = {}
    highest_class = explanation.is_classifier and explanation.needs_output_name
    if highest_class and output_name is None and (outputs := explanation.outputs) is not None:
        classes = outputs.argmax(axis=1)
        columns["reasons_for"] = name_column(explanation.output_axis or [])[classes]
        features: Ints = np.empty((len(classes), top), np.intp)
        values: Floats = np.empty(features.shape)
        for position in np.unique(classes):
            rows = np.flatnonzero(classes == position)
            plane = take_along(take_along(explanation.values, -1, int(position)), 0, rows)
            features[rows], values[rows] = largest_per_row(plane, top, _SCORES[direction])
    else:
        shown = explanation.single_output(output_name)
        if explanation.output_axis is not None:
            columns["reasons_for"] = name_column(shown.output_names or []).repeat(len(shown))
        features, values = largest_per_row(shown.values, top, _SCORES[direction])
    texts = np.full(features.shape, "", dtype=object)
    found = features >= 0
    texts[found] = describe_cells(explanation, np.nonzero(found)[0], features[found])
    for place in range(top):
        columns[f"reason_{place + 1}"] = texts[:, place]
        columns[f"reason_{place + 1}_value"] = values[:, place]
    return columns
