"""Reads TransformedTargetRegressor: a regressor's prediction, transformed back."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from shapquad.models.heads import Affine, OnMatrix
from shapquad.models.links import Exp, FunctionLink, Link, NoResponse
from shapquad.models.products import LinearModel, LogLinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.common.combining import add_readings, apply_head
from shapquad.readers.common.methods import read_method, with_response
from shapquad.readers.sklearn.pipelines.steps import plain_class

# An inverse counts as affine if it is so at these sizes, of both signs. The guard checks real rows.
_SIZES = np.geomspace(1e-9, 1e15, 199)
_FAR = 2.0**100  # a slope measured this far from 0 loses no digits to the intercept
_ROUNDING = 1e-13  # of a few float64 operations, as a share of their terms


def read(model: Any) -> Reading:
    inner = read_method(model.regressor_, "predict")
    n_outputs = inner.form.n_outputs
    has_axis = n_outputs > 1 or model._training_dim > 1
    inverse = OnMatrix(copy.deepcopy(model.transformer_).inverse_transform)
    if inner.form.has_output_axis != has_axis:
        inner = add_readings([inner], [np.eye(1)], has_output_axis=has_axis)
    response = apply_head(inner, inverse)
    if (line := _as_affine(inverse, n_outputs)) is not None:
        total = add_readings([inner], [line.weights], line.intercept, has_output_axis=has_axis)
        return replace(total, own_output=response.own_output)
    link = _link(model.transformer_, inverse, n_outputs)
    raw = replace(inner, outputs=OutputSchema("transformed target", link), exact_response=None)
    if link == Exp() and type(inner.form) is LinearModel and not has_axis:
        return replace(raw, exact_response=replace(response, form=LogLinearModel(inner.form)))
    return with_response(raw, lambda: response)


def _link(transformer: Any, inverse: OnMatrix, n_outputs: int) -> Link | NoResponse:
    if plain_class(transformer) == "FunctionTransformer" and not transformer.inv_kw_args:
        if transformer.inverse_func is np.exp:
            return Exp()
        if transformer.inverse_func is np.expm1:
            return Exp(shift=-1)
    return (
        FunctionLink(inverse) if n_outputs == 1 else NoResponse("its inverse may mix the targets")
    )


def _as_affine(inverse: OnMatrix, n_outputs: int) -> Affine | None:
    points = np.random.default_rng(0).permuted(
        np.tile(np.concatenate([_SIZES, -_SIZES])[:, None], n_outputs), axis=0
    )
    try:
        with np.errstate(all="ignore"):
            intercept = inverse(np.zeros((1, n_outputs)))[0]
            line = Affine((inverse(_FAR * np.eye(n_outputs)) - intercept) / _FAR, intercept)
            allowed = _ROUNDING * (abs(points) @ abs(line.weights) + abs(intercept))
            is_affine = np.isfinite(allowed) & (abs(inverse(points) - line(points)) <= allowed)
    except Exception:  # an inverse that refuses some numbers is not affine
        return None
    return line if is_affine.all() and len(intercept) == n_outputs else None
