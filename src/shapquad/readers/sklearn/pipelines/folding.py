"""Folds the linear maps at the end of a pipeline into its linear model.

((x - centre) @ A + shift) @ w = x @ (A @ w) + (shift @ w - centre @ A @ w), so PCA and a linear
model are one linear model of the columns before the PCA, in which no column mixes features.
A step that approximates a kernel folds in likewise, and makes it a kernel model.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from shapquad.arrays import Floats
from shapquad.models.composition import Composition
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.form import Form
from shapquad.models.links import Exp
from shapquad.models.products import LinearModel, LogLinearModel, ProjectionModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema
from shapquad.readers.sklearn.pipelines.kernel_maps import kernel_model_of
from shapquad.readers.sklearn.pipelines.linear_maps import AffineMap, projection_of, scaling_of
from shapquad.readers.sklearn.pipelines.naming import output_names
from shapquad.readers.sklearn.pipelines.steps import BRANCHES, active_steps, plain_class, unwrap

Steps: TypeAlias = list[tuple[str, Any]]


class _Line(NamedTuple):
    """x @ weights + intercept. `sizes` are those of `LinearModel.weight_sizes`."""

    weights: Floats
    sizes: Floats
    intercept: Floats

    def after(self, step: AffineMap) -> _Line:
        weights = step.matrix @ self.weights
        shift = np.broadcast_to(step.shift, len(self.weights)) @ self.weights
        shift -= np.broadcast_to(step.centre, len(weights)) @ weights
        return _Line(weights, abs(step.matrix) @ self.sizes, self.intercept + shift)


def fold(steps: Steps, reading: Reading) -> tuple[Steps, Reading] | None:
    """The steps that remain and a reading of what they make. None if nothing can be folded."""
    form, inputs = reading.form, reading.inputs
    given = model = form.exponent if isinstance(form, LogLinearModel) else form.additive
    for fold_into in (_fold_kernel_map, _fold_linear_maps):
        if _are_plain_numbers(inputs) and (folded := fold_into(_flat(steps), model)):
            steps, model, inputs = folded
    if model is given:
        return None
    # The steps compute in float32 if they are given that, whatever they were fitted on.
    form = _with_inner_model(form, model)
    return steps, replace(reading, form=form, inputs=inputs, precision=np.float32)


def _with_inner_model(form: Form, inner: Form) -> Form:
    if isinstance(form, Composition) and form.head:
        return Composition(inner, form.head, form.n_outputs, form.has_output_axis)
    if not isinstance(form, LogLinearModel):
        return inner
    if isinstance(inner, LinearModel):
        return LogLinearModel(inner)
    return Composition(inner, Exp(), 1, has_output_axis=False)


def _fold_kernel_map(steps: Steps, model: Form) -> tuple[Steps, Form, InputSchema] | None:
    """For a linear model whose steps end with a kernel map, and any affine ones after that."""
    if type(model) is not LinearModel:
        return None
    line = _Line(model.weights, model.weight_sizes, model.intercept)
    for at, (name, step) in reversed(list(enumerate(steps))):
        if (affine := projection_of(step) or scaling_of(step)) is None:
            found = kernel_model_of(step, _shaped(line.weights, model), line.intercept)
            return found and ([*steps[:at], (name, _identity_for(step))], *found)
        line = line.after(affine)
    return None


def _fold_linear_maps(steps: Steps, model: Form) -> tuple[Steps, Form, InputSchema] | None:
    """Into a linear model, or into the projections of a polynomial kernel or of random features."""
    whole: LinearModel | ProjectionModel
    if type(model) is LinearModel:
        line = _Line(model.weights, model.weight_sizes, model.intercept)
        if (folded := _fold_steps(steps, line)) is None:
            return None
        steps, line = folded
        whole = LinearModel(_shaped(line.weights, model), line.intercept)
        whole.weight_sizes = line.sizes
    elif type(model) is ProjectionModel and isinstance(model.directions, np.ndarray):
        line = _Line(model.directions.T, abs(model.directions.T), model.offsets)
        if (folded := _fold_steps(steps, line)) is None:
            return None
        steps, line = folded
        given = _shaped(model.coefficients, model), model.intercept, model.polynomial
        whole = ProjectionModel(line.weights.T, line.intercept, *given)
        whole.typical_sizes = model.typical_sizes
    else:
        return None
    return steps, whole, InputSchema.of_plain_numbers(whole)


def _shaped(by_output: Floats, model: Form) -> Floats:
    return by_output if model.has_output_axis else by_output[:, 0]


def _are_plain_numbers(inputs: InputSchema) -> bool:
    """Also for a committee of linear models, which share one encoder."""
    first, *others = getattr(inputs.encode, "encoders", [inputs.encode])
    return not others and isinstance(first, ColumnEncoder) and first.keeps_sparse


def _fold_steps(steps: Steps, line: _Line) -> tuple[Steps, _Line] | None:
    """Works backwards while the steps are affine, and keeps those before the first projection."""
    steps, folded = _flat(steps), None
    for at, (name, step) in reversed(list(enumerate(steps))):
        projection = projection_of(step)
        if (affine := projection or scaling_of(step)) is None:
            branched = _fold_branches(step, line)
            return ([*steps[:at], (name, branched[0])], branched[1]) if branched else folded
        line = line.after(affine)
        if projection:
            folded = [*steps[:at], (name, _identity_for(step))], line
    return folded


def _flat(steps: Steps) -> Steps:
    flat = []
    for name, wrapper in steps:
        if plain_class(step := unwrap(wrapper)) == "Pipeline":
            flat += [(f"{name}.{own}", member) for own, member in _flat(active_steps(step))]
        else:
            flat.append((name, step))
    return flat


def _identity_for(step: Any) -> Any:
    """Takes the place of a folded step, and remembers the columns that it was fitted on."""
    identity = FunctionTransformer(feature_names_out="one-to-one").set_output(transform="default")
    recorded = (name for name in ("n_features_in_", "feature_names_in_") if hasattr(step, name))
    vars(identity).update({name: getattr(step, name) for name in recorded})
    return identity


def _fold_branches(step: Any, line: _Line) -> tuple[Any, _Line] | None:
    """A copy of a ColumnTransformer or a FeatureUnion whose branches end before their maps."""
    kind = plain_class(step)
    if kind not in BRANCHES:
        return None
    given = getattr(step, BRANCHES[kind])
    if (widths := _branch_widths(step, given, len(line.weights))) is None:
        return None
    branches, parts, factors = [], [], dict(step.transformer_weights or {})
    for (name, member, *rest), end, width in zip(given, np.cumsum(widths), widths, strict=True):
        own = slice(end - width, end)
        part, factor = _Line(line.weights[own], line.sizes[own], np.zeros(1)), factors.get(name, 1)
        # One raw column mixes with nothing, and what comes before its map may be a vocabulary.
        can_mix = width and (not rest or len(step._transformer_to_input_indices[name]) > 1)
        weighted = _Line(factor * part.weights, abs(factor) * part.sizes, part.intercept)
        if can_mix and (folded := _fold_steps([("step", member)], weighted)):
            member, part = Pipeline(folded[0]), folded[1]
            factors.pop(name, None)
        branches.append((name, member, *rest))
        parts.append(part)
    if all(new[1] is old[1] for new, old in zip(branches, given, strict=True)):
        return None
    twin, ends = copy.copy(step), np.cumsum([len(part.weights) for part in parts]).tolist()
    vars(twin).update(
        {BRANCHES[kind]: branches, "_sklearn_output_config": {"transform": "default"}}
    )
    twin.transformer_weights = factors or None
    if kind == "ColumnTransformer":
        places = map(slice, [0, *ends], ends)
        twin.output_indices_ = step.output_indices_ | {
            branch[0]: place for branch, place in zip(branches, places, strict=False)
        }
    weights, sizes, intercepts = zip(*parts, strict=True)
    return twin, _Line(np.vstack(weights), np.vstack(sizes), sum(intercepts, line.intercept))


def _branch_widths(step: Any, branches: list[Any], total: int) -> list[int] | None:
    """How many columns each branch makes. That of one branch may follow from the `total`."""
    if hasattr(step, "output_indices_"):
        return [len(range(total)[step.output_indices_[branch[0]]]) for branch in branches]
    widths: list[int | None] = []
    for _, member in branches:
        if isinstance(member, str):
            widths.append(0 if member == "drop" else getattr(step, "n_features_in_", None))
        else:
            names = output_names([member])
            widths.append(len(names) if names else None)
    rest, n_unknown = total - sum(filter(None, widths)), widths.count(None)
    if n_unknown > 1 or rest < 0 or (rest and not n_unknown):
        return None
    return [rest if width is None else width for width in widths]
