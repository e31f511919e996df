"""Expands a Gaussian process kernel into a sum of products over features."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.errors import UnsupportedModelError
from shapquad.models.products import KERNEL_NAMES, ProductModel
from shapquad.readers.refusals import unsupported

# Each product costs as much to explain as a whole model, and powers of sums multiply their number.
_MOST_PRODUCTS = 256


@dataclass(frozen=True, eq=False)
class KernelProduct:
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


def expand_kernel(model: Any, kernel: Any) -> list[KernelProduct]:
    """The products that add up to `kernel` between new rows and training rows."""
    # Subclasses are not what their parents are: a Matern is an RBF to `isinstance`.
    is_own = type(kernel).__module__.startswith("sklearn.")
    kind = type(kernel).__name__ if is_own else None
    if kind == "WhiteKernel":  # it adds only to the training covariance
        return []
    if kind == "ConstantKernel":
        return [KernelProduct(float(kernel.constant_value), _rates(model, "rbf", 0.0))]
    if kind == "RBF" or (kind == "Matern" and kernel.nu == math.inf):
        lengths = np.asarray(kernel.length_scale, np.float64).ravel()
        return [KernelProduct(1.0, _rates(model, "rbf", 0.5 / lengths**2))]
    if kind == "PairwiseKernel" and kernel.metric in KERNEL_NAMES:
        return [KernelProduct(1.0, _rates(model, kernel.metric, kernel.gamma))]
    if kind == "Sum":
        return _merged(model, expand_kernel(model, kernel.k1) + expand_kernel(model, kernel.k2))
    if kind == "Product":
        return _times(model, expand_kernel(model, kernel.k1), expand_kernel(model, kernel.k2))
    if kind == "Exponentiation" and kernel.exponent > 0:
        base, power = expand_kernel(model, kernel.kernel), kernel.exponent
        if len(base) <= 1:
            return [KernelProduct(part.scale**power, part.rates * power) for part in base]
        if power == int(power):
            products = base
            for _ in range(int(power) - 1):
                products = _times(model, products, base)
            return products
    raise not_a_product(
        model, kernel, "RBF, ConstantKernel and WhiteKernel, in any sums and products"
    )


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
    model: Any, left: list[KernelProduct], right: list[KernelProduct]
) -> list[KernelProduct]:
    return _merged(
        model, [KernelProduct(a.scale * b.scale, a.rates + b.rates) for a in left for b in right]
    )


def _merged(model: Any, products: list[KernelProduct]) -> list[KernelProduct]:
    """`products`, with those that differ only in scale added up."""
    by_rates: dict[bytes, KernelProduct] = {}
    for product in products:
        key = product.rates.tobytes()
        earlier = by_rates[key].scale if key in by_rates else 0.0
        by_rates[key] = KernelProduct(earlier + product.scale, product.rates)
    if len(by_rates) > _MOST_PRODUCTS:
        raise unsupported(model, f"its kernel expands into more than {_MOST_PRODUCTS} products")
    return list(by_rates.values())
