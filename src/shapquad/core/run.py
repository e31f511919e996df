"""One call of an explainer: its rows, taken through the game one chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shapquad import budgets
from shapquad.arrays import Floats, Ints
from shapquad.core import threads
from shapquad.core.chunks import Chunk, read_offset
from shapquad.core.features import ColumnLayout, Placement
from shapquad.core.game import SubsetList
from shapquad.core.prepared import PreparedModel
from shapquad.core.scales import Solution
from shapquad.data import Table, is_sparse
from shapquad.data.device import on_host
from shapquad.data.label_order import require_same_order
from shapquad.indices import Index, require_index
from shapquad.memory import require_memory
from shapquad.results.result import METHODS

# A listed subset is a Python tuple, a row of players, and its place in a few sorted copies.
_BYTES_PER_SUBSET = 200


class Solvers(NamedTuple):
    """A solver for each order, where its values go among the features, and the size of a chunk."""

    by_order: list[SubsetList]
    placements: list[Placement]
    chunk_rows: int

    @property
    def subsets(self) -> list[Ints]:
        """For each order, the subsets of features that get values."""
        return [placement.subsets for placement in self.placements]

    def arrange(self, values: list[Floats]) -> list[Floats]:
        """Each solver's values, moved to those subsets."""
        return [place(own) for place, own in zip(self.placements, values, strict=True)]


@dataclass(slots=True)
class Accuracy:
    """The worst of a run's chunks so far. `Solution` describes the fields."""

    error_bound: float | None = 0.0
    relative_error: float | None = None
    method: str = METHODS[0]

    @classmethod
    def of(cls, model: PreparedModel) -> Accuracy:
        """A model that is called has no formula, even if few players let clauses stand for it."""
        return cls(method="enumeration") if model.description["calls_model"] else cls()

    def include(self, solution: Solution, gain: float = 1.0) -> None:
        """`gain` is at most how many times the arranging has magnified a solver's errors."""
        bounds = self.error_bound, solution.error_bound
        self.error_bound = (
            None if bounds[0] is None or bounds[1] is None else max(bounds[0], bounds[1] * gain)
        )
        if solution.method != self.method:
            self.method = max(self.method, solution.method, key=METHODS.index)
        if solution.standard_errors is not None:
            self.relative_error = max(self.relative_error or 0.0, solution.relative_error)

    def fields(self, models_reason: str | None) -> dict[str, Any]:
        reasons = [models_reason] if models_reason else []
        if self.method == "rescaling":
            reasons.append("rescaled from the raw values, as shap does")
        if self.relative_error is not None:
            reasons.append(
                f"sampled, with standard errors of up to {100 * self.relative_error:.2g}% of a "
                f"row's largest value"
            )
        return {
            "method": self.method,
            "error_bound": None if models_reason else self.error_bound,
            "inexact_reason": "; ".join(reasons) or None,
        }


