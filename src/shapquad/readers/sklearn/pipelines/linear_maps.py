"""scikit-learn's steps that are affine maps, as matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array

from shapquad.arrays import Floats, Matrix
from shapquad.readers.ancestry import classes_from
from shapquad.readers.sklearn.estimators import library_class
from shapquad.readers.sklearn.pipelines.steps import only_selects, plain_class


class AffineMap(NamedTuple):
    """x -> (x - centre) @ matrix + shift. The matrix may be sparse."""

    matrix: Matrix
    centre: Floats | float = 0.0
    shift: Floats | float = 0.0


def projection_of(step: Any) -> AffineMap | None:
    """The map of a step that mixes columns linearly, as PCA does.

    A subclass may fit in its own way: partial least squares needs that to be a step at all.
    """
    if not classes_from(step, "sklearn"):
        return None
    parent = library_class(step)
    owners = [step, *(each for each in type(step).__mro__ if each not in parent.__mro__)]
    if any(vars(owner).keys() & {"transform", "_transform"} for owner in owners):
        return None
    rule = _PROJECTIONS.get(parent.__name__)
    return rule(step) if rule and hasattr(step, "n_features_in_") else None


def scaling_of(step: Any) -> AffineMap | None:
    """The map of a step that only scales, shifts or selects columns."""
    kind = plain_class(step)
    if not hasattr(step, "n_features_in_") or getattr(step, "clip", False):
        return None
    same = csr_array(eye_array(step.n_features_in_))
    if only_selects(step):
        return AffineMap(same[:, step.get_support(indices=True)])
    if kind == "FunctionTransformer" and step.func is None:
        return AffineMap(same)
    if kind == "MinMaxScaler":
        return AffineMap(diags_array(step.scale_), shift=step.min_)
    if kind == "StandardScaler":
        centre = step.mean_ if step.with_mean else 0.0
    elif kind == "RobustScaler":
        centre = step.center_ if step.with_centering else 0.0
    elif kind == "MaxAbsScaler":
        centre = 0.0
    else:
        return None
    return AffineMap(same if step.scale_ is None else diags_array(1 / step.scale_), centre)


def _principal_components(step: Any) -> AffineMap:
    spread = np.sqrt(step.explained_variance_)
    spread = np.maximum(spread, np.finfo(spread.dtype).eps) if step.whiten else 1
    return AffineMap(step.components_.T / spread, step.mean_)


def _factors(step: Any) -> AffineMap:
    """The factors' posterior mean, (x - mean) Psi^-1 W' (I + W Psi^-1 W')^-1."""
    scaled = step.components_ / step.noise_variance_
    precision = np.eye(len(scaled)) + scaled @ step.components_.T
    return AffineMap(np.linalg.solve(precision, scaled).T, step.mean_)


def _discriminants(step: Any) -> AffineMap:
    centre = step.xbar_ if step.solver == "svd" else 0.0
    return AffineMap(step.scalings_[:, : step._max_components], centre)


_PROJECTIONS: dict[str, Callable[[Any], AffineMap]] = {
    **dict.fromkeys(("PCA", "IncrementalPCA"), _principal_components),
    **dict.fromkeys(
        ("TruncatedSVD", "GaussianRandomProjection", "SparseRandomProjection"),
        lambda s: AffineMap(s.components_.T),
    ),
    **dict.fromkeys(
        ("PLSRegression", "PLSCanonical", "CCA"),
        lambda s: AffineMap(s.x_rotations_ / s._x_std[:, None], s._x_mean),
    ),
    "PLSSVD": lambda s: AffineMap(s.x_weights_ / s._x_std[:, None], s._x_mean),
    "FactorAnalysis": _factors,
    "FastICA": lambda s: AffineMap(s.components_.T, s.mean_ if s.whiten else 0.0),
    "LinearDiscriminantAnalysis": _discriminants,
}
