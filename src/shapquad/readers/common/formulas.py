"""Reads a linear model of a formula's design matrix as a model of the formula's variables.

The library still evaluates the terms. The columns that come from the same variables are added up
with their coefficients, so that a factor with thousands of levels is one column of the form.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from shapquad.arrays import Floats, Ints
from shapquad.data import FrameTable, Table
from shapquad.data.convert import as_dense
from shapquad.models.heads import Chain
from shapquad.models.products import LinearModel, finite_numbers
from shapquad.models.reading import Reading
from shapquad.models.schemas import Derivation, InputSchema, OutputSchema
from shapquad.readers.common.containers import as_input
from shapquad.readers.common.generalised import with_exact_mean
from shapquad.readers.common.refusals import unsupported

_ROUNDING = 1e-9  # as a share of the largest sum, how far one may move with the number of rows
# A design matrix, as some arrays or sparse matrices, each with the positions of its columns.
Design = Sequence[tuple[Any, Ints | slice]]


class FormulaTerm(NamedTuple):
    """A term such as `a:C(b)`, the variables that it reads, and its columns in the design."""

    name: str
    variables: Collection[str]
    columns: Sequence[int]


def formulaic_terms(spec: Any) -> list[FormulaTerm]:
    """The terms of a fitted `formulaic.ModelSpec`."""

    def column_of(variable: Any, term: Any) -> str:
        """`a.b` is a column if it is quoted, and otherwise an attribute of the column `a`."""
        is_whole = any(f.expr == variable or f"`{variable}`" in f.expr for f in term.factors)
        return str(variable if is_whole else variable.partition(".")[0])

    return [
        FormulaTerm(
            str(term),
            sorted({column_of(v, term) for v in spec.term_variables[term] if v.source == "data"}),
            columns,
        )
        for term, columns in spec.term_indices.items()
    ]


def read_formula(
    terms: Sequence[FormulaTerm],
    design_of: Callable[[Any], Design],
    coefficients: Floats,
    intercept: float,
    linear_predictor: Callable[[Any], Any],
    outputs: OutputSchema,
    order: Sequence[str] = (),
) -> Reading:
    """The reading of `design_of(frame) @ coefficients + intercept`.

    Args:
        design_of, linear_predictor: As the library has them, for a pandas frame of the variables.
        order: The columns of the training frame. Without them, the inputs follow the formula.
    """
    used = dict.fromkeys(name for term in terms for name in term.variables)
    names = tuple(name for name in dict.fromkeys([*order, *used]) if name in used)
    if not names:
        raise unsupported("model", "its formula reads no column", can_be_called=False)
    position = {name: at for at, name in enumerate(names)}
    given = finite_numbers("The model's coefficients", coefficients)
    weights = given.reshape(len(given), -1)
    n_outputs, sums = weights.shape[1], dict[tuple[int, ...], int]()
    sum_of_column, titles = np.zeros(len(weights), np.int64), dict[tuple[int, ...], str]()
    for term in terms:  # the intercept earns nothing for whichever input holds it
        inputs = tuple(sorted({position[name] for name in term.variables})) or (0,)
        sum_of_column[list(term.columns)] = sums.setdefault(inputs, len(sums))
        titles.setdefault(inputs, term.name)
    mixed = [inputs for inputs in sums if len(inputs) > 1]
    sources = [len(names) + mixed.index(own) if len(own) > 1 else own[0] for own in sums]
    columns, output = np.indices(weights.shape).reshape(2, -1)
    adding = csr_array(
        (weights.ravel(), (columns, sum_of_column[columns] * n_outputs + output)),
        shape=(len(weights), len(sums) * n_outputs),
    )
    total, as_frame = np.tile(np.eye(n_outputs), (len(sums), 1)), _PandasFrame(names)
    reading = Reading(
        form=LinearModel(total if given.ndim == 2 else total[:, 0], intercept),
        inputs=InputSchema(
            count=len(names),
            encode=_TermSums(as_frame, design_of, adding),
            sources=np.repeat(sources, n_outputs),
            names=names,
            combinations=tuple(Derivation(own, titles[own], is_certain=True) for own in mixed),
        ),
        outputs=outputs,
        own_output=Chain(as_frame, linear_predictor),
    )
    return with_exact_mean(reading)


@dataclass(frozen=True)
class _PandasFrame:
    """Makes a pandas frame with these names, from a table of exactly those columns."""

    names: tuple[str, ...]

    def __call__(self, table: Table) -> Any:
        import pandas as pd

        if isinstance(table, FrameTable) and table.row_index is None:
            return pd.DataFrame({name: table.column(at) for at, name in enumerate(self.names)})
        return as_input(table, self.names).reset_index(drop=True)


@dataclass(eq=False)
class _TermSums:
    """The encoder: the design matrix times `adding`."""

    as_frame: _PandasFrame
    design_of: Callable[[Any], Design]
    adding: Any
    is_row_by_row: bool = False
    fingerprinted = ("as_frame", "adding")  # since `design_of` may hold the training rows

    def __call__(self, table: Table) -> Floats:
        if not table.n_rows:
            return np.zeros((0, self.adding.shape[1]))
        frame = self.as_frame(table)
        sums = self._sums(frame)
        # The libraries drop rows with missing values, or let them through.
        if len(sums) < len(frame) or not np.isfinite(sums).all():
            raise _no_prediction(frame)
        if not self.is_row_by_row and (sums != sums[0]).any():
            self._require_row_by_row(frame, sums)
            self.is_row_by_row = True
        return sums

    def _sums(self, frame: Any) -> Any:
        with np.errstate(all="ignore"):
            try:
                design = self.design_of(frame)
            except Exception as error:  # patsy's and formulaic's errors have no other ancestor
                message = f"The model's formula cannot be applied to these rows: {error}"
                raise ValueError(message) from error
            return sum(as_dense(block @ self.adding[own]) for block, own in design)

    def _require_row_by_row(self, frame: Any, sums: Floats) -> None:
        """Rows must get the same sums when they come alone.

        The most unusual row shows x - x.mean(), and the most usual one shows x / x.max().
        """
        distances = abs(sums - sums.mean(axis=0)).sum(axis=1)
        for row in distances.argmax(), distances.argmin():
            alone = self._sums(frame.iloc[[row]].reset_index(drop=True))
            if not (len(alone) and abs(alone - sums[row]).max() <= _ROUNDING * abs(sums).max()):
                raise unsupported(
                    "model",
                    "a term of its formula, such as x - x.mean(), depends on the other rows",
                    "Use a transform that keeps what it learned, such as center(x)",
                    can_be_called=False,
                )


def _no_prediction(frame: Any) -> ValueError:
    if missing := [name for name in frame if frame[name].isna().any()]:
        return ValueError(
            f"The model cannot predict for the missing values in column {missing[0]!r}. Fill them "
            f"in as for training."
        )
    return ValueError(
        "The model cannot predict for some rows, since a term of its formula is NaN or infinite "
        "there. Look for values outside the range that its transforms take."
    )
