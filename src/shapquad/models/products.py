"""The forms of product-kernel models, of linear models and of functions of projections."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats, Matrix
from shapquad.data import as_table, is_sparse
from shapquad.data.label_order import labels_of, require_same_order
from shapquad.models.form import Form

KERNEL_NAMES = ("rbf", "laplacian", "chi2")
FeatureKernel: TypeAlias = Callable[[Floats, Floats], ArrayLike]


@dataclass(frozen=True, eq=False)
class Term:
    """sum over centres c of coefficients[c] * product over features j of k_j(x_j, centres[c, j]).

    Attributes:
        centres: (n_centres, n_features), a NumPy array or a CSR array.
        coefficients: (n_centres, n_outputs).
        kernel: The name or the function of k.
        gamma: (n_features,) the rates of a named kernel.
        log_scales: (n_centres,) the logarithm of a further factor in a named kernel's products.
    """

    centres: Matrix
    coefficients: Floats
    kernel: str | FeatureKernel
    gamma: Floats
    log_scales: Floats | float = 0.0


class ProductForm(Form):
    """A form whose columns are plain numbers, and whose games are those of `products`."""

    reads_sparse = True


class ProductModel(ProductForm):
    """intercept + sum over centres c of a_c * product over features j of k_j(x_j, c_j).

    Args:
        centres: `(n_centres, n_features)`, an array, a SciPy sparse matrix or a data frame. A
            frame's column names become the model's `feature_names`.
        coefficients: The a_c: `(n_centres,)` or `(n_centres, n_outputs)`.
        kernel: "rbf" for exp(-gamma (x - c)^2), "laplacian" for exp(-gamma |x - c|), "chi2" for
            exp(-gamma (x - c)^2 / (x + c)), or a function `kernel(row, centres)` that takes arrays
            of shape `(n_features,)` and `(m, n_features)` and returns the `(m, n_features)`
            factors. It is given any m of the centres, and factor j may read only feature j.
        gamma: For a named kernel, a number or one for each feature. By default 1.
        intercept: A number, or one for each output.

    Models with the same features and outputs add up with `+`, which gives sums of kernels.
    """

    def __init__(
        self,
        centres: ArrayLike | Matrix,
        coefficients: ArrayLike,
        kernel: str | FeatureKernel = "rbf",
        *,
        gamma: ArrayLike | None = None,
        intercept: ArrayLike = 0.0,
    ) -> None:
        require_same_order("coefficients", coefficients, labels_of(centres, 0), owner="centres")
        require_same_order("gamma", gamma, labels_of(centres, -1), owner="centres")
        if hasattr(centres, "columns"):
            table = as_table(centres)
            self.feature_names = tuple(map(str, table.names)) if table.names else None
            centres = table.numbers(np.arange(table.n_columns), np.float64)
        points = _centres(centres)
        n_centres, self.n_features = points.shape
        given = finite_numbers("coefficients", coefficients)
        if given.ndim not in (1, 2) or len(given) != n_centres or 0 in given.shape[1:]:
            raise ValueError(
                f"coefficients must hold a number or a vector for each of the {n_centres} "
                f"centres, but has shape {given.shape}."
            )
        self.has_output_axis = given.ndim == 2
        weights = given if self.has_output_axis else given[:, None]
        self.intercept = _one_each("intercept", intercept, weights.shape[1], "outputs")
        self.n_outputs = len(self.intercept)
        rates = _one_each("gamma", 1.0 if gamma is None else gamma, self.n_features, "features")
        if callable(kernel):
            if gamma is not None:
                raise ValueError("gamma is for named kernels. Put it into your kernel function.")
        elif not isinstance(kernel, str) or kernel not in KERNEL_NAMES:
            raise ValueError(f"kernel must be one of {KERNEL_NAMES} or a function, not {kernel!r}.")
        elif (rates < 0).any():
            raise ValueError("gamma cannot be negative.")
        elif kernel == "chi2" and n_centres and points.min() < 0:
            raise ValueError("The chi2 kernel takes no negative numbers, but centres holds some.")
        self.takes_negative = kernel != "chi2"
        self.terms: tuple[Term, ...] = (Term(points, weights, kernel, rates),)

    def __add__(self, other: ProductModel) -> ProductModel:
        if not isinstance(other, ProductModel):
            return NotImplemented
        if (self.n_features, self.n_outputs) != (other.n_features, other.n_outputs):
            raise ValueError(f"Cannot add {self} and {other}: their features or outputs differ.")
        if self.feature_names and other.feature_names not in (None, self.feature_names):
            raise ValueError("Cannot add models whose feature names, or their order, differ.")
        total = copy.copy(self)
        total.feature_names = self.feature_names or other.feature_names
        total.terms = self.terms + other.terms
        total.takes_negative = self.takes_negative and other.takes_negative
        total.intercept = self.intercept + other.intercept
        total.has_output_axis = self.has_output_axis or other.has_output_axis
        return total

    def __repr__(self) -> str:
        n_centres = sum(len(term.coefficients) for term in self.terms)
        return (
            f"ProductModel({n_centres} centres, {self.n_features} features, "
            f"{self.n_outputs} outputs)"
        )


class LinearModel(ProductForm):
    """intercept + x @ weights, for weights of shape `(n_features,)` or `(n_features, k)`.

    Attributes:
        weight_sizes: The sum of the absolute terms behind each weight, which sets its rounding.
    """

    def __init__(self, weights: ArrayLike, intercept: ArrayLike = 0.0) -> None:
        given = finite_numbers("The model's coefficients", weights)
        self.has_output_axis = given.ndim == 2
        self.weights = given.reshape(len(given), -1)
        self.n_features, self.n_outputs = self.weights.shape
        self.intercept = _one_each("The model's intercept", intercept, self.n_outputs, "outputs")
        self.weight_sizes = np.abs(self.weights)

    @classmethod
    def from_centres(
        cls, centres: Matrix, coefficients: Floats, intercept: ArrayLike = 0.0
    ) -> Self:
        """The model with the linear kernel x @ c."""
        model = cls(centres.T @ coefficients, intercept)
        model.weight_sizes = (abs(centres).T @ np.abs(coefficients)).reshape(model.weights.shape)
        return model


class LogLinearModel(ProductForm):
    """The exponential of a linear model with one output: a product of one factor per feature."""

    def __init__(self, exponent: LinearModel) -> None:
        self.exponent, self.n_features = exponent, exponent.n_features
        self.n_outputs, self.has_output_axis = 1, False


class ProjectionModel(ProductForm):
    """intercept + g(x @ directions.T + offsets) @ coefficients.

    g is the cosine or, given the coefficients of one from the lowest power up, a `polynomial`.

    Attributes:
        directions: (n_directions, n_features), a NumPy array or a CSR array.
        typical_sizes: The size of x @ direction for an ordinary row, where the model tells it.
    """

    def __init__(
        self,
        directions: Matrix,
        offsets: ArrayLike,
        coefficients: ArrayLike,
        intercept: ArrayLike = 0.0,
        polynomial: Floats | None = None,
    ) -> None:
        self.directions, self.polynomial = _centres(directions), polynomial
        n_directions, self.n_features = self.directions.shape
        self.offsets = _one_each("The model's offsets", offsets, n_directions, "directions")
        given = finite_numbers("The model's coefficients", coefficients)
        self.has_output_axis, self.coefficients = given.ndim == 2, given.reshape(n_directions, -1)
        self.n_outputs = self.coefficients.shape[1]
        self.intercept = _one_each("The model's intercept", intercept, self.n_outputs, "outputs")
        self.typical_sizes: Floats = np.zeros(n_directions)


def finite_numbers(name: str, values: Any) -> Floats:
    """A C-ordered float64 copy of `values`, which must be finite real numbers."""
    given = np.asarray(values)
    if given.dtype.kind not in "biufO":
        raise TypeError(f"{name} must be real numbers, not {given.dtype}.")
    try:
        numbers = np.array(given, np.float64, order="C")
    except OverflowError as error:
        raise ValueError(f"{name} must lie within the range of float64.") from error
    if np.ma.is_masked(values) or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be finite, without NaN, infinity or masked entries.")
    return numbers


def _centres(centres: Any) -> Matrix:
    if is_sparse(centres):
        from scipy.sparse import csr_array

        points = csr_array(centres, copy=True)
        points.data = finite_numbers("centres", points.data)
        points.check_format()
        points.sum_duplicates()
    else:
        points = finite_numbers("centres", centres)
    if points.ndim != 2 or points.shape[1] == 0:
        raise ValueError(f"centres must have shape (n_centres, n_features), not {points.shape}.")
    return points


def _one_each(name: str, values: ArrayLike, count: int, things: str) -> Floats:
    numbers = finite_numbers(name, values)
    if numbers.shape not in ((), (1,), (count,)):
        raise ValueError(
            f"{name} must be a number, or one for each of the {count} {things}, but has shape "
            f"{numbers.shape}."
        )
    return np.full(count, numbers)