@dataclass(eq=False, slots=True)
class Run:
    """One call's rows and options.

    Attributes:
        table: The rows as the caller gave them, and `layout` where the features are among them.
        row_index: The pandas index of the caller's rows, or None.
        offset: What is added to each row's raw output, (n, 1 or k), or None.
        y: Each row's target, as the response wants it, or None.
    """

    model: PreparedModel
    table: Table
    layout: ColumnLayout
    row_index: Any
    index: Index
    offset: Floats | None
    y: Floats | None
    n_jobs: int | None
    progress: bool | None
    n_rows: int = field(init=False)

    def __post_init__(self) -> None:
        self.n_rows = self.table.n_rows

    @classmethod
    def checked(
        cls,
        model: PreparedModel,
        table: Table,
        row_index: Any,
        index: Index,
        offset: ArrayLike | None,
        y: ArrayLike | None,
        n_jobs: int | None,
        progress: bool | None,
    ) -> Run:
        """The run for what the caller passed, or an error that says what is wrong with it."""
        require_index(index)
        n_rows, layout = table.n_rows, model.features.layout(table)
        offsets = None if offset is None else _read_offset(model, offset, n_rows, row_index)
        has_targets = y is not None or model.response is not None
        targets = _read_targets(model, y, n_rows, row_index) if has_targets else None
        if model.features.derived:  # last, as it takes time
            with threads.working(n_jobs, n_rows, progress, "Probing the steps"):
                checked = model.checked_on(layout, table)
        else:
            checked = model.checked_on(layout, table)
        if checked is not model:
            layout = checked.features.layout(table)
        return cls(checked, table, layout, row_index, index, offsets, targets, n_jobs, progress)

    def with_gradients(self) -> Run:
        return replace(self, model=self.model.with_shared_combinations())

    @property
    def n_features(self) -> int:
        return self.model.features.count

    def working(self) -> AbstractContextManager[None]:
        """The call's threads and progress bar. Loop over the chunks within this block."""
        return threads.working(self.n_jobs, self.n_rows, self.progress)

    def chunk_rows(self, numbers_per_row: int) -> int:
        """How many rows to take at once, if each gives `numbers_per_row` for each raw output."""
        form = self.model.reading.form
        width = (numbers_per_row + self.model.scale.numbers_per_row) * max(
            form.additive.n_outputs, self.model.n_outputs
        )
        return max(1, budgets.CHUNK_BYTES // (8 * (1 + self._count_columns() + width)))

    def _count_columns(self) -> int:
        """How many numbers an encoded row takes."""
        form, native = self.model.reading.form, self.table.native
        if form.reads_sparse and is_sparse(native):
            return 2 * native.nnz // max(1, self.n_rows)
        return form.n_features

    def chunks(self, size: int) -> Iterator[Chunk]:
        """Near-equal chunks of at most `size` rows."""
        inputs, encode = self.layout.inputs(self.table), self.model.encode
        if 0 < self.n_rows <= size:
            rows = slice(0, self.n_rows)
            yield Chunk(rows, inputs, inputs.encoded_by(encode), self.offset, self.y)
            return
        for rows in threads.in_steps(self._split(size)):
            own = inputs.rows(rows)
            yield Chunk(rows, own, own.encoded_by(encode), *self._offset_and_y(rows))

    def solvers(self, orders: Sequence[int], way_out: str = "", keeps_rows: bool = True) -> Solvers:
        """The solvers for these orders, or a refusal if their subsets cannot fit in memory."""
        key = self.layout, self.index, self.n_rows, self._count_columns(), keeps_rows, *orders
        return self.model.last_solvers.get(key, lambda: self._solvers(orders, way_out, keeps_rows))

    def _solvers(self, orders: Sequence[int], way_out: str, keeps_rows: bool) -> Solvers:
        model = self.model
        # The highest order first, which is the one to be refused before any other is listed.
        n_subsets = sum(model.scale.count_subsets(order) for order in reversed(orders))
        if orders[-1] > 1:
            n_kept = self.n_rows if keeps_rows else 1
            kept_bytes = np.dtype(model.dtype).itemsize * n_kept * model.n_outputs
            require_memory(
                n_subsets * (_BYTES_PER_SUBSET + kept_bytes),
                f"Up to {n_subsets:,} interactions of order {orders[-1]} for {n_kept:,} rows",
                way_out,
            )
        size = self.chunk_rows(n_subsets)
        by_order = [model.solver(self.index, order, min(size, self.n_rows)) for order in orders]
        return Solvers(by_order, [self.layout.placement(solver) for solver in by_order], size)

    def solve(self, solvers: Solvers) -> Iterator[tuple[slice, Solution]]:
        """Each chunk's rows, and their values for `solvers.subsets`."""
        scale = self.model.scale
        for chunk in self.chunks(solvers.chunk_rows):
            yield chunk.rows, scale.solve(chunk, solvers.by_order, self.index, solvers.arrange)

    def allocate(self, width: int, way_out: str) -> Floats:
        """(n, width, outputs) zeros, or a refusal. They take no memory until they are written."""
        shape = (self.n_rows, width, self.model.n_outputs)
        what = f"{width:,} values for each of {self.n_rows:,} rows"
        require_memory(np.dtype(self.model.dtype).itemsize * math.prod(shape), what, way_out)
        return np.zeros(shape, self.model.dtype)

    def result_fields(self, accuracy: Accuracy | None = None) -> dict[str, Any]:
        """What every kind of result holds beside its values."""
        model, layout = self.model, self.layout
        base_values = np.empty((self.n_rows, model.n_outputs))
        if self.offset is None and self.y is None:
            base_values[:] = model.scale.base_values(None, None)
        else:
            for rows in self._split(self.chunk_rows(1)):
                base_values[rows] = model.scale.base_values(*self._offset_and_y(rows))
        fields = model.description.copy()
        if accuracy is not None:
            fields |= accuracy.fields(fields["inexact_reason"])
        if fields["output_names"] is not None:
            fields["output_names"] = list(fields["output_names"])
        fields["base_values"], fields["data"] = model.shaped(base_values), layout.data(self.table)
        fields["feature_names"] = list(layout.feature_names)
        fields["feature_columns"] = layout.feature_columns and list(layout.feature_columns)
        fields["row_index"] = None if self.row_index is None else self.row_index.copy(deep=True)
        fields["index"], fields["dependencies"] = self.index, model.dependencies.by_name(layout)
        return fields

    def _split(self, size: int) -> list[slice]:
        n_rows = self.n_rows
        count = -(-n_rows // size)
        return [slice(n_rows * at // count, n_rows * (at + 1) // count) for at in range(count)]

    def _offset_and_y(self, rows: slice) -> tuple[Floats | None, Floats | None]:
        offset, y = self.offset, self.y
        return None if offset is None else offset[rows], None if y is None else y[rows]


def _read_targets(model: PreparedModel, y: Any, n_rows: int, row_index: Any) -> Floats | None:
    require_same_order("y", y, row_index)
    targets = None if model.response is None else model.response.targets(on_host(y), n_rows)
    if targets is None and y is not None:
        raise ValueError('y is used only with output="log_loss".')
    return targets


def _read_offset(model: PreparedModel, offset: ArrayLike, n_rows: int, row_index: Any) -> Floats:
    if not model.reading.outputs.takes_offset:
        raise ValueError(
            "An offset belongs to the margin, but this model is called for its probability or "
            "prediction. Explain a function that returns the margin, or leave offset out."
        )
    require_same_order("offset", offset, row_index)
    by_row = read_offset(on_host(offset), n_rows, model.reading.form.n_outputs)
    return by_row - model.reading.outputs.replaced_by_offset
