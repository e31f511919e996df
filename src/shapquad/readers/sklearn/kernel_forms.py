"""Turns scikit-learn's kernels, given by name or as objects, into forms."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.data import is_sparse
from shapquad.errors import UnsupportedModelError
from shapquad.models.form import Form
from shapquad.models.products import KERNEL_NAMES, LinearModel, ProductModel, ProjectionModel
from shapquad.models.sums import FormSum, SumPart
from shapquad.readers.common.refusals import unsupported

# Each product costs as much to explain as a whole model, and powers of sums multiply their number.
_MOST_PRODUCTS = 256
# The power series of `products.polynomials` lose about a factor p! / pi^p, which is 500 at this p.
_HIGHEST_DEGREE = 12


def kernel_form(
    model: Any,
    kernel: Any,
    parameters: Mapping[str, Any],
    centres: Matrix,
    coefficients: Floats,
    intercept: Any = 0.0,
) -> Form:
    """intercept + `pairwise_kernels(x, centres, kernel, **parameters) @ coefficients`."""
    if type(kernel).__module__.startswith("sklearn.gaussian_process"):
        return _sum_of_products(model, kernel, centres, coefficients, intercept)
    if kernel == "linear":
        return LinearModel.from_centres(centres, coefficients, intercept)
    if (gamma := parameters.get("gamma")) is None:
        gamma = 1.0 if kernel == "chi2" else 1 / centres.shape[1]
    if kernel in KERNEL_NAMES:
        return ProductModel(centres, coefficients, kernel, gamma=gamma, intercept=intercept)
    if kernel not in ("poly", "polynomial"):
        raise not_a_product(model, kernel, '"rbf", "laplacian", "chi2", "poly" or "linear"')
    polynomial = np.zeros(_checked_degree(model, parameters.get("degree", 3)) + 1)
    polynomial[-1] = 1.0
    given = centres, coefficients, intercept
    return _polynomial_form(*given, polynomial, gamma, parameters.get("coef0", 1))


def _checked_degree(model: Any, degree: float) -> int:
    if degree != int(degree) or not 0 <= degree <= _HIGHEST_DEGREE:
        reason = f"its kernel's degree {degree:g} is not a whole number up to {_HIGHEST_DEGREE}"
        raise unsupported(model, reason)
    return int(degree)


def _polynomial_form(
    centres: Matrix,
    coefficients: Floats,
    intercept: Any,
    polynomial: Floats,
    gamma: float = 1.0,
    shift: float = 0.0,
) -> Form:
    """The kernel is the polynomial of gamma x @ c + shift."""
    if len(polynomial) <= 2 or centres.shape[0] == 0:
        constant, slope = np.append(polynomial, 0.0)[:2]
        intercept = intercept + (constant + slope * shift) * coefficients.sum(axis=0)
        return LinearModel.from_centres(centres, slope * gamma * coefficients, intercept)
    directions = gamma * centres.astype(np.float64)
    model = ProjectionModel(directions, shift, coefficients, intercept, polynomial)
    model.typical_sizes = gamma * squared_norms(centres)  # as for a row that is the centre itself
    return model


def squared_norms(centres: Matrix) -> Floats:
    squares = centres.multiply(centres) if is_sparse(centres) else np.square(centres, dtype=float)
    return np.asarray(squares.sum(axis=1), np.float64).ravel()


def _sum_of_products(
    model: Any, kernel: Any, centres: Matrix, coefficients: Floats, intercept: Any
) -> Form:
    products = _expand(model, kernel)
    if any(product.degree and product.rates.any() for product in products):
        raise not_a_product(model, kernel, "DotProduct added to the other kernels, not multiplied")
    terms = [each.as_model(centres, coefficients) for each in products if not each.degree]
    nothing = ProductModel(centres[:0], coefficients[:0], intercept=intercept)
    total = reduce(operator.add, terms, nothing)
    if len(terms) == len(products):
        return total
    polynomial = np.zeros(_checked_degree(model, max(each.degree for each in products)) + 1)
    for product in products:
        polynomial[product.degree] += product.scale * (product.degree > 0)
    if not any(len(term.coefficients) for term in total.terms):
        return _polynomial_form(centres, coefficients, total.intercept, polynomial)
    forms = total, _polynomial_form(centres, coefficients, 0.0, polynomial)
    columns, same = np.arange(total.n_features), np.eye(total.n_outputs)
    parts = tuple(SumPart(form, columns, same) for form in forms)
    both = FormSum(parts, total.n_features, total.has_output_axis)
    both.takes_negative = total.takes_negative
    return both


@dataclass(frozen=True, eq=False)
class _KernelProduct:
    """scale * (x @ c)^degree * the named kernels, whose gammas are the rows of `rates`."""

    scale: float
    rates: Floats
    degree: int = 0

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
    if kind == "DotProduct":
        no_rates = _rates(model, "rbf", 0.0)
        return [
            _KernelProduct(float(kernel.sigma_0) ** 2, no_rates),
            _KernelProduct(1, no_rates, 1),
        ]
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
        if len(base) <= 1:  # which holds no DotProduct, as that has two parts
            return [_KernelProduct(part.scale**power, part.rates * power) for part in base]
        if power == int(power):
            products = base
            for _ in range(int(power) - 1):
                products = _times(model, products, base)
            return products
    instead = "RBF, ConstantKernel and WhiteKernel in any sums and products, plus any DotProduct"
    raise not_a_product(model, kernel, instead)


def not_a_product(model: Any, kernel: Any, alternatives: str) -> UnsupportedModelError:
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
    products = [
        _KernelProduct(a.scale * b.scale, a.rates + b.rates, a.degree + b.degree)
        for a in left
        for b in right
    ]
    return _merged(model, products)


def _merged(model: Any, products: list[_KernelProduct]) -> list[_KernelProduct]:
    """`products`, with those that differ only in scale added up."""
    by_rates: dict[tuple[bytes, int], _KernelProduct] = {}
    for product in products:
        key = product.rates.tobytes(), product.degree
        earlier = by_rates[key].scale if key in by_rates else 0.0
        by_rates[key] = _KernelProduct(earlier + product.scale, product.rates, product.degree)
    if len(by_rates) > _MOST_PRODUCTS:
        raise unsupported(model, f"its kernel expands into more than {_MOST_PRODUCTS} products")
    return list(by_rates.values())
