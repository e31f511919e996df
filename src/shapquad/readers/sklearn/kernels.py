"""Reads support vector machines, kernel ridge regression and Gaussian processes."""

from __future__ import annotations

import operator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shapquad.arrays import Floats, Matrix, starts_of
from shapquad.data import Table, as_table, is_sparse
from shapquad.models.links import NoResponse
from shapquad.models.products import LinearModel, ProductModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.refusals import no_reader, not_fitted, unsupported
from shapquad.readers.sklearn.estimators import (
    ONE_CLASS_OUTPUT,
    MethodOutput,
    as_dense_numbers,
    as_numbers,
    class_labels,
    library_class,
    numeric_reading,
    pair_names,
)
from shapquad.readers.sklearn.kernel_sums import KernelProduct, expand_kernel, not_a_product

_EPSILON = float(np.finfo(np.float64).eps)
# Errors in a kernel's value: what the guard allows in float64, and about what it does in float32.
_HARMLESS_KERNEL_ERROR, _MOST_KERNEL_ERROR = 1e-10, 1e-5
_MOST_OUTPUT_ERROR = 1e-6  # as a share of the outputs: a float32 model is no better


def read(model: Any) -> Reading:
    kind = library_class(model).__name__
    if kind == "KernelRidge":
        return _read_kernel_ridge(model)
    if kind == "GaussianProcessRegressor":
        return _read_process_regressor(model)
    if kind == "GaussianProcessClassifier":
        return _read_process_classifier(model)
    if not hasattr(model, "support_vectors_"):
        raise no_reader(model)
    return _read_support_vector_machine(model, kind)


def _read_support_vector_machine(model: Any, kind: str) -> Reading:
    if model.kernel not in ("rbf", "linear"):
        raise not_a_product(model, model.kernel, '"rbf" or "linear"')
    dual = model.dual_coef_.toarray() if is_sparse(model.dual_coef_) else model.dual_coef_
    is_regression = kind.endswith("SVR")
    method = "predict" if is_regression else "decision_function"
    own_output = MethodOutput(model, method, as_numbers if model._sparse else as_dense_numbers)
    outputs = OutputSchema() if is_regression else ONE_CLASS_OUTPUT
    coefficients = dual[0] if dual.size else np.zeros(0)
    if kind.endswith("SVC"):
        classes = class_labels(model)
        link = NoResponse(
            "a support vector classifier fits its probabilities apart from its scores"
        )
        outputs = OutputSchema("decision function", link, "decision function", is_classifier=True)
        outputs = outputs.with_classes(classes, 1)
        if len(classes) > 2:
            coefficients = _one_vs_one(dual, model.n_support_)
            own_output.model.decision_function_shape = "ovo"
            outputs = replace(outputs, names=pair_names(classes), is_one_vs_one=True)
    centres = model.support_vectors_
    form: ProductModel | LinearModel = (
        LinearModel.from_centres(centres, coefficients, model.intercept_)
        if model.kernel == "linear"
        else ProductModel(centres, coefficients, gamma=model._gamma, intercept=model.intercept_)
    )
    return numeric_reading(model, form, own_output, outputs)


def _one_vs_one(dual: Floats, n_support: Any) -> Floats:
    """A column for each pair i < j, in which class i's vectors use row j - 1, and j's row i."""
    starts = starts_of(n_support)
    pairs = list(combinations(range(len(n_support)), 2))
    coefficients = np.zeros((dual.shape[1], len(pairs)))
    for pair, (i, j) in enumerate(pairs):
        for label, row in ((i, j - 1), (j, i)):
            vectors = slice(starts[label], starts[label + 1])
            coefficients[vectors, pair] = dual[row, vectors]
    return coefficients


def _read_kernel_ridge(model: Any) -> Reading:
    centres, coefficients = model.X_fit_, np.asarray(model.dual_coef_, np.float64)
    form: ProductModel | LinearModel
    if model.kernel == "linear":
        form = LinearModel.from_centres(centres, coefficients)
    elif model.kernel in ("rbf", "laplacian", "chi2"):
        gamma = 1 / centres.shape[1] if model.gamma is None else model.gamma
        form = ProductModel(centres, coefficients, model.kernel, gamma=gamma)
    elif type(model.kernel).__module__.startswith("sklearn.gaussian_process"):
        form = _sum_of_products(expand_kernel(model, model.kernel), centres, coefficients, 0.0)
    else:
        raise not_a_product(model, model.kernel, '"rbf", "laplacian", "chi2" or "linear"')
    rows_of = as_numbers if is_sparse(centres) else as_dense_numbers
    own_output = MethodOutput(model, "predict", rows_of)
    return replace(
        numeric_reading(model, form, own_output),
        precision=_precision_of_distances(model, gamma) if model.kernel == "rbf" else np.float64,
        inexact_reason=_cancellation(coefficients, own_output, centres),
    )


