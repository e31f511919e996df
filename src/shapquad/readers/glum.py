"""Reads glum's generalised linear models, with their categories and formulas."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.data import Table
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.heads import Chain
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.recoding import Categories
from shapquad.models.schemas import InputSchema, OutputSchema
from shapquad.readers.common.containers import as_numbers
from shapquad.readers.common.formulas import Design, formulaic_terms, read_formula
from shapquad.readers.common.generalised import outputs_of_family, with_exact_mean
from shapquad.readers.common.refusals import no_reader, not_fitted


def read(model: Any) -> Reading:
    """The raw output is the linear predictor, without an offset."""
    if not hasattr(model, "linear_predictor"):
        raise no_reader(model)
    if not hasattr(model, "coef_"):
        raise not_fitted(model)
    model = copy.copy(model)  # which a later fit leaves alone
    model.coef_ = np.array(model.coef_, np.float64)
    outputs = outputs_of_family(model.family_instance, model.link_instance)
    intercept = float(model.intercept_)
    if hasattr(model, "X_model_spec_"):
        terms, design_of = formulaic_terms(model.X_model_spec_), partial(_design, model)
        predict = model.linear_predictor
        return read_formula(terms, design_of, model.coef_, intercept, predict, outputs)
    levels, names = getattr(model, "categorical_levels_", {}), tuple(model.term_names_)
    if any(name in levels for name in names):
        return with_exact_mean(_read_categories(model, levels, outputs))
    form = LinearModel(model.coef_, intercept)
    has_names = len(set(names)) == len(names) and not str(names[0]).startswith("_col_")
    texts = tuple(map(str, names)) if has_names else None
    own = Chain(as_numbers, model.linear_predictor)
    return with_exact_mean(Reading.of_plain_numbers(form, texts, outputs=outputs, own_output=own))


def _design(model: Any, frame: Any) -> Design:
    """The blocks of one of tabmat's matrices."""
    matrix = model.X_model_spec_.get_model_matrix(frame)
    is_split = hasattr(matrix, "matrices")
    blocks = zip(matrix.matrices, matrix.indices, strict=True) if is_split else [(matrix, np.s_[:])]
    return [(b.tocsr() if hasattr(b, "categories") else b.unpack(), own) for b, own in blocks]


def _read_categories(model: Any, levels: dict[str, list[Any]], outputs: OutputSchema) -> Reading:
    """A category's column holds its label's coefficient, so no one-hot columns are made."""
    coefficients: dict[str, list[float]] = {}
    for name, coefficient in zip(model.term_names_, model.coef_.tolist(), strict=True):
        coefficients.setdefault(name, []).append(coefficient)
    weights, recodings = np.ones(len(coefficients)), {}
    for source, (name, own) in enumerate(coefficients.items()):
        if name not in levels:
            weights[source] = own[0]
            continue
        effects = [0.0] * bool(model.drop_first) + own
        missing = 0.0 if model.cat_missing_method == "zero" else np.nan
        missing = effects.pop() if len(effects) > len(levels[name]) else missing
        recodings[source] = Categories(dict(zip(levels[name], effects, strict=True)), None, missing)
    sources = np.arange(len(weights))
    return Reading(
        form=LinearModel(weights, float(model.intercept_)),
        inputs=InputSchema(
            count=len(sources),
            encode=_Effects(sources, allows_infinity=False, categories=recodings),
            sources=sources,
            names=tuple(map(str, coefficients)),
            labels={source: recoding.codes for source, recoding in recodings.items()},
        ),
        outputs=outputs,
        own_output=Chain(partial(_frame, tuple(coefficients), levels), model.linear_predictor),
    )


@dataclass(frozen=True, eq=False)
class _Effects(ColumnEncoder):
    """Refuses the missing values that have no coefficient."""

    def __call__(self, table: Table) -> Matrix:
        columns: Floats = super().__call__(table)
        self._check(table, columns, self.sources, allows_nan=False)
        return columns

    def count_direct_columns(self) -> int:
        return 0


def _frame(names: tuple[str, ...], levels: dict[str, list[Any]], table: Table) -> Any:
    import pandas as pd

    def column(source: int, name: str) -> Any:
        if name not in levels:
            return table.numbers(np.array([source]), np.float64)[:, 0]
        positions, labels = table.labels(source)
        return pd.Categorical(pd.Categorical.from_codes(positions, labels), levels[name])

    return pd.DataFrame({name: column(source, name) for source, name in enumerate(names)})
