"""Gives rows to a model that we call, in the container, names and types that it expects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np

from shapquad.data import ArrayTable, FrameTable, SparseTable, Table, as_table, is_sparse
from shapquad.data.columns import are_default_names, match_columns
from shapquad.data.stacking import in_container_of
from shapquad.readers.ancestry import BOOSTERS, library_of
from shapquad.readers.common.containers import as_input

_ROWS_IN_A_PROBE = 16  # few enough to cost nothing, and enough to show effects between rows


@dataclass(frozen=True, eq=False)
class Feed:
    """A model's inputs, and the way to hand them over.

    Attributes:
        probe: A few rows of the inputs, to try the model on.
        is_example: Whether those are real rows, whose container and types all others then get.
        sparse_type: The caller's class of sparse matrix.
        knows_order: Whether the model or the caller gave the `names`, and not the background.
    """

    probe: Table
    names: tuple[str, ...] | None
    spell_name: Callable[[Hashable], str] = str
    is_example: bool = True
    sparse_type: Any = None
    knows_order: bool = True

    def __call__(self, table: Table) -> Any:
        """A copy, since the model may write to it."""
        like = self.probe
        if self.names and table.names != self.names and set(table.names or ()) == set(self.names):
            table = table.select(match_columns(table, like.n_columns, self.names))
        if not self.is_example:
            table = _in_pandas(table) if self.names else table
            return as_input(table.snapshot(), self.names)
        if isinstance(like, ArrayTable):
            rows = as_input(table, None)
            return rows.toarray() if is_sparse(rows) else np.array(rows, order="C")
        if (table.signature, table.names) != (like.signature, like.names):
            table = in_container_of(like, table)
        if isinstance(table, SparseTable):
            rows = as_input(table, None).copy()
            return rows if self.sparse_type is None else self.sparse_type(rows)
        return table.snapshot().native


def feeds(model: Any, rows: Any, has_other_names: bool) -> Iterator[Feed]:
    """The ways to try, the likeliest first. There is none if the inputs cannot be known.

    Args:
        rows: The caller's rows, if they are what this model gets, and otherwise None.
        has_other_names: Whether the caller has named the features, with `feature_names`.
    """
    count, names, spell = _recorded_inputs(model)
    table = None if rows is None else as_table(rows)
    if table is None or not table.n_rows:
        if count:
            made_up = np.random.default_rng(0).random((_ROWS_IN_A_PROBE, count))
            yield Feed(ArrayTable(made_up), names, spell, is_example=False)
        return
    spread = np.linspace(0, table.n_rows - 1, min(table.n_rows, _ROWS_IN_A_PROBE))
    table = table.rows(spread.astype(np.intp))
    is_named = table.names is not None and not are_default_names(table.names)
    own = tuple(map(str, table.names or ())) if is_named and not has_other_names else None
    is_records = is_named and not isinstance(table, FrameTable)
    probe = as_table(as_input(table, own)) if is_records else table
    ways = [Feed(probe, own, knows_order=own == names)]
    # Other people's wrappers may record the columns that they hand on, and not those they take.
    is_trusted = type(model).__module__.partition(".")[0] == library_of(model)
    if count:
        try:
            inputs = table.select(match_columns(table, count, names, spell, "background"))
        except ValueError:
            if is_trusted:
                raise
        else:
            is_booster = library_of(model) in BOOSTERS
            if names or not is_booster:  # a booster without names still reads categories
                inputs = as_table(as_input(inputs, names))
            is_first = is_trusted or (names is not None and not is_named)
            ways = [] if is_trusted and is_booster else ways  # it may not notice a wrong order
            ways.insert(0 if is_first else 1, Feed(inputs, names, spell))
    for way in ways:
        yield replace(way, sparse_type=type(rows) if is_sparse(rows) else None)
    for way in ways:  # no model records the library of its frames
        if (frame := _in_pandas(way.probe)) is not way.probe:
            yield replace(way, probe=frame)


def _recorded_inputs(model: Any) -> tuple[int | None, tuple[str, ...] | None, Any]:
    """The number of columns that the model was fitted on, their names, and how it spells those."""
    library, spell = library_of(model), str
    count, names = (getattr(model, name, None) for name in ("n_features_in_", "feature_names_in_"))
    default = "{}"
    if library == "lightgbm" and hasattr(booster := getattr(model, "booster_", model), "num_trees"):
        names, default = booster.feature_name(), "Column_{}"
        spell = import_module("shapquad.readers.lightgbm.reader").spell_name
    elif library == "catboost":
        names = model.feature_names_
    elif library == "xgboost" and hasattr(model, "num_features"):
        count, names = model.num_features(), model.feature_names
    if names is None:
        return int(count) if isinstance(count, Integral) else None, None, str
    names = tuple(map(str, names))
    is_default = names == tuple(map(default.format, range(len(names))))
    return len(names), None if is_default else names, spell


def _in_pandas(table: Table) -> Table:
    if not isinstance(table, FrameTable) or table.frame.implementation.is_pandas():
        return table
    can_convert = find_spec("pandas") and find_spec("pyarrow")
    return as_table(table.native.to_pandas()) if can_convert else table