def _precision_of_distances(model: Any, gamma: float) -> DTypeLike:
    """scikit-learn finds |x - c|^2 as |x|^2 - 2 x.c + |c|^2, which cancels far from the origin."""
    centres = model.X_fit_
    squares = centres.multiply(centres) if is_sparse(centres) else np.square(centres, dtype=float)
    error = _EPSILON * gamma * squares.sum(axis=1).max()
    if error > _MOST_KERNEL_ERROR:
        raise unsupported(
            model,
            "its columns are so far from 0 that its own predict loses most of its digits",
            "Centre and scale them, as with a StandardScaler in a Pipeline, and fit it again",
        )
    return np.float32 if error > _HARMLESS_KERNEL_ERROR else np.float64


def _cancellation(coefficients: Floats, own_output: MethodOutput, centres: Matrix) -> str | None:
    """Why values are inexact, if huge coefficients cancel down to small outputs."""
    error = _EPSILON * abs(coefficients).sum(axis=0)
    outputs = np.asarray(own_output(as_table(centres[:: max(1, centres.shape[0] // 8)])))
    if (error <= _MOST_OUTPUT_ERROR * abs(outputs).max(axis=0)).all():
        return None
    return (
        f"the model is ill-conditioned, so its own outputs and their values carry rounding errors "
        f"of up to {np.max(error):.1g} (a larger alpha mends that)"
    )


def _read_process_regressor(model: Any) -> Reading:
    if not hasattr(model, "alpha_"):  # unfitted, it predicts from the prior and passes as fitted
        raise not_fitted(model)
    coefficients = model.alpha_ * model._y_train_std
    if coefficients.shape[1:] == (1,):  # `predict` drops the axis of a single target
        coefficients = coefficients[:, 0]
    products = expand_kernel(model, model.kernel_)
    own_output = MethodOutput(model, "predict", as_dense_numbers)
    # The kernel's constant factors multiply the coefficients, and their sum is k(x, x).
    sizes = coefficients * model.kernel_(model.X_train_[:1], model.X_train_[:1]).item()
    form = _sum_of_products(products, model.X_train_, coefficients, model._y_train_mean)
    reason = _cancellation(sizes, own_output, model.X_train_)
    return replace(numeric_reading(model, form, own_output), inexact_reason=reason)


def _read_process_classifier(model: Any) -> Reading:
    classes = class_labels(model)
    if len(classes) > 2:
        raise unsupported(
            model,
            "with more than two classes it has no single latent function",
            "Fit a OneVsRestClassifier of GaussianProcessClassifier, which has one for each class",
        )
    process = model.base_estimator_
    coefficients = process.y_train_ - process.pi_
    products = expand_kernel(model, process.kernel_)
    link = NoResponse("a Gaussian process's probability also depends on its latent variance")
    return numeric_reading(
        model,
        _sum_of_products(products, process.X_train_, coefficients, 0.0),
        deepcopy(_LatentMean(process.kernel_, process.X_train_, coefficients)),
        OutputSchema("latent mean", link, is_classifier=True).with_classes(classes, 1),
    )


def _sum_of_products(
    products: list[KernelProduct], centres: Matrix, coefficients: Floats, intercept: Any
) -> ProductModel:
    nothing = ProductModel(centres[:0], coefficients[:0], intercept=intercept)
    terms = [product.as_model(centres, coefficients) for product in products]
    return reduce(operator.add, terms, nothing)


@dataclass(frozen=True, eq=False)
class _LatentMean:
    """The latent mean by the library's kernel. The public method adds a cubic-time variance."""

    kernel: Any
    centres: Floats
    coefficients: Floats

    def __call__(self, table: Table) -> Floats:
        return self.coefficients @ self.kernel(self.centres, as_dense_numbers(table))
