"""Reads support vector machines, kernel ridge regression and Gaussian processes."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import DTypeLike

from shapquad.arrays import Floats, Matrix, starts_of
from shapquad.data import Table, as_table, is_sparse
from shapquad.data.convert import as_dense
from shapquad.models.links import NoResponse
from shapquad.models.products import ProjectionModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.common.containers import as_dense_numbers, as_numbers
from shapquad.readers.common.refusals import not_fitted, unsupported
from shapquad.readers.common.scores import pair_names
from shapquad.readers.sklearn.estimators import (
    ONE_CLASS_OUTPUT,
    MethodOutput,
    class_labels,
    library_class,
    numeric_reading,
)
from shapquad.readers.sklearn.kernel_forms import kernel_form, not_a_product, squared_norms
from shapquad.readers.sklearn.pairwise import probabilities_of_machine

_EPSILON = float(np.finfo(np.float64).eps)
# The errors in a kernel's value that the guard tolerates in float64 and, roughly, in float32.
_HARMLESS_KERNEL_ERROR, _MOST_KERNEL_ERROR = 1e-10, 1e-5
_MOST_OUTPUT_ERROR = 1e-6  # as a share of the outputs: a float32 model is no better


def read_support_vector_machine(model: Any) -> Reading:
    if model.kernel not in ("rbf", "poly", "linear"):
        raise not_a_product(model, model.kernel, '"poly", "rbf" or "linear"')
    kind, dual = library_class(model).__name__, as_dense(model.dual_coef_)
    is_regression = kind.endswith("SVR")
    method = "predict" if is_regression else "decision_function"
    rows_of = as_numbers if model._sparse else as_dense_numbers
    own_output = MethodOutput(model, method, rows_of)
    outputs = OutputSchema() if is_regression else ONE_CLASS_OUTPUT
    coefficients = dual[0] if dual.size else np.zeros(0)
    if kind.endswith("SVC"):
        classes = class_labels(model)
        link = NoResponse(f"this {kind} was fitted without probabilities")
        outputs = OutputSchema("decision function", link, "decision function", is_classifier=True)
        outputs = outputs.with_classes(classes, 1)
        if len(classes) > 2:
            coefficients = _one_vs_one(dual, model.n_support_)
            own_output.model.decision_function_shape = "ovo"
            outputs = replace(outputs, names=pair_names(classes), is_one_vs_one=True)
    parameters = {"gamma": model._gamma, "degree": model.degree, "coef0": model.coef0}
    given = model.support_vectors_, coefficients, model.intercept_
    form = kernel_form(model, model.kernel, parameters, *given)
    scores = numeric_reading(model, form, own_output, outputs)
    if not (hasattr(model, "predict_proba") and model._probA.size):
        return scores
    probabilities = MethodOutput(model, "predict_proba", rows_of)
    link = NoResponse("a support vector classifier fits its probabilities apart from its scores")
    response = probabilities_of_machine(model, scores, probabilities)
    return replace(scores, outputs=replace(outputs, link=link), exact_response=response)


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


def read_kernel_ridge(model: Any) -> Reading:
    centres, coefficients = model.X_fit_, np.asarray(model.dual_coef_, np.float64)
    gamma = 1 / centres.shape[1] if model.gamma is None else model.gamma
    parameters = {"gamma": gamma, "degree": model.degree, "coef0": model.coef0}
    form = kernel_form(model, model.kernel, parameters, centres, coefficients)
    if isinstance(form, ProjectionModel) and form.polynomial is not None:
        sizes = polyval(abs(form.offsets) + form.typical_sizes, abs(form.polynomial))
        coefficients = (coefficients.T * sizes).T
    rows_of = as_numbers if is_sparse(centres) else as_dense_numbers
    own_output = MethodOutput(model, "predict", rows_of)
    return replace(
        numeric_reading(model, form, own_output),
        precision=_precision_of_distances(model, gamma) if model.kernel == "rbf" else np.float64,
        inexact_reason=_cancellation(coefficients, own_output, centres),
    )


def _precision_of_distances(model: Any, gamma: float) -> DTypeLike:
    """scikit-learn finds |x - c|^2 as |x|^2 - 2 x.c + |c|^2, which cancels far from the origin."""
    error = _EPSILON * gamma * squared_norms(model.X_fit_).max()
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


def read_process_regressor(model: Any) -> Reading:
    if not hasattr(model, "alpha_"):  # unfitted, it predicts from the prior and passes as fitted
        raise not_fitted(model)
    coefficients = model.alpha_ * model._y_train_std
    if coefficients.shape[1:] == (1,):  # `predict` drops the axis of a single target
        coefficients = coefficients[:, 0]
    own_output = MethodOutput(model, "predict", as_dense_numbers)
    # The kernel's constant factors multiply the coefficients, and their sum is k(x, x).
    sizes = coefficients * model.kernel_(model.X_train_[:1], model.X_train_[:1]).item()
    form = kernel_form(model, model.kernel_, {}, model.X_train_, coefficients, model._y_train_mean)
    reason = _cancellation(sizes, own_output, model.X_train_)
    return replace(numeric_reading(model, form, own_output), inexact_reason=reason)


def read_process_classifier(model: Any) -> Reading:
    classes = class_labels(model)
    if len(classes) > 2:
        raise unsupported(
            model,
            "with more than two classes it has no single latent function",
            "Fit a OneVsRestClassifier of GaussianProcessClassifier, which has one for each class",
        )
    process = model.base_estimator_
    coefficients = process.y_train_ - process.pi_
    link = NoResponse("a Gaussian process's probability also depends on its latent variance")
    return numeric_reading(
        model,
        kernel_form(model, process.kernel_, {}, process.X_train_, coefficients),
        deepcopy(partial(_latent_mean, process.kernel_, process.X_train_, coefficients)),
        OutputSchema("latent mean", link, is_classifier=True).with_classes(classes, 1),
    )


def _latent_mean(kernel: Any, centres: Floats, coefficients: Floats, table: Table) -> Floats:
    """Uses the library's kernel, since its public method also finds the variance, in cubic time."""
    return coefficients @ kernel(centres, as_dense_numbers(table))
