"""A model that is a function of other models' predictions, such as frequency times severity."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import as_table
from shapquad.data.columns import match_columns
from shapquad.explainer import Explainer
from shapquad.models.heads import Chain, OnMatrix
from shapquad.models.reading import Reading
from shapquad.readers import example_rows, register_reader
from shapquad.readers.common.combining import add_readings, compose, on_columns, selected
from shapquad.readers.common.methods import in_classes, read_method
from shapquad.readers.common.refusals import refuse_overrides

_SIGNS = ((np.add, 1.0), (operator.add, 1.0), (np.subtract, -1.0), (operator.sub, -1.0))
_ROWS_IN_A_PROBE = 16  # enough for a mean or a rank over the rows to show


class Composite:
    """function(*predictions), which can be explained like any other model.

    Args:
        function: Takes an array for each model and returns `(n,)` or `(n, k)` numbers. It must
            treat each row on its own.
        models: Fitted models, model files, functions of rows or other composites. Each gives its
            `predict`, or a classifier its `predict_proba` with a column for each class. A model
            file or a `Booster` gives its response, which for two classes is the positive one's
            probability. Models with column names may read different columns.
    """

    def __init__(self, function: Callable[..., Any], *models: Any) -> None:
        if not callable(function):
            raise TypeError(
                f"Composite takes a function first and then the models, as in "
                f"Composite(np.multiply, frequency, severity), not a {type(function).__name__}."
            )
        if not models:
            raise TypeError("Composite needs at least one model after its function.")
        self.function, self.models = function, models

    def predict(self, X: Any) -> Floats:
        """The function's result. Each call reads the models anew, so pass many rows at once."""
        table = as_table(X)
        with example_rows(X, None, may_call=True):
            reading = _read_function(self.function, self.models)
        if reading.own_output is None:  # there is no library to ask about one of the models
            return Explainer(reading, table.rows(slice(1))).predict(table)
        inputs = reading.inputs
        columns = match_columns(table, inputs.count, inputs.names, inputs.spell_name)
        return np.asarray(reading.own_output(table.select(columns)), np.float64)

    def __repr__(self) -> str:
        names = [getattr(self.function, "__name__", type(self.function).__name__)]
        return f"Composite({', '.join(names + [type(model).__name__ for model in self.models])})"


def _read(model: Composite) -> Reading:
    refuse_overrides(model, Composite)
    return _read_function(model.function, model.models)


def _read_function(function: Callable[..., Any], models: Sequence[Any]) -> Reading:
    members = _on_shared_inputs([_read_prediction(model) for model in models])
    shapes = tuple((m.form.n_outputs,) if m.form.has_output_axis else () for m in members)
    # An object may hold numbers that the user edits later.
    own = function if inspect.isroutine(function) else copy.deepcopy(function)
    call = _Call(own, shapes)
    shape = _probe(call)
    sign = next((sign for known, sign in _SIGNS if function is known), None)
    if sign is not None and shapes == (shape, shape):
        identity = np.eye(members[0].form.n_outputs)
        return add_readings(members, [identity, sign * identity], has_output_axis=bool(shape))
    return compose(members, OnMatrix(call), shape[0] if shape else 1, has_output_axis=bool(shape))


def _read_prediction(model: Any) -> Reading:
    if not (hasattr(model, "classes_") and hasattr(model, "predict_proba")):
        return read_method(model, "predict")
    reading, n_classes = read_method(model, "predict_proba"), len(model.classes_)
    if reading.form.n_outputs == n_classes:
        return reading
    return in_classes([reading], [range(n_classes)], [1.0], n_classes, has_output_axis=True)


