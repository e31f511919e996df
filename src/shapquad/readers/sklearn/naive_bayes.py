"""Reads naive Bayes. Its joint log-likelihood is a sum with one term for each feature.

With two classes the raw output is the difference of their log-likelihoods, which is the log-odds.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.data import Table, is_sparse
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.form import Form
from shapquad.models.heads import Chain
from shapquad.models.links import Sigmoid, Softmax
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema
from shapquad.models.sums import FormSum, SumPart
from shapquad.readers.common.containers import as_dense_numbers, as_numbers
from shapquad.readers.common.refusals import no_reader, unsupported
from shapquad.readers.sklearn.estimators import (
    MethodOutput,
    class_schema,
    input_names,
    library_class,
    n_inputs,
    require_two_classes,
)


def read(model: Any) -> Reading:
    kind, is_binary = library_class(model).__name__, len(model.classes_) == 2
    if kind not in _READERS:
        raise no_reader(model)
    require_two_classes(model)
    with np.errstate(all="ignore"):
        form, inputs, rows_of = _READERS[kind](model)
    link = Sigmoid() if is_binary else Softmax()
    return Reading(
        form=form,
        inputs=replace(inputs, names=input_names(model)),
        outputs=class_schema(model, "log-odds", link, has_axis=not is_binary),
        own_output=Chain(MethodOutput(model, "predict_joint_log_proba", rows_of), _contrast),
        # The library subtracts whole log-likelihoods, which can dwarf their difference.
        precision=np.float32,
    )


def _contrast(by_class: Floats) -> Floats:
    """(..., classes) as the raw outputs: all of them or, of two, the second less the first."""
    by_class = np.asarray(by_class, np.float64)
    return by_class[..., 1] - by_class[..., 0] if by_class.shape[-1] == 2 else by_class


def _require_finite(model: Any, *logarithms: Floats) -> None:
    if not all(np.isfinite(each).all() for each in logarithms):
        raise unsupported(
            model,
            "it holds a probability or a variance of 0, so its log-odds can be infinite",
            "Fit it with a positive alpha or var_smoothing, and no prior of 0",
        )


_Parts = tuple[Form, InputSchema, Callable[[Table], Any]]


def _line(model: Any, weights: Floats, intercept: Floats) -> LinearModel:
    """For (features, classes) weights."""
    _require_finite(model, weights, intercept)
    return LinearModel(_contrast(weights), _contrast(intercept))


def _read_multinomial(model: Any) -> _Parts:
    has_prior = library_class(model).__name__ != "ComplementNB"
    prior = model.class_log_prior_ if has_prior else np.zeros(len(model.classes_))
    form = _line(model, model.feature_log_prob_.T, prior)
    return form, InputSchema.of_plain_numbers(form), as_numbers


def _read_bernoulli(model: Any) -> _Parts:
    if_absent = np.log(1 - np.exp(model.feature_log_prob_))
    weights = (model.feature_log_prob_ - if_absent).T
    form = _line(model, weights, model.class_log_prior_ + if_absent.sum(axis=1))
    inputs = InputSchema.of_plain_numbers(form)
    if model.binarize is None:
        return form, inputs, as_numbers
    rows_of = _OwnFloats(inputs.encode)
    return form, replace(inputs, encode=Chain(rows_of, _Above(model.binarize))), rows_of


@dataclass(frozen=True, eq=False)
class _OwnFloats:
    """A table's checked numbers, in float32 if the library would compare them in that."""

    encode: Callable[[Table], Matrix]

    def __call__(self, table: Table) -> Matrix:
        numbers = self.encode(table)
        if hasattr(table.native, "dtype"):
            kinds = [table.native.dtype]
        else:
            kinds = [table.column(column).dtype for column in range(table.n_columns)]
        are_numbers = all(kind.kind in "biuf" for kind in kinds)
        is_narrow = are_numbers and np.result_type(*set(kinds)) == np.float32
        return numbers.astype(np.float32) if is_narrow else numbers


@dataclass(frozen=True)
class _Above:
    threshold: float

    def __call__(self, numbers: Matrix) -> Matrix:
        if is_sparse(numbers) and self.threshold < 0:
            raise ValueError("A BernoulliNB with a negative binarize takes no sparse matrix.")
        return (numbers > self.threshold).astype(np.float64)


def _read_gaussian(model: Any) -> _Parts:
    intercept = np.log(model.class_prior_) - 0.5 * np.log(2 * np.pi * model.var_).sum(axis=1)
    _require_finite(model, intercept)
    terms = _GaussianTerms(model.theta_.T.astype(np.float64), model.var_.T.astype(np.float64))
    return _sum_of_terms(model, terms, intercept, allows_negative=True)


@dataclass(frozen=True, eq=False)
class _GaussianTerms:
    """Each class keeps its own square: expanded, it would cancel where a variance is tiny."""

    means: Floats
    variances: Floats

    def __call__(self, numbers: Floats) -> Floats:
        return -0.5 * (numbers[:, :, None] - self.means) ** 2 / self.variances


def _read_categorical(model: Any) -> _Parts:
    tables = np.concatenate([table.T for table in model.feature_log_prob_])
    _require_finite(model, tables, model.class_log_prior_)
    terms = _CategoryTerms(tables, np.array([t.shape[1] for t in model.feature_log_prob_]))
    return _sum_of_terms(model, terms, model.class_log_prior_, allows_negative=False)


@dataclass(frozen=True, eq=False)
class _CategoryTerms:
    """`tables` is (categories, classes), with `counts[j]` categories for feature j, end to end."""

    tables: Floats
    counts: Any

    def __call__(self, numbers: Floats) -> Floats:
        if (numbers >= self.counts).any():
            row, column = np.argwhere(numbers >= self.counts)[0]
            raise ValueError(
                f"This CategoricalNB knows the categories 0 to {self.counts[column] - 1} in its "
                f"column {column}, and cannot predict for {numbers[row, column]:g}. Replace that, "
                f"or fit it with min_categories."
            )
        return self.tables[numbers.astype(np.intp) + np.cumsum(self.counts) - self.counts]


def _sum_of_terms(
    model: Any, terms_of: Callable[[Floats], Floats], intercept: Floats, allows_negative: bool
) -> _Parts:
    """The form's columns are the terms themselves: a run of all features for each raw output."""
    count, intercept = n_inputs(model), np.atleast_1d(_contrast(intercept))
    features, n_outputs = np.arange(count), len(intercept)
    numbers = ColumnEncoder(
        features, allows_nan=False, allows_infinity=False, allows_negative=allows_negative
    )
    encode = Chain(Chain(numbers, terms_of), _by_output)
    inputs = InputSchema(count=count, encode=encode, sources=np.tile(features, n_outputs))
    parts = tuple(
        SumPart(LinearModel(np.ones(count), own), output * count + features, weights[None])
        for output, (own, weights) in enumerate(zip(intercept, np.eye(n_outputs), strict=True))
    )
    form = parts[0].form if n_outputs == 1 else FormSum(parts, count * n_outputs, True)
    return form, inputs, as_dense_numbers


def _by_output(terms: Floats) -> Floats:
    n_rows, n_features, n_classes = terms.shape
    if n_classes == 2:
        return _contrast(terms)
    return terms.transpose(0, 2, 1).reshape(n_rows, n_classes * n_features)


_READERS: dict[str, Callable[[Any], _Parts]] = {
    "GaussianNB": _read_gaussian,
    "BernoulliNB": _read_bernoulli,
    "MultinomialNB": _read_multinomial,
    "ComplementNB": _read_multinomial,
    "CategoricalNB": _read_categorical,
}
