"""Reads support vector machines, kernel ridge regression and Gaussian processes."""

from __future__ import annotations

import math
import operator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shapquad.arrays import Floats, Matrix, starts_of
from shapquad.data import Table, as_table, is_sparse
from shapquad.errors import UnsupportedModelError
from shapquad.models.links import NoResponse
from shapquad.models.products import KERNEL_NAMES, LinearModel, ProductModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.containers import as_dense_numbers, as_numbers
from shapquad.readers.refusals import no_reader, not_fitted, unsupported
from shapquad.readers.scores import pair_names
from shapquad.readers.sklearn.estimators import (
    ONE_CLASS_OUTPUT,
    MethodOutput,
    class_labels,
    library_class,
    numeric_reading,
)
from shapquad.readers.sklearn.pairwise import probabilities_of_machine

_EPSILON = float(np.finfo(np.float64).eps)
# The errors in a kernel's value that the guard tolerates in float64 and, roughly, in float32.
_HARMLESS_KERNEL_ERROR, _MOST_KERNEL_ERROR = 1e-10, 1e-5
_MOST_OUTPUT_ERROR = 1e-6  # as a share of the outputs: a float32 model is no better
# Each product costs as much to explain as a whole model, and powers of sums multiply their number.
_MOST_PRODUCTS = 256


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
        raise _not_a_product(model, model.kernel, '"rbf" or "linear"')
    dual = model.dual_coef_.toarray() if is_sparse(model.dual_coef_) else model.dual_coef_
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
    centres = model.support_vectors_
    form: ProductModel | LinearModel = (
        LinearModel.from_centres(centres, coefficients, model.intercept_)
        if model.kernel == "linear"
        else ProductModel(centres, coefficients, gamma=model._gamma, intercept=model.intercept_)
    )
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


def _read_kernel_ridge(model: Any) -> Reading:
    centres, coefficients = model.X_fit_, np.asarray(model.dual_coef_, np.float64)
    form: ProductModel | LinearModel
    if model.kernel == "linear":
        form = LinearModel.from_centres(centres, coefficients)
    elif model.kernel in ("rbf", "laplacian", "chi2"):
        gamma = 1 / centres.shape[1] if model.gamma is None else model.gamma
        form = ProductModel(centres, coefficients, model.kernel, gamma=gamma)
    elif type(model.kernel).__module__.startswith("sklearn.gaussian_process"):
        form = _sum_of_products(model, model.kernel, centres, coefficients, 0.0)
    else:
        raise _not_a_product(model, model.kernel, '"rbf", "laplacian", "chi2" or "linear"')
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
    own_output = MethodOutput(model, "predict", as_dense_numbers)
    # The kernel's constant factors multiply the coefficients, and their sum is k(x, x).
    sizes = coefficients * model.kernel_(model.X_train_[:1], model.X_train_[:1]).item()
    form = _sum_of_products(model, model.kernel_, model.X_train_, coefficients, model._y_train_mean)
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
    link = NoResponse("a Gaussian process's probability also depends on its latent variance")
    return numeric_reading(
        model,
        _sum_of_products(model, process.kernel_, process.X_train_, coefficients, 0.0),
        deepcopy(partial(_latent_mean, process.kernel_, process.X_train_, coefficients)),
        OutputSchema("latent mean", link, is_classifier=True).with_classes(classes, 1),
    )


def _sum_of_products(
    model: Any, kernel: Any, centres: Matrix, coefficients: Floats, intercept: Any
) -> ProductModel:
    terms = [product.as_model(centres, coefficients) for product in _expand(model, kernel)]
    nothing = ProductModel(centres[:0], coefficients[:0], intercept=intercept)
    return reduce(operator.add, terms, nothing)


def _latent_mean(kernel: Any, centres: Floats, coefficients: Floats, table: Table) -> Floats:
    """Uses the library's kernel, since its public method also finds the variance, in cubic time."""
    return coefficients @ kernel(centres, as_dense_numbers(table))


