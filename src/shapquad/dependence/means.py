"""The mean output over the background while some inputs are held at points.

Points are the rows of a table of all the inputs, of which only the held ones count.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, in_batches
from shapquad.core import threads
from shapquad.core.chunks import Chunk
from shapquad.core.guard import ROWS_PER_CHECK
from shapquad.core.prepared import PreparedModel
from shapquad.core.probing import encode_hybrids
from shapquad.data import Table, is_sparse
from shapquad.data.hybrids import Hybrids
from shapquad.lazy import cached_property, load
from shapquad.memory import require_memory
from shapquad.models.form import Form
from shapquad.models.mixed import InputRows
from shapquad.models.sums import FormSum, SumPart
from shapquad.models.trees import TreeEnsemble
from shapquad.results.summary import frame_library_of

# Enough hybrids to hide the guard and a pipeline's cost for each call, and few enough for Ctrl-C.
_MOST_ROWS_PER_STEP = 2**15


class Means:
    """Partial dependence of one explainer's output, on its background.

    Attributes:
        rows, weights: The background's inputs, and weights that sum to 1.
        parts: The sums of trees that make up the model's form, or None if there is anything else.
    """

    def __init__(self, model: PreparedModel) -> None:
        if model.description["output"] == "log_loss":
            raise ValueError(
                "Partial dependence is of a model's output, and not of its loss. Use "
                'output="raw" or output="response".'
            )
        if model.background_inputs is None or model.background is None:
            raise ValueError(
                "Partial dependence is a mean over a background. Pass the training rows or a "
                "sample of them, as in sq.Explainer(model, background)."
            )
        self.model, self._background = model, model.background
        self.rows, self.weights = model.background_inputs, model.background.weights
        self.parts = _tree_parts(model.reading.form.additive)

    def columns_of(self, inputs: Ints) -> Bools | None:
        """The form's columns that these inputs make, or None if other inputs may join in one.

        All of a derived column's candidates count, since a point may lie where no probe has been.
        """
        schema = self.model.reading.inputs
        is_held = np.zeros(schema.count, bool)
        is_held[inputs] = True
        if not (schema.combinations or schema.combined):
            return is_held[schema.sources]
        members = [is_held[list(combination)] for combination in schema.combinations]
        in_part, wholly = (
            np.append(is_held, np.array([test(own) for own in members], bool))[schema.sources]
            for test in (np.any, np.all)
        )
        for column, read in schema.combined.items():
            in_part[column], wholly[column] = is_held[list(read)].any(), is_held[list(read)].all()
        return wholly if np.array_equal(in_part, wholly) else None

    def has_formula(self, inputs: Ints) -> bool:
        """Whether one pass over the background serves all points."""
        is_sum_of_trees = self.parts is not None and not self.model.is_bent
        return is_sum_of_trees and self.columns_of(inputs) is not None

    def by_formula(self, points: Table, sets: Sequence[Ints]) -> Floats:
        """(sets, points, outputs), for disjoint sets of inputs that each have a formula."""
        model, background = self.model, self._background
        n_bytes = 8 * len(sets) * points.n_rows * model.n_outputs
        require_memory(4 * n_bytes, "These curves", "Use fewer points or fewer features")
        # This checks that columns come from the inputs that they claim. A copy takes the check, so
        # that the explainer still makes its own on real rows.
        layout, first = model.features.layout(points), points.rows(slice(ROWS_PER_CHECK))
        with threads.set_up():
            copy.copy(model).checked_on(layout, first)
        rows = model.encode(points)
        model.scale.check(Chunk(slice(None), points, rows))
        columns = rows.columns if isinstance(rows, InputRows) else rows
        held = np.full(columns.shape[1], load("shapquad.dependence.loops").NO_SET)
        for number, inputs in enumerate(sets):
            held[self.columns_of(inputs)] = number
        means = model.scale.base_values(None, None)
        assert self.parts is not None
        for part in threads.in_steps(self.parts):
            own = slice(None) if part.form is model.reading.form else part.columns
            trees = load("shapquad.dependence.trees").RoutedTrees(part.form)
            given = replace(background, rows=background.rows[:, own]), columns[:, own], held[own]
            means = means + trees.changes(*given, len(sets)) @ part.weights
        return means

    def at(self, points: Table, inputs: Ints) -> Floats:
        """(points, outputs), by the faster way that applies."""
        if self.has_formula(inputs):
            return self.by_formula(points, [inputs])[0]
        means = np.zeros((points.n_rows, self.model.n_outputs))
        for at, donors, outputs in self._hybrid_outputs(points, inputs, self.rows):
            means[at] += np.einsum("b,pbk->pk", self.weights[donors], outputs)
        return means

    def curves(self, points: Table, inputs: Ints, rows: Ints) -> Floats:
        """(rows, points, outputs) for the background's rows at these positions."""
        shape = len(rows), points.n_rows, self.model.n_outputs
        what = f"{shape[0]:,} individual curves of {shape[1]:,} points"
        require_memory(8 * math.prod(shape), what, "Ask for fewer, as with individual=100")
        curves = np.empty(shape)
        for at, donors, outputs in self._hybrid_outputs(points, inputs, self.rows.rows(rows)):
            curves[donors, at[:, None]] = outputs
        return curves

    def outputs(self, rows: Table) -> Floats:
        """(n, outputs) for a table of the inputs."""
        chunk = Chunk(slice(None), rows, encode_hybrids(self.model.encode, rows))
        return self.model.scale.predict(chunk)

    def _hybrid_outputs(
        self, points: Table, inputs: Ints, rows: Table
    ) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Batches of points and of rows, and the (points, rows, outputs) of their hybrids."""
        for at in in_batches(points.n_rows, self.rows_per_step):
            self.model.encode(points.rows(at))  # hybrids skip some checks, which points must pass
        is_held = np.isin(np.arange(rows.n_columns), inputs)
        hybrids, size = Hybrids(points, rows, is_held.astype(np.intp)), self.rows_per_step
        of_rows = in_batches(rows.n_rows, size)
        for at in threads.in_steps(in_batches(points.n_rows, size // len(of_rows[0]))):
            for donors in threads.in_steps(of_rows):
                pairs = np.repeat(at, len(donors)), np.tile(donors, len(at))
                table = hybrids.table(*pairs, np.tile([False, True], (len(pairs[0]), 1)))
                yield at, donors, self.outputs(table).reshape(len(at), len(donors), -1)

    @cached_property
    def library(self) -> str | None:
        return frame_library_of(self.rows)

    @cached_property
    def rows_per_step(self) -> int:
        """How many rows to take through the model at once."""
        form, native = self.model.reading.form, self.rows.native
        n_inputs = 4 * native.nnz // self.rows.n_rows if is_sparse(native) else native.shape[1]
        n_columns = 0 if form.reads_sparse and is_sparse(native) else form.n_features
        width = 1 + n_inputs + n_columns + form.additive.n_outputs + self.model.n_outputs
        return max(1, min(_MOST_ROWS_PER_STEP, budgets.CHUNK_BYTES // (8 * width)))


def _tree_parts(form: Form) -> list[SumPart] | None:
    if isinstance(form, TreeEnsemble):
        return [SumPart(form, np.arange(form.n_features), np.eye(form.n_outputs))]
    if not isinstance(form, FormSum):
        return None
    parts = []
    for outer in form.parts:
        if (inner := _tree_parts(outer.form)) is None:
            return None
        parts += [
            SumPart(p.form, outer.columns[p.columns], p.weights @ outer.weights) for p in inner
        ]
    return parts
