"""A model's trees as shap sees them: which ones count, and how `tree_limit` counts them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.compat.arguments import OptionError
from shapquad.core.features import Features
from shapquad.data import Table
from shapquad.errors import UnsupportedModelError
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.models.trees import TreeEnsemble
from shapquad.readers import example_rows, read_model
from shapquad.readers.ancestry import classes_from, library_of
from shapquad.readers.common.refusals import advice_for
from shapquad.trees import paths


def read_trees(model: Any, rows: Any, names: tuple[Hashable, ...] | None = None) -> Reading:
    """The model as a sum of trees, or a refusal. `rows` are examples of its inputs, or None."""
    with advice_for(model), example_rows(rows, names, may_call=False):
        reading = read_model(_at_best_round(model) if library_of(model) == "xgboost" else model)
    if not isinstance(reading.form, TreeEnsemble):
        raise UnsupportedModelError(
            f"This {type(model).__name__} is no sum of trees. Use sq.Explainer, which takes it."
        )
    if classes_from(model, "econml") and reading.form.n_outputs == 1:
        form = copy.copy(reading.form)
        form.has_output_axis = False  # as in shap
        return replace(reading, form=form)
    return reading


def with_parameter(model: Any, reading: Reading, model_output: Any) -> tuple[Reading, Any]:
    """shap explains one parameter of an NGBoost model: number `model_output`, or 0 for "raw".

    Returns the reading of that parameter and "raw" or, in any other case, the arguments.
    """
    number = 0 if model_output == "raw" else model_output
    if not (classes_from(model, "ngboost") and isinstance(number, Integral)):
        return reading, model_output
    form, count = _form(reading), len(model.base_models[0])
    if not -count <= int(number) < count:
        raise OptionError(
            f"This model's distribution has {count} parameters, so model_output must be from 0 to "
            f"{count - 1}, not {number}."
        )
    if not form.has_output_axis:
        return reading, "raw"
    output = form.n_outputs - count + int(number) % count  # a classifier's first class has none
    sizes, is_own = np.diff(form.tree_starts), form.tree_output == output
    nodes = np.repeat(is_own, sizes)
    arrays = ("left", "right", "feature", "threshold", "cover", "missing_left")
    own = TreeEnsemble(
        **{name: getattr(form, name)[nodes] for name in arrays},
        value=form.value[nodes, 0],
        tree_sizes=sizes[is_own],
        n_features=form.n_features,
        base_value=form.base_value[output],
    )
    assert reading.own_output is not None
    own_output = partial(_one_output, reading.own_output, output)
    outputs = OutputSchema(reading.outputs.scale)
    one = replace(reading, form=own, outputs=outputs, own_output=own_output, exact_response=None)
    return one, "raw"


def _one_output(predict: Callable[[Table], Any], output: int, table: Table) -> Floats:
    return np.asarray(predict(table))[:, output]


class TreeLimits:
    """Cuts a model down to its first trees, counted as shap counts them.

    Without data, shap hands the limit to XGBoost and LightGBM, which count whole rounds.
    """

    def __init__(self, model: Any, reading: Reading, has_data: bool) -> None:
        self._reading, self._trees_per_unit, self._trees_per_round = reading, 1, 1
        if (library := library_of(model)) == "xgboost":
            booster = _booster(model)
            if booster.attr("best_iteration") is not None:  # a limit may reach past it
                self._reading = read_model(_at_best_round(model, keep_all=True))
            if not has_data:
                n_trees, n_rounds = _form(self._reading).n_trees, booster.num_boosted_rounds()
                self._trees_per_round = max(1, n_trees // max(1, n_rounds))
        elif library == "lightgbm" and not has_data:
            self._trees_per_unit = reading.form.n_outputs

    def first(self, tree_limit: int) -> Reading:
        """The reading of the first trees. Below 1, of all of them."""
        form, count = _form(self._reading), tree_limit * self._trees_per_unit
        if 0 < count < self._trees_per_round:
            raise ValueError(f"tree_limit={tree_limit} is less than one round of boosting.")
        count -= count % self._trees_per_round
        if not 0 < count < form.n_trees:
            return self._reading
        first = form.first_trees(count)
        return replace(self._reading, form=first, own_output=None, exact_response=None)


def recounted(reading: Reading, table: Table, weights: Floats | None) -> Reading:
    """The model with these rows as its covers."""
    if not table.n_rows:
        raise ValueError("The background has no rows. Give it some, or leave it out.")
    form = copy.copy(_form(reading))
    inputs = Features(reading.inputs, None, None).layout(table, "background").inputs(table)
    form.cover = paths.count_rows(form, reading.inputs.encode(inputs), weights)
    return replace(reading, form=form, needs_background=None)


def _form(reading: Reading) -> TreeEnsemble:
    assert isinstance(reading.form, TreeEnsemble)
    return reading.form


def _booster(model: Any) -> Any:
    return model.get_booster() if hasattr(model, "get_booster") else model


def _at_best_round(model: Any, keep_all: bool = False) -> Any:
    """An XGBoost model that is read up to its best round, as shap reads even a plain Booster."""
    import xgboost

    is_booster = isinstance(model, xgboost.Booster)
    if is_booster == keep_all or _booster(model).attr("best_iteration") is None:
        return model
    wrapper = xgboost.XGBModel() if is_booster else copy.copy(model)
    wrapper._Booster = model if is_booster else model.get_booster().copy()
    if keep_all:
        wrapper._Booster.set_attr(best_iteration=None)
    return wrapper
