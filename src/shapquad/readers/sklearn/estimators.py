"""What the readers of all scikit-learn estimators share."""

from __future__ import annotations

import copy
import sys
import zlib
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from itertools import combinations
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from shapquad.data import FrameTable, SparseTable, Table
from shapquad.data.cells import are_numbers
from shapquad.errors import ModelWasEdited
from shapquad.readers import not_fitted

# Large attributes that no prediction of a mean reads. L_ is square in the training rows.
_NOT_FOR_PREDICTING = frozenset({"L_", "cv_results_", "oob_decision_function_", "oob_prediction_"})


def library_class(model: Any) -> type:
    """The model's own class or, for a subclass, its nearest estimator class in scikit-learn."""
    ancestors = [c for c in type(model).__mro__ if c.__module__.startswith("sklearn.")]
    return next((c for c in ancestors if hasattr(c, "fit")), ancestors[0])


def require_fitted(model: Any) -> None:
    try:
        check_is_fitted(model)
    except NotFittedError:
        raise not_fitted(model) from None


def input_names(model: Any) -> tuple[str, ...] | None:
    """The names of the columns that the model was fitted on, if they had any."""
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else tuple(map(str, names))


def n_inputs(model: Any) -> int:
    return int(model.n_features_in_)


def class_labels(model: Any) -> tuple[Any, ...]:
    """A classifier's labels as Python objects."""
    return tuple(np.asarray(model.classes_).tolist())


def class_outputs(model: Any, *, has_output_axis: bool = True) -> dict[str, Any]:
    """A classifier's `Reading` fields. Without an output axis, the output is the last class's."""
    classes = class_labels(model)
    return {
        "output_names": classes if has_output_axis else classes[-1:],
        "is_classifier": True,
        "classes": classes,
        "response_scale": "probability",
    }


def pair_names(classes: Iterable[Any]) -> tuple[str, ...]:
    """Names for a support vector classifier's one-vs-one scores."""
    return tuple(f"{first} vs {second}" for first, second in combinations(classes, 2))


def target_class_names(classes_by_target: Iterable[Iterable[Any]]) -> tuple[str, ...]:
    """Names for the classes of several targets, laid end to end: "y0=no", "y0=yes", "y1=low"."""
    return tuple(
        f"y{target}={label}"
        for target, classes in enumerate(classes_by_target)
        for label in classes
    )


def as_input(table: Table, names: tuple[str, ...] | None) -> Any:
    """The table as an estimator that was fitted on `names` takes it, with column types kept.

    That is a data frame with exactly these names or, without names, an array or a sparse matrix.
    """
    if names is None:
        if isinstance(table, SparseTable):
            return _with_short_indices(table.native)
        if table.names is None:
            return table.native
        array = table.frame.to_numpy() if isinstance(table, FrameTable) else table.native
        if array.dtype != object:
            return array
        is_numeric = (
            all(table.has_number_types()) if isinstance(table, FrameTable) else are_numbers(array)
        )
        return as_numbers(table) if is_numeric else array
    if isinstance(table, FrameTable):
        renaming = {old: new for old, new in zip(table.names, names, strict=True) if old != new}
        return table.frame.rename(renaming).to_native() if renaming else table.native  # type: ignore[arg-type]
    array = table.native.toarray() if isinstance(table, SparseTable) else table.native
    # The model was fitted on a frame, so a frame library is there, and most likely loaded.
    if "pandas" in sys.modules or find_spec("pandas"):
        return import_module("pandas").DataFrame(array, columns=list(names)).infer_objects()
    columns = {name: array[:, position].tolist() for position, name in enumerate(names)}
    return nw.from_dict(columns, backend="polars").to_native()


def as_numbers(table: Table) -> Any:
    """A table of numbers as a float64 array or a sparse matrix, whatever holds it."""
    if isinstance(table, SparseTable):
        return _with_short_indices(table.native.astype(np.float64))
    return table.numbers(np.arange(table.n_columns), np.float64)


def snapshot(model: Any, trees: list[Any]) -> Any:
    """A quiet, single-threaded copy, which predicts the same whatever is done to the model.

    `partial_fit` and warm starts write to fitted arrays, some of which are the caller's own.
    The nodes of its `trees` are shared, since they can take gigabytes and no fit edits them.
    """
    twin = copy.copy(model)
    attributes = vars(twin)
    # What a subclass adds from elsewhere, such as a lock or a connection, may have no copy.
    state = {
        name: value
        for name, value in attributes.items()
        if type(value).__module__.partition(".")[0] in ("numpy", "scipy", "sklearn")
        or (type(value) is list and name.strip("_") != name)
    }
    copied = {id(tree): copy.copy(tree) for tree in trees} | {id(t.tree_): t.tree_ for t in trees}
    needed = {name: state[name] for name in state.keys() - _NOT_FOR_PREDICTING}
    attributes.update(copy.deepcopy(needed, copied))
    attributes.update({k: v for k, v in (("n_jobs", 1), ("verbose", 0)) if k in attributes})
    return twin


class OwnOutput:
    """Calls one method of an estimator on a table: a `Reading.own_output`.

    Args:
        numeric: Whether the estimator itself reads only numbers. It then gets a plain array or a
            sparse matrix, which is several times cheaper than a data frame. Pass False if it needs
            labels, or passes its input on to other estimators.
        dense: Whether it refuses sparse matrices.
    """

    def __init__(
        self, model: Any, method: str, *, numeric: bool = True, dense: bool = False
    ) -> None:
        members = getattr(model, "estimators_", [model])
        members = members.flat if isinstance(members, np.ndarray) else members
        trees = [member for member in members if hasattr(member, "tree_")]
        self.model, self._trees = snapshot(model, trees), [tree.tree_ for tree in trees]
        self._checksum = _checksum(self._trees)
        self.method = method
        self.numeric = numeric
        self.dense = dense
        if numeric:
            vars(self.model).pop("feature_names_in_", None)

    def __call__(self, table: Table) -> Any:
        rows = as_numbers(table) if self.numeric else as_input(table, input_names(self.model))
        if self.dense and hasattr(rows, "toarray"):
            rows = rows.toarray()
        return self.call(rows)

    def call(self, rows: Any) -> Any:
        """The method's result, with the probabilities of several targets laid end to end."""
        if _checksum(self._trees) != self._checksum:
            raise ModelWasEdited
        output = getattr(self.model, self.method)(rows)
        return np.column_stack(output) if isinstance(output, list) else output


def _checksum(trees: list[Any]) -> int:
    """Changes if the user writes to the nodes of one of these trees."""
    total = 0
    for tree in trees:
        nodes = tree.__getstate__()["nodes"]
        total = zlib.crc32(nodes["threshold"].copy(), zlib.crc32(tree.value, total))
        total = zlib.crc32(nodes["left_child"] ^ nodes["feature"] << 32, total)
    return total


def _with_short_indices(matrix: Any) -> Any:
    """scikit-learn's trees and support vector machines refuse 64-bit indices."""
    indices, starts = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return type(matrix)((matrix.data, indices, starts), shape=matrix.shape)
