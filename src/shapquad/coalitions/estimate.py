"""Sampled values for any function or game, from a fixed number of calls."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Bools, Floats, in_batches
from shapquad.core.chunks import read_offset
from shapquad.core.features import Features, Groups
from shapquad.core.game import background_shares
from shapquad.core.threads import in_steps, working
from shapquad.data import Table, as_table
from shapquad.data.hybrids import Hybrids
from shapquad.data.label_order import require_same_order
from shapquad.errors import TooLargeError
from shapquad.indices import Index, Shapley, require_index
from shapquad.lazy import load
from shapquad.memory import require_memory
from shapquad.models.schemas import InputSchema
from shapquad.results.explanation import Explanation
from shapquad.results.fingerprints import fingerprint, table_fingerprint
from shapquad.results.origins import Origin, name_of

_SHAPLEY = Shapley()
MOST_PLAYERS = 10_000  # a batch holds a byte for each player and call
_FEWEST_CALLS = 64  # from which a standard error means something


def estimate(
    predict: Callable[[Any], ArrayLike],
    X: Any,
    background: Any,
    *,
    index: Index = _SHAPLEY,
    groups: Groups | None = None,
    background_weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    n_calls: int = 10_000,
    seed: int | None = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Explanation:
    """Sampled interventional values of any function of rows, with their standard errors.

    Args:
        predict: Takes a table of the kind of `X`, and returns `(n,)` or `(n, k)` numbers.
        X: The rows to explain, with the columns that `predict` takes.
        background: Rows whose values an absent feature takes. The estimate is for all of them.
        index: How coalitions are weighted.
        groups: Maps a name to columns, by name or position, that act as one player.
        background_weights: One weight for each background row.
        offset: Added to each row's output, and so to its base value.
        n_calls: The most hybrid rows to predict for each row of `X`. Besides those, each row of
            `X` and of the background is predicted once.
        seed: Fixes the sample. None draws a new one.
        batch_size: The most rows that `predict` gets at once. By default it suits their width.
        progress: Whether to show a bar; by default, on long work in a terminal or notebook.
    """
    caller = _Caller(predict, index, n_calls, seed, batch_size)
    if background is None:
        raise ValueError("estimate needs a background: rows whose values absent features take.")
    table, others = as_table(X), as_table(background)
    features = _features_of(table, others, groups)
    layout = features.layout(table)
    others = features.layout(others, "background").inputs(others)
    require_same_order("background_weights", background_weights, others.row_index)
    weights = background_shares(background_weights, others.n_rows)
    others, weights = others.rows(np.flatnonzero(weights)), weights[weights > 0]
    # Before any call, which may leave traces in the model.
    of_rows = table_fingerprint(others, weights)
    origin = Origin(name_of(predict), fingerprint(predict), others.n_rows, of_rows)
    hybrids = Hybrids(table, others, features.of_input, X)
    fields = caller.run(hybrids, table, features.count, weights, offset, progress)
    return Explanation(
        **fields,
        **_class_fields(predict, fields["values"]),
        data=layout.data(table),
        feature_names=list(layout.feature_names),
        feature_columns=layout.feature_columns,
        row_index=copy.deepcopy(table.row_index),
        game="interventional",
        origins=(origin,),
    )


def estimate_game(
    function: Callable[[Bools], ArrayLike],
    n_players: int,
    *,
    index: Index = _SHAPLEY,
    player_names: Sequence[Hashable] | None = None,
    n_calls: int = 10_000,
    seed: int | None = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Explanation:
    """Sampled values of any cooperative game, as an explanation of one row.

    `function` takes a boolean `(n, n_players)` array, one coalition a row, and returns `(n,)` or
    `(n, k)` worths. The other arguments are those of `estimate`.
    """
    _require_few(_at_least("n_players", n_players, 1))
    names: list[Hashable] = [f"x{at}" for at in range(n_players)]
    if player_names is not None:
        names = list(player_names)
    if not len(names) == len(set(names)) == n_players:
        raise ValueError(f"player_names must be {n_players} distinct names.")
    # A coalition is a hybrid of a row of all True and a background row of all False.
    everyone = np.ones((1, n_players), np.bool_)
    options: Any = {"n_calls": n_calls, "seed": seed, "batch_size": batch_size}
    result = estimate(function, everyone, ~everyone, index=index, progress=progress, **options)
    origin = Origin(result.model_name, result.model_fingerprint)
    return replace(
        result, data=None, feature_names=names, game="cooperative", scale="worth", origins=(origin,)
    )


def _features_of(table: Table, background: Table, groups: Groups | None) -> Features:
    """The features of a function that takes the table's columns as they are."""
    names = table.names
    if names is None and background.n_columns == table.n_columns:
        names = background.names
    spelled = None if table.names is None else tuple(map(str, table.names))
    columns = np.arange(table.n_columns)
    encode = methodcaller("numbers", columns, np.float64)
    schema = InputSchema(count=len(columns), encode=encode, sources=columns, names=spelled)
    return Features(schema, groups, names)


