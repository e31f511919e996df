"""Runs a pipeline's transformers on the caller's data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import sklearn

from shapquad.data import ArrayTable, FrameTable, Table, as_table, is_sparse
from shapquad.data.columns import NamesInDoubtfulOrder, match_columns
from shapquad.models.recoding import LabelTypeError, require_same_kind
from shapquad.readers.common.containers import as_input
from shapquad.readers.common.examples import Examples
from shapquad.readers.sklearn.estimators import input_names, library_class
from shapquad.readers.sklearn.pipelines.comparing import tables_differ
from shapquad.readers.sklearn.pipelines.known_steps import KnownSteps
from shapquad.readers.sklearn.pipelines.lineage import Lineage
from shapquad.readers.sklearn.pipelines.lone_rows import LoneRows, works_cell_by_cell
from shapquad.readers.sklearn.pipelines.naming import Names, observing, output_names
from shapquad.readers.sklearn.pipelines.presentation import other_types
from shapquad.readers.sklearn.pipelines.steps import (
    BRANCHES,
    LABEL_ENCODERS,
    every_step,
    is_elementwise,
    members,
    plain_class,
    unwrap,
)

_EXAMPLE_ROWS = 8  # they only have to show the columns


class Transform:
    """A private copy of the fitted transformers that feed `width` columns to a model.

    Args:
        examples: Rows as the caller gave them. They show the names in the frames that steps return.
        learns_inputs: Whether they also tell the raw columns, if the first step recorded none.

    Attributes:
        n_inputs: The number of raw columns. None if there are none, or if nothing tells.
        names: Their names, if they have any.
        sample: What the steps make of a few of the examples, if there are any and that works.
        output_names: What the steps call the transformed columns, if that is known.
        lineage, sources: The raw column behind each transformed one.
        custom_steps: The steps that run code from outside scikit-learn, as messages name them.
        known_steps: The steps after those, if there are any and they work column by column.
    """

    fingerprinted = ("steps",)  # the rest follows from them, or depends on the example rows

    def __init__(
        self,
        steps: list[tuple[str, Any]],
        width: int | None,
        examples: Examples,
        learns_inputs: bool = True,
    ) -> None:
        self.steps = [copy.deepcopy(step) for _, step in steps]  # a refit changes them in place
        for step in every_step(self.steps):
            # We run our own threads, and a pool for each chunk only adds cost.
            if plain_class(step) in BRANCHES:
                step.n_jobs = 1
        self.width = width
        self.custom_steps = list(_custom_steps(steps))
        # scikit-learn keeps its settings for each thread, and ours must see the caller's.
        self.container = sklearn.get_config()["transform_output"]
        first = _first_fitted(self.steps[0])
        self.n_inputs: int | None = getattr(first, "n_features_in_", None)
        # Of an array, some libraries record the positions as names.
        self.names = self._fitted_names = _text_names(getattr(first, "feature_names_in_", None))
        # scikit-learn's steps record the names of a frame's columns. The user's own need not.
        self._may_want_a_frame = self.names is None and _is_custom_class(first)
        # Names for rows that have none. `_names_for_arrays` are tried before the bare array, and
        # `_spare_names` only if that fails.
        self._names_for_arrays = self._spare_names = None
        if self._may_want_a_frame:
            self._names_for_arrays = _names_in(examples.rows)
            self._spare_names = _text_names(examples.names) or _names_in(examples.explained)
        self._knows_order = self.n_inputs is not None or self.names is not None
        self._reorders = self._hands_on_names = False
        if self.n_inputs is None and learns_inputs and _is_custom_class(first):
            self._learn_inputs(examples)
        self.lineage, self.known_steps = Lineage(self.n_inputs or 0), None
        self.sources = np.arange(self.n_inputs or 0)
        if self.n_inputs is not None:
            named = [(name, step) for (name, _), step in zip(steps, self.steps, strict=True)]
            self.sources = self.lineage.through_steps(named, self.sources, width)
            if custom := [at for at, step in enumerate(steps) if any(_custom_steps([step]))]:
                self.known_steps = KnownSteps.of(named, custom[-1] + 1, width)
        is_columnwise = self.n_inputs and self.sources.ndim and (self.sources >= 0).all()
        self._lone_rows: LoneRows | None = None
        if is_columnwise and not self.custom_steps and works_cell_by_cell(self.steps):
            self._lone_rows = LoneRows(self.steps, self.lineage, self.sources)
        for step in self.steps:
            self._check_labels_in(unwrap(step))
        self.sample: Table | None = None
        with observing(self.steps) as observed, suppress(Exception), np.errstate(all="ignore"):
            # The examples may be meant for a model around this one. Bad rows are reported later.
            if examples.rows is not None and (self.n_inputs is not None or self.custom_steps):
                self.sample = self(_first_rows(examples.rows))
        names = output_names(self.steps, self.names, observed)
        self.output_names = names if names and width in (None, len(names)) else None
        is_order_known = self._knows_order or (learns_inputs and examples.names)
        if self._names_for_arrays and not is_order_known and self._order_matters(examples.rows):
            self.names = self.names and NamesInDoubtfulOrder(self.names)
            if learns_inputs or not self._hands_on_names:  # or else the explainer matches them
                self._names_for_arrays = NamesInDoubtfulOrder(self._names_for_arrays)

    def _order_matters(self, examples: Any) -> bool:
        """Whether the steps make something else of columns in another order, without noticing."""
        if (sample := self.sample) is None:
            return True
        rows, names = as_table(_first_rows(examples)), _text_names(sample.names)
        # The first order moves every column, and the second swaps any two.
        orders = np.roll(np.arange(rows.n_columns), 1), np.arange(rows.n_columns)[::-1]
        try:
            with np.errstate(all="ignore"):
                tables = (rows.select(order).snapshot() for order in orders)
                made = [self._run(as_input(each, _text_names(each.names))) for each in tables]
        except Exception:
            return not any(map(input_names, every_step(self.steps)))
        self._hands_on_names = names is not None and all(
            set(each.names or ()) == set(names)
            and not tables_differ(sample, each.select(match_columns(each, len(names), names)))
            for each in made
        )
        return any(m.n_columns != sample.n_columns or tables_differ(sample, m) for m in made)

    def _learn_inputs(self, examples: Examples) -> None:
        """Takes the raw columns to be those of the examples, unless they are texts or the like."""
        if self.names or examples.names:
            self.n_inputs = len(self.names or examples.names or ())
        self.names = self.names or _text_names(examples.names)
        rows = examples.rows
        if rows is None or _are_texts(rows):
            return
        with suppress(TypeError, ValueError):
            table = as_table(rows)
            if self.n_inputs is None:
                self.n_inputs, self.names = table.n_columns, _text_names(table.names)
            self._names_for_arrays = self._names_for_arrays and self.names

    def deliver_as(self, names: Names | None, spell: Callable[[Hashable], str]) -> None:
        """Put the transformed columns in the order of these names, which the model recorded.

        If the first step recorded no columns, it gets them in the caller's order, which need not
        be that of training, and may hand them on in that order.
        """
        made = self.output_names or ()
        if self._knows_order or not names or sorted(map(spell, made)) != sorted(names):
            return
        if self._hands_on_names:  # so any order is put right
            self.names = self.names and tuple(self.names)
        if len(set(names)) == len(names) and tuple(map(spell, made)) != tuple(names):
            by_spelling = {spell(name): name for name in made}
            self.output_names = tuple(by_spelling[name] for name in names)
            self._reorders, self.known_steps = True, None

    def _check_labels_in(self, step: Any) -> None:
        if plain_class(step) in LABEL_ENCODERS:
            own = input_names(step) or range(len(step.categories_))
            sources = np.broadcast_to(self.lineage.reads.get(id(step), -1), len(own)).tolist()
            raw = self.names or range(self.n_inputs or 0)
            names = [raw[s] if s >= 0 else name for s, name in zip(sources, own, strict=True)]
            step.transform = _CheckedTransform(step, names)
        for _, member in members(step):
            self._check_labels_in(member)

    def __call__(self, data: Any) -> Table:
        """Transform raw data as the caller gave it: a table, or texts, or what else it takes."""
        if self.n_inputs is not None:
            table = as_table(data)
            columns = match_columns(table, self.n_inputs, self.names)
            is_as_fitted = columns.tolist() == list(range(table.n_columns))
            table = table if is_as_fitted else table.select(columns)
            return self.of_inputs(table, checks_types=True)
        if isinstance(wanted := self._names_for_arrays, NamesInDoubtfulOrder):
            match_columns(as_table(data), len(wanted), wanted)
        if isinstance(data, Table):
            data = data.native
        if isinstance(data, str | bytes | dict):
            data = [data]
        elif hasattr(data, "to_pylist") and len(getattr(data, "shape", ())) < 2:
            data = data.to_pylist()  # a PyArrow array yields its own scalars, not text
        is_empty = isinstance(data, Sized) and not is_sparse(data) and not len(data)
        if is_empty and self.width is not None:
            return ArrayTable(np.empty((0, self.width)))
        return self._run(data.copy() if hasattr(data, "copy") else data)

    def of_callers_rows(self, table: Table) -> Table:
        """`of_inputs` with its checks, for the encoder. A lone row may take a short cut."""
        if table.n_rows == 1 and self._lone_rows is not None:
            return self._lone_rows(table, self.of_inputs)
        return self.of_inputs(table, checks_types=True)

    def of_inputs(self, table: Table, checks_types: bool = False) -> Table:
        """Transform a table of exactly the raw columns, in order."""
        if not table.n_rows and self.width is not None:  # which scikit-learn refuses
            return ArrayTable(np.empty((0, self.width)))
        try:
            made, n_failed = self._run_first_possible(self._presentations(table), self._run)
        except (AttributeError, IndexError, KeyError) as error:
            if not self._may_want_a_frame or table.names or self._names_for_arrays:
                raise
            raise ValueError(
                f"The pipeline's step {self.custom_steps[0]} fails on rows without column names "
                f"({type(error).__name__}: {error}). If it was fitted on a data frame, pass the "
                f"rows and the background as frames, or give feature_names=."
            ) from error
        if made.n_rows != table.n_rows:
            raise ValueError(
                f"The pipeline turned {table.n_rows} rows into {made.n_rows}. Each row must be "
                f"transformed on its own."
            )
        if checks_types and self.custom_steps:  # scikit-learn's steps take 7.0 for 7
            self._check_types(table, made, n_failed)
        return made

    def _presentations(self, table: Table) -> Iterator[Any]:
        if self._may_want_a_frame:
            names = self._if_one_for_each_input(self._names_for_arrays) or _text_names(table.names)
            if names:
                yield from self.lineage.needs.presentations(table, names)
            elif isinstance(table, FrameTable):
                yield table.snapshot().native
        yield from self.lineage.needs.presentations(table, self._fitted_names)
        if self._may_want_a_frame and (names := self._if_one_for_each_input(self._spare_names)):
            yield from self.lineage.needs.presentations(table, names)

    def _if_one_for_each_input(self, names: Names | None) -> Names | None:
        """The examples may be meant for a model around this one, which has other columns."""
        return names if names and len(names) == self.n_inputs else None

    def _check_types(self, table: Table, made: Table, n_failed: int) -> None:
        """Refuse rows of floats if the steps would not have `made` the same of 7 as of 7.0."""
        for columns, other in other_types(table, self.names, self.lineage.needs.unknown_reads):
            try:
                with np.errstate(all="ignore"):
                    again = self._run(next(islice(self._presentations(other), n_failed, None)))
            except Exception:
                continue  # so the steps were not fitted on that type
            if again.native.shape != made.native.shape or tables_differ(made, again):
                shown = [self.names[c] if self.names else c for c in columns[:4].tolist()]
                raise ValueError(
                    f"These rows hold only floats, as X.iloc[0], a list or an array makes of "
                    f"integers and truth values, and the pipeline's step "
                    f"{' or '.join(self.custom_steps)} tells those apart in the columns {shown}. "
                    f"Pass the container and types of training: X.iloc[[0]] for one row of a data "
                    f"frame."
                )

    def before_known_steps(self, table: Table) -> Table:
        """What the `known_steps` get for a table of exactly the raw columns."""
        assert self.known_steps is not None
        run = partial(self._run_first, self.known_steps.first)
        return self._run_first_possible(self._presentations(table), run)[0]

    def _run_first_possible(
        self, presentations: Iterator[Any], run: Callable[[Any], Table]
    ) -> tuple[Table, int]:
        """What `run` makes of the first one that it takes, and its position."""
        errors: list[Exception] = []
        try:
            for position, rows in enumerate(presentations):
                try:
                    return run(rows), position
                except Exception as error:
                    errors.append(error)
        except Exception as error:  # making the next presentation can fail too
            errors.append(error)
        # A presentation that got as far as an encoder tells more than one that the steps refused.
        raise next((error for error in errors if isinstance(error, LabelTypeError)), errors[0])

    def _run_first(self, n_steps: int, rows: Any) -> Table:
        with sklearn.config_context(transform_output=self.container):
            for step in self.steps[:n_steps]:
                rows = step.transform(rows)
        return as_table(rows)

    def _run(self, rows: Any) -> Table:
        made = self._run_first(len(self.steps), rows)
        if self.width not in (None, made.n_columns):
            raise ValueError(
                f"The pipeline made {made.n_columns} columns of this data, but its model was "
                f"fitted on {self.width}."
            )
        if self._reorders:
            return made.select(match_columns(made, made.n_columns, self.output_names))
        return made


class _CheckedTransform:
    """Replaces `transform` on our copy of an encoder, to refuse labels of the wrong type.

    The check sits at the encoder, since the steps before it may have changed the types.
    `names` are what messages call the encoder's columns.
    """

    def __init__(self, encoder: Any, names: list[Any]) -> None:
        self._encoder, self._names = encoder, names
        # Not `tolist`, which would turn dates into integers.
        self._known = [set(labels) for labels in encoder.categories_]

    def __call__(self, X: Any, **options: Any) -> Any:
        table = as_table(X)
        for column, known in enumerate(self._known[: table.n_columns]):
            named = ArrayTable(np.empty((0, 1)), (self._names[column],))
            require_same_kind(table.labels(column)[1], known, named, 0)
        return type(self._encoder).transform(self._encoder, X, **options)


def _are_texts(data: Any) -> bool:
    """Whether these are documents, which `as_table` would take for the cells of one row."""
    is_flat = isinstance(data, list | tuple) or len(getattr(data, "shape", ())) == 1
    return is_flat and all(isinstance(cell, str) for cell in data)


def _names_in(data: Any) -> Names | None:
    with suppress(TypeError, ValueError):
        return None if data is None else _text_names(as_table(_first_rows(data)).names)
    return None


def _first_rows(data: Any) -> Any:
    """A few rows of a table. A Series may be one row, so it stays whole."""
    if isinstance(data, Table) or len(getattr(data, "shape", ())) == 2:
        return as_table(data).rows(slice(_EXAMPLE_ROWS))
    is_long = isinstance(data, list) and data and isinstance(data[0], list | tuple | dict)
    return data[:_EXAMPLE_ROWS] if is_long else data


def _is_custom_class(step: Any) -> bool:
    return plain_class(step) is None or not hasattr(library_class(step), "transform")


def _custom_steps(steps: list[tuple[str, Any]], path: str = "") -> Iterator[str]:
    for name, wrapper in steps:
        kind = plain_class(step := unwrap(wrapper))
        is_custom_function = kind == "FunctionTransformer" and not is_elementwise(step.func)
        if is_custom_function or _is_custom_class(step):
            yield f"{path + name!r} ({type(step).__name__})"
        yield from _custom_steps(members(step), f"{path}{name}__")


def _first_fitted(step: Any) -> Any:
    """The step that recorded the raw columns, or else one of the user's that is first to get them.

    Containers ask a member even if it was dropped.
    """
    if hasattr(step, "n_features_in_"):
        return step
    inside = [member for _, member in members(unwrap(step))]
    firsts = [*map(_first_fitted, inside[:1] if plain_class(step) == "Pipeline" else inside)]
    recording = [first for first in firsts if hasattr(first, "n_features_in_")]
    return [*recording, *filter(_is_custom_class, firsts), step][0]


def _text_names(names: Any) -> Names | None:
    """Steps that are written for frames can rely only on names that are text."""
    are_text = names is not None and all(isinstance(name, str) for name in names)
    return tuple(map(str, names)) or None if are_text else None
