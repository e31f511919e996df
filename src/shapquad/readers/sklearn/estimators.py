"""What the readers of all scikit-learn estimators share."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.errors import ModelWasEdited
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.form import Form
from shapquad.models.heads import OneHot
from shapquad.models.links import Identity, Link, NoResponse
from shapquad.models.reading import Reading, may_borrow
from shapquad.models.recoding import Categories
from shapquad.models.schemas import PREDICTED_CLASS, InputSchema, OutputSchema
from shapquad.readers.common.combining import apply_head
from shapquad.readers.common.containers import as_numbers
from shapquad.readers.common.refusals import not_fitted, unsupported

# These large attributes are not copied, since no prediction of a mean reads them.
_NOT_FOR_PREDICTING = frozenset({"L_", "cv_results_", "oob_decision_function_", "oob_prediction_"})
ONE_CLASS_OUTPUT = OutputSchema(
    "decision function", Identity(), "decision function", is_outlier_score=True
)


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


def class_schema(model: Any, scale: str, link: Link | NoResponse, has_axis: bool) -> OutputSchema:
    """A classifier's outputs: one for each class or, without an output axis, the last class's."""
    classes = class_labels(model)
    outputs = OutputSchema.of_classifier(scale, link)
    return outputs.with_classes(classes, len(classes) if has_axis else 1)


def probability_schema(model: Any) -> OutputSchema:
    """The probabilities of all classes or, if there are two, of the positive one."""
    return class_schema(model, "probability", Identity(), has_axis=len(model.classes_) != 2)


def predicted_class(model: Any, position: Reading) -> Reading:
    """Outputs that are 1 for the class at `position` and else 0, shaped as `probability_schema`."""
    n_classes = len(model.classes_)
    codes = np.arange(1 if n_classes == 2 else 0, n_classes, dtype=np.float64)
    outputs = PREDICTED_CLASS.with_classes(class_labels(model), len(codes))
    return replace(apply_head(position, OneHot(codes), len(codes)), outputs=outputs)


def require_two_classes(model: Any) -> None:
    if len(model.classes_) < 2:
        raise unsupported(model, "it was fitted on one class", "Fit it on at least two")


def column_inputs(model: Any, encoder: ColumnEncoder) -> InputSchema:
    """The inputs of a tree model that reads them through `encoder`."""
    recodings = encoder.categories.items()
    return InputSchema(
        count=n_inputs(model),
        encode=encoder,
        sources=encoder.sources,
        names=input_names(model),
        labels={source: by.codes for source, by in recodings if isinstance(by, Categories)},
    )


def numeric_reading(
    model: Any, form: Form, own_output: Callable[[Table], Any], outputs: OutputSchema | None = None
) -> Reading:
    """The reading of a linear or kernel model, which takes every input as a plain number."""
    names = input_names(model)
    return Reading.of_plain_numbers(form, names, outputs=outputs, own_output=own_output)


def snapshot(model: Any, trees: list[Any]) -> Any:
    """A quiet, single-threaded copy, which predicts the same whatever is done to the model.

    `partial_fit` and warm starts write to fitted arrays, some of which are the caller's own.
    The nodes of its `trees` are shared, since they can take gigabytes and no fit edits them.
    """
    twin = copy.copy(model)
    attributes = vars(twin)
    # Other attributes are shared, since a subclass may add a lock or a connection.
    state = {
        name: value
        for name, value in attributes.items()
        if type(value).__module__.partition(".")[0] in ("numpy", "scipy", "sklearn")
        or (type(value) is list and name.strip("_") != name)
    }
    copied = {id(tree): copy.copy(tree) for tree in trees} | {id(t.tree_): t.tree_ for t in trees}
    # `deepcopy` takes several times as long for histogram boosting's trees.
    for tree in chain.from_iterable(state.get("_predictors", ())):
        copied[id(tree)] = own = object.__new__(type(tree))
        vars(own).update({name: copy.copy(array) for name, array in vars(tree).items()})
    needed = {name: state[name] for name in state.keys() - _NOT_FOR_PREDICTING}
    attributes.update(copy.deepcopy(needed, copied))
    attributes.update({k: v for k, v in (("n_jobs", 1), ("verbose", 0)) if k in attributes})
    return twin


class MethodOutput:
    """Calls one method of a copy of an estimator on a table, as a `Reading.own_output`.

    Args:
        rows_of: Makes the method's argument, which must have no column names. The default, an
            array or a sparse matrix of numbers, is several times cheaper than a data frame.
    """

    def __init__(
        self, model: Any, method: str, rows_of: Callable[[Table], Any] = as_numbers
    ) -> None:
        members = getattr(model, "estimators_", [model])
        members = members.flat if isinstance(members, np.ndarray) else members
        trees = [member for member in members if hasattr(member, "tree_")]
        self.model, self._trees = snapshot(model, trees), [tree.tree_ for tree in trees]
        self._checksum = _checksum(self._trees)
        self.method, self.rows_of = method, rows_of
        vars(self.model).pop("feature_names_in_", None)

    def __call__(self, table: Table, **options: Any) -> Any:
        """The method's result, with the probabilities of several targets laid end to end."""
        if not may_borrow.get() and _checksum(self._trees) != self._checksum:
            raise ModelWasEdited
        output = getattr(self.model, self.method)(self.rows_of(table), **options)
        return np.column_stack(output) if isinstance(output, list) else output


@dataclass(frozen=True, eq=False)
class ClassOutput:
    """A `predict_proba` in the shape of `probability_schema`."""

    predict_proba: Callable[[Any], Any]

    def __call__(self, rows: Any) -> Floats:
        probabilities = np.asarray(self.predict_proba(rows))
        return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities


def _checksum(trees: list[Any]) -> int:
    """Changes if the user writes to the nodes of one of these trees."""
    total = 0
    for tree in trees:
        nodes = tree.__getstate__()["nodes"]
        total = zlib.crc32(np.ascontiguousarray(tree.value).data, total)
        total = zlib.crc32(nodes["threshold"].copy(), total)
        total = zlib.crc32(nodes["left_child"] ^ nodes["feature"] << 32, total)
    return total


def variance_power(loss: Any) -> float | None:
    """The power of the Tweedie distribution whose deviance is this loss of scikit-learn's."""
    named = {"HalfPoissonLoss": 1.0, "HalfGammaLoss": 2.0}
    return named.get(type(loss).__name__, getattr(loss.closs, "power", None))