def _class_fields(predict: Any, values: Floats) -> dict[str, Any]:
    """What the outputs are, if the function is a classifier's `predict_proba`."""
    classes = getattr(getattr(predict, "__self__", None), "classes_", ())
    if getattr(predict, "__name__", "") != "predict_proba" or values.shape[2:] != (len(classes),):
        return {}
    names = np.asarray(classes).tolist()
    return {"output_names": names, "is_classifier": True, "scale": "probability", "log_rate": 0.0}


@dataclass(eq=False)
class _Caller:
    """Calls the function in batches, and turns what it returns into estimates."""

    function: Callable[[Any], ArrayLike]
    index: Index
    n_calls: int
    seed: int | None
    batch_size: int | None
    output_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"Expected a function, such as model.predict, not a {type(self.function).__name__}."
            )
        require_index(self.index)
        self.n_calls = _at_least("n_calls", self.n_calls, _FEWEST_CALLS)
        if self.seed is not None:
            self.seed = _at_least("seed", self.seed, 0)
        if self.batch_size is not None:
            self.batch_size = _at_least("batch_size", self.batch_size, 1)

    def run(
        self,
        hybrids: Hybrids,
        table: Table,
        n_players: int,
        weights: Floats,
        offset: ArrayLike | None,
        progress: bool | None,
    ) -> dict[str, Any]:
        """The fields of the explanation that depend on the sample."""
        calling, n_rows = load("shapquad.mixing.calling"), table.n_rows
        # Rows in which the same players matter share their calls, if they are enumerated.
        alike: dict[bytes, list[int]] = {}
        for row in range(n_rows):
            _require_few(len(movers := hybrids.movers(row)))
            alike.setdefault(movers.tobytes(), []).append(row)
        batches = in_batches(
            n_rows + len(weights), self.batch_size or calling.rows_per_call(hybrids.width)
        )
        ends = np.concatenate([self._call(hybrids.whole(batch)) for batch in batches])
        full, empty = ends[:n_rows], ends[n_rows:]
        shape = (n_rows, n_players, ends.shape[1])
        what = f"{n_players:,} values for each of {n_rows:,} rows"
        require_memory(16 * n_rows * n_players * shape[2], what, "Explain fewer rows at a time")
        values, errors = np.zeros(shape), np.zeros(shape)
        base_values = np.tile(weights @ empty, (n_rows, 1))
        if offset is not None:
            base_values += read_offset(offset, n_rows, shape[2])
        sampled = load("shapquad.coalitions.functions")
        function = sampled.CalledFunction(hybrids, weights, empty, self._call, self.batch_size)
        seed = np.random.SeedSequence(self.seed).entropy
        with working(1, n_rows, progress):
            for listed in in_steps(list(alike.values()), list(map(len, alike.values()))):
                rows, players = np.array(listed), hybrids.movers(listed[0])
                if len(players):
                    given = table.rows(rows), rows, full[rows], players
                    found = function.solve(*given, self.index, self.n_calls, seed)
                    values[rows[:, None], players] = found.values[0]
                    errors[rows[:, None], players] = (found.standard_errors or [0.0])[0]
        outputs = self.output_shape or ()
        return {
            "values": values.reshape(shape[:2] + outputs),
            "standard_errors": errors.reshape(shape[:2] + outputs),
            "base_values": base_values.reshape((n_rows, *outputs)),
            "index": self.index,
            "error_bound": None,
            "method": "sampling",
            "calls_model": True,
            "inexact_reason": f"estimated from up to {self.n_calls:,} evaluations for each row; "
            f"see standard_errors",
        }

    def _call(self, rows: Any) -> Floats:
        """The function's outputs, (n_rows, outputs)."""
        n_rows, returned = rows.shape[0], self.function(rows)
        if isinstance(returned, list) and _has_several_targets(self.function):
            returned = np.column_stack(returned)
        outputs = np.array(returned)  # a copy, as the function may reuse its buffer
        if outputs.dtype.kind not in "biuf":
            raise TypeError(
                f"The function must return numbers, not values of type {outputs.dtype}. For a "
                f"classifier, pass predict_proba or decision_function."
            )
        if self.output_shape is None:
            self.output_shape = outputs.shape[1:2]
        if outputs.shape != (n_rows, *self.output_shape) or not outputs.size:
            raise ValueError(
                f"The function returned shape {outputs.shape} for {n_rows} rows. It must return "
                f"one number for each row, or always equally many."
            )
        if not np.isfinite(outputs).all():
            raise ValueError("The function returned NaN or infinity, so the values are undefined.")
        return outputs.astype(np.float64, copy=False).reshape(n_rows, -1)


def _has_several_targets(method: Any) -> bool:
    """scikit-learn then lists the classes, and their probabilities, target by target."""
    classes = getattr(getattr(method, "__self__", None), "classes_", None)
    return isinstance(classes, list) and isinstance(classes[0], np.ndarray)


def _require_few(n_players: int) -> None:
    if n_players > MOST_PLAYERS:
        raise TooLargeError(
            f"The estimator takes up to {MOST_PLAYERS:,} players that can matter in a row, not "
            f"{n_players:,}. Join them with groups=."
        )


def _at_least(name: str, value: object, least: int) -> int:
    """The value as Python's own integer, since NumPy's narrow ones overflow."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)
