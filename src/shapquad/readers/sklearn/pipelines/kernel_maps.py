"""scikit-learn's steps that approximate a kernel. With a linear model, they are a kernel model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.data.convert import as_dense
from shapquad.errors import UnsupportedModelError
from shapquad.models.form import Form
from shapquad.models.heads import Chain
from shapquad.models.products import ProjectionModel
from shapquad.models.schemas import InputSchema
from shapquad.readers.sklearn.kernel_forms import kernel_form
from shapquad.readers.sklearn.pipelines.steps import plain_class


def kernel_model_of(
    step: Any, weights: Floats, intercept: Floats
) -> tuple[Form, InputSchema] | None:
    """step.transform(x) @ weights + intercept as a model of x, or None for any other step."""
    kind = plain_class(step)
    form: Form
    if kind in ("RBFSampler", "SkewedChi2Sampler"):
        # A feature is sqrt(2 / n) cos(x @ w + offset).
        coefficients = (2 / step.n_components) ** 0.5 * weights
        form = ProjectionModel(step.random_weights_.T, step.random_offset_, coefficients, intercept)
        inputs = InputSchema.of_plain_numbers(form)
        if kind == "SkewedChi2Sampler":
            inputs = replace(inputs, encode=Chain(inputs.encode, _ShiftedLog(step.skewedness)))
        return form, inputs
    if kind == "Nystroem":
        parameters, centres = step._get_kernel_params(), step.components_
        coefficients = step.normalization_.T @ weights
    elif kind == "KernelPCA":
        parameters = {"gamma": step.gamma_, "degree": step.degree, "coef0": step.coef0}
        centres = step.X_fit_
        coefficients, intercept = _centred_components(step, weights, intercept)
    else:
        return None
    try:
        form = kernel_form(step, step.kernel, parameters, centres, coefficients, intercept)
    except UnsupportedModelError:  # the step then stays, as one that mixes its columns
        return None
    return form, InputSchema.of_plain_numbers(form)


def _centred_components(step: Any, weights: Floats, intercept: Floats) -> tuple[Floats, Floats]:
    """KernelPCA is (k - its mean - the training means + their mean) @ vectors / sqrt(values)."""
    kept = np.flatnonzero(step.eigenvalues_)
    own = (step.eigenvectors_[:, kept] / np.sqrt(step.eigenvalues_[kept])) @ weights[kept]
    shift = (step._centerer.K_fit_all_ - step._centerer.K_fit_rows_) @ own
    return own - own.mean(axis=0), intercept + shift


@dataclass(frozen=True)
class _ShiftedLog:
    shift: float

    def __call__(self, numbers: Matrix) -> Floats:
        shifted = as_dense(numbers) + self.shift
        if (shifted <= 0).any():
            raise ValueError(
                f"A SkewedChi2Sampler takes only numbers above minus its skewedness, "
                f"{-self.shift:g}, and these rows give it {numbers.min():g}."
            )
        return np.log(shifted)