def _on_shared_inputs(members: list[Reading]) -> list[Reading]:
    """The members as readings of all their columns, in the order in which they first occur."""
    schemas = [member.inputs for member in members]
    # Names are compared after every library has spelled them. One that replaces spaces, as LightGBM
    # does, goes last, since the others must still recognise their names.
    spellings = dict.fromkeys(s.spell_name for s in schemas if s.names and s.spell_name is not str)
    spell: Any = reduce(Chain, sorted(spellings or [str], key=lambda own: own(" ") != " "))
    own_names = [tuple(map(spell, schema.names or ())) for schema in schemas]
    names = tuple(dict.fromkeys(name for own in own_names for name in own))
    if any(len(set(own)) < len(own) for own in own_names):
        raise ValueError(
            "Two columns of this Composite have the same name to LightGBM. Rename one."
        )
    if not all(own_names):
        if len({s.count for s in schemas}) > 1 or any(own not in ((), names) for own in own_names):
            raise ValueError(
                f"Model {own_names.index(()) + 1} of this Composite has no column names, so all "
                f"its models must take the same columns in the same order. To give them different "
                f"columns, fit each on a data frame."
            )
        return members
    position, shared = {name: at for at, name in enumerate(names)}, []
    for member, own in zip(members, own_names, strict=True):
        columns = np.array([position[name] for name in own])
        moved = member if own == names else on_columns(member, columns, selected, len(names))
        shared.append(replace(moved, inputs=replace(moved.inputs, names=names, spell_name=spell)))
    return shared


@dataclass(frozen=True, eq=False)
class _Call:
    """Cuts a matrix into the models' predictions, of which a row has these `shapes`."""

    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]

    @property
    def widths(self) -> list[int]:
        return [shape[0] if shape else 1 for shape in self.shapes]

    def __call__(self, matrix: Floats) -> Any:
        blocks = zip(
            np.split(matrix, np.cumsum(self.widths)[:-1], axis=1), self.shapes, strict=True
        )
        return self.function(*(block if shape else block[:, 0] for block, shape in blocks))


def _probe(call: _Call) -> tuple[int, ...]:
    """The shape of a row's result. It refuses a function that does not treat rows on their own."""
    n_rows = _ROWS_IN_A_PROBE + max(call.widths)  # so that no axis can be mistaken for the rows
    rng = np.random.default_rng(0)
    blocks = [rng.dirichlet(np.full(max(2, k), 2.0), n_rows)[:, :k] for k in call.widths]
    made_up = np.hstack(blocks)
    given = ", ".join(f"(n, {shape[0]})" if shape else "(n,)" for shape in call.shapes)
    if isinstance(call.function, np.ufunc) and call.function.nin != len(blocks):
        raise TypeError(  # it would take a further array as the place for its result
            f"np.{call.function.__name__} takes {call.function.nin} arrays, but this Composite has "
            f"{len(blocks)} models. Write a function such as lambda a, b, c: a * b * c."
        )
    try:
        with np.errstate(all="ignore"):
            whole, *pieces = (
                np.array(call(rows.copy()), np.float64)
                for rows in (made_up, made_up[:2], made_up[:1:-1])
            )
    except Exception as error:
        raise ValueError(
            f"The function of this Composite failed on made-up predictions from 0 to 1, of shapes "
            f"{given}: {error}. It must return numbers. A classifier gives a column for each "
            f"class, so take the positive one as p[:, 1]."
        ) from error
    if whole.ndim not in (1, 2) or len(whole) != n_rows or not whole.size:
        raise ValueError(
            f"The function of this Composite must return shape (n,) or (n, k), but for n = "
            f"{n_rows} and predictions of shapes {given} it returned {whole.shape}."
        )
    for piece, expected in zip(pieces, (whole[:2], whole[:1:-1]), strict=True):
        if piece.shape != expected.shape or not np.allclose(
            piece, expected, atol=0, equal_nan=True
        ):
            raise ValueError(
                "What the function of this Composite returns for a row depends on the other rows, "
                "or on chance, so a row has no output of its own. Work out means, ranks and the "
                "like beforehand, and use them as constants."
            )
    return whole.shape[1:]


register_reader(Composite, _read)