@dataclass(frozen=True, eq=False)
class _KernelProduct:
    """scale * the product of the named kernels, whose gammas are the rows of `rates`."""

    scale: float
    rates: Floats

    def as_model(self, centres: Matrix, coefficients: Floats) -> ProductModel:
        weights = self.scale * coefficients
        kinds = np.flatnonzero(self.rates.any(axis=1))
        if len(kinds) == 0:
            return ProductModel(centres[:0], weights[:0], intercept=weights.sum(axis=0))
        if len(kinds) == 1:
            return ProductModel(
                centres, weights, KERNEL_NAMES[kinds[0]], gamma=self.rates[kinds[0]]
            )
        return ProductModel(centres, weights, self._mixed_factors)

    def _mixed_factors(self, row: Floats, centres: Floats) -> Floats:
        rbf, laplacian, chi2 = self.rates
        gap, both = np.abs(row - centres), row + centres
        return np.exp(-gap * (laplacian + gap * (rbf + chi2 / np.where(both > 0, both, 1.0))))


def _expand(model: Any, kernel: Any) -> list[_KernelProduct]:
    """The products that add up to `kernel` between new rows and training rows."""
    # We go by the exact class, since `isinstance` would take a Matern for an RBF.
    is_own = type(kernel).__module__.startswith("sklearn.")
    kind = type(kernel).__name__ if is_own else None
    if kind == "WhiteKernel":  # it adds only to the training covariance
        return []
    if kind == "ConstantKernel":
        return [_KernelProduct(float(kernel.constant_value), _rates(model, "rbf", 0.0))]
    if kind == "RBF" or (kind == "Matern" and kernel.nu == math.inf):
        lengths = np.asarray(kernel.length_scale, np.float64).ravel()
        return [_KernelProduct(1.0, _rates(model, "rbf", 0.5 / lengths**2))]
    if kind == "PairwiseKernel" and kernel.metric in KERNEL_NAMES:
        return [_KernelProduct(1.0, _rates(model, kernel.metric, kernel.gamma))]
    if kind == "Sum":
        return _merged(model, _expand(model, kernel.k1) + _expand(model, kernel.k2))
    if kind == "Product":
        return _times(model, _expand(model, kernel.k1), _expand(model, kernel.k2))
    if kind == "Exponentiation" and kernel.exponent > 0:
        base, power = _expand(model, kernel.kernel), kernel.exponent
        if len(base) <= 1:
            return [_KernelProduct(part.scale**power, part.rates * power) for part in base]
        if power == int(power):
            products = base
            for _ in range(int(power) - 1):
                products = _times(model, products, base)
            return products
    raise _not_a_product(
        model, kernel, "RBF, ConstantKernel and WhiteKernel, in any sums and products"
    )


def _not_a_product(model: Any, kernel: Any, alternatives: str) -> UnsupportedModelError:
    """The refusal of a kernel, by name."""
    name = getattr(kernel, "__name__", None) or repr(kernel)
    return unsupported(
        model,
        f"its kernel {name} is not known to be a product over features",
        f"Fit it with {alternatives}, or build a sq.ProductModel if the kernel is such a product",
    )


def _rates(model: Any, name: str, gamma: Any) -> Floats:
    rates = np.zeros((len(KERNEL_NAMES), model.n_features_in_))
    rates[KERNEL_NAMES.index(name)] = gamma
    return rates


def _times(
    model: Any, left: list[_KernelProduct], right: list[_KernelProduct]
) -> list[_KernelProduct]:
    return _merged(
        model, [_KernelProduct(a.scale * b.scale, a.rates + b.rates) for a in left for b in right]
    )


def _merged(model: Any, products: list[_KernelProduct]) -> list[_KernelProduct]:
    """`products`, with those that differ only in scale added up."""
    by_rates: dict[bytes, _KernelProduct] = {}
    for product in products:
        key = product.rates.tobytes()
        earlier = by_rates[key].scale if key in by_rates else 0.0
        by_rates[key] = _KernelProduct(earlier + product.scale, product.rates)
    if len(by_rates) > _MOST_PRODUCTS:
        raise unsupported(model, f"its kernel expands into more than {_MOST_PRODUCTS} products")
    return list(by_rates.values())
