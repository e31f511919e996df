"""Encoders turn a table of a model's inputs into the columns that its form reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from shapquad.arrays import Bools, Floats, Ints, Matrix
from shapquad.data import SparseTable, Table
from shapquad.models.recoding import Recoding

EncodeFunction: TypeAlias = Callable[[Table], Matrix]
# Set while hybrids are encoded. The rows that they are made of have passed an encoder's checks.
encoding_hybrids = ContextVar("encoding_hybrids", default=False)


class Encoder:
    """An `EncodeFunction` that can also say what it does. By default, nothing is known."""

    # The library whose own container of rows, such as `xgboost.DMatrix`, it can read.
    container_library: str | None = None

    def __call__(self, table: Table) -> Matrix:
        raise NotImplementedError

    def for_floats(self) -> ColumnEncoder | None:
        """The `ColumnEncoder` that does the same to an array of floats, which a GPU can apply."""
        return None

    def recodings(self, table: Table) -> Mapping[int, Recoding]:
        """The recoding of each input that holds labels in this table."""
        return {}

    def count_direct_columns(self) -> int:
        """How many leading columns hold just an input's numbers, or the codes of its labels."""
        return 0

    def column_names(self) -> Sequence[str]:
        """The names that a pipeline gives to the columns, such as "Job_freelance", if any."""
        return ()

    def likely_labels(self) -> Sequence[Sequence[str]]:
        """Lists of texts, some of which may be the labels of an input. They only suggest trials."""
        return ()

    def unplaced_labels(self) -> Sequence[Sequence[Hashable]]:
        """Lists of labels that the model stores without the inputs that they belong to."""
        return ()


def describe(encode: EncodeFunction) -> Encoder:
    """What is known about `encode`. Nothing is known about a user's plain function."""
    return encode if isinstance(encode, Encoder) else Encoder()


@dataclass(frozen=True, eq=False)
class ColumnEncoder(Encoder):
    """Makes each column from one input. The CPU and `cuda.encoding` both follow these fields.

    Attributes:
        sources: The input behind each column.
        dtype: The float type that the library casts to before it compares.
        absent: What an entry that a sparse matrix does not store stands for.
        marker: The number that counts as missing, besides NaN.
        zero_bands: For each column, the size up to which a number counts as missing, or -1.
        floor: Lower numbers are raised to this one.
        truncates: For each column, whether only a number's whole part counts.
        allows_nan, allows_infinity, allows_negative: What the model takes in any input, even in
            one that it never reads. A number that overflows `dtype` counts as infinity.
        refuses_sparse_nan: Whether it refuses NaN in a sparse matrix, even if `allows_nan`.
        keeps_sparse: Whether sparse rows stay sparse. The columns must then be all the inputs, in
            their order, and they are only cast and checked.
        categories: The recoding of each input that always holds labels.
    """

    sources: Ints
    dtype: DTypeLike = np.float64
    _: KW_ONLY
    absent: float = 0.0
    marker: float = math.nan
    zero_bands: Floats | None = None
    floor: float = -math.inf
    truncates: Bools | None = None
    allows_nan: bool = True
    allows_infinity: bool = True
    allows_negative: bool = True
    refuses_sparse_nan: bool = False
    keeps_sparse: bool = False
    categories: Mapping[int, Recoding] = field(default_factory=dict)

    def __call__(self, table: Table) -> Matrix:
        dtype, recodings = self.cast_for(table), self.recodings(table)
        allows_all = self.allows_nan and self.allows_infinity and self.allows_negative
        is_checked = self.refuses_sparse_nan or not allows_all
        numbers = self._checked_inputs(table, dtype, recodings) if is_checked else None
        if self.keeps_sparse and numbers is not None:
            return numbers
        if self.keeps_sparse and isinstance(table, SparseTable):
            return table.native.astype(dtype, copy=False)
        if recodings:
            columns = self._recoded(table, dtype, recodings)
        elif numbers is None:
            columns = table.numbers(self.sources, dtype, self.absent)
        else:
            columns = numbers[:, self.sources]
        if dtype is not self.dtype:
            columns = columns.astype(self.dtype)
        if not math.isnan(self.marker):
            columns[columns == columns.dtype.type(self.marker)] = np.nan
        if self.zero_bands is not None:
            columns[np.abs(columns) <= self.zero_bands] = np.nan
        if self.floor > -math.inf:
            np.maximum(columns, self.floor, out=columns)
        if self.truncates is not None:
            columns[:, self.truncates] = np.trunc(columns[:, self.truncates])
        return columns

    def cast_for(self, table: Table) -> DTypeLike:
        """The type that this table's numbers are rounded to. For floats it must be `dtype`."""
        return self.dtype

    def for_floats(self) -> ColumnEncoder | None:
        return None if self.categories else self

    def recodings(self, table: Table) -> Mapping[int, Recoding]:
        return self.categories

    def count_direct_columns(self) -> int:
        return len(self.sources)

    def _recoded(self, table: Table, dtype: DTypeLike, recodings: Mapping[int, Recoding]) -> Matrix:
        sources = self.sources.tolist()
        is_plain = np.array([source not in recodings for source in sources], bool)
        columns = np.empty((table.n_rows, len(sources)), dtype, order="F")
        columns[:, is_plain] = table.numbers(self.sources[is_plain], dtype, self.absent)
        for position, source in enumerate(sources):
            if source in recodings:
                columns[:, position] = recodings[source](table, source)
        return columns

    def _checked_inputs(
        self, table: Table, dtype: DTypeLike, recodings: Mapping[int, Recoding]
    ) -> Matrix | None:
        """Check every input. Returns the numbers of those without labels, if the table is dense."""
        if isinstance(table, SparseTable):
            with np.errstate(over="ignore"):
                stored = table.native.data.astype(dtype, copy=False)
            allows_nan = self.allows_nan and not self.refuses_sparse_nan
            self._check(table, stored[None], table.native.indices, allows_nan)
            return None
        numeric = np.arange(table.n_columns)
        if recodings:
            numeric = np.delete(numeric, list(recodings))
        numbers = table.numbers(numeric, dtype)
        self._check(table, numbers, numeric, self.allows_nan)
        for source in () if self.allows_nan else recodings:
            missing = np.where(table.labels(source)[0] < 0, np.nan, 0)
            self._check(table, missing[:, None], np.array([source]), allows_nan=False)
        return numbers

    def _check(self, table: Table, numbers: Matrix, inputs: Ints, allows_nan: bool) -> None:
        """Raise for a refused number. `inputs` holds the input behind each column of `numbers`."""
        if np.isfinite(numbers).all() and (self.allows_negative or numbers.min(initial=0) >= 0):
            return

        def first_with(is_refused: Bools) -> str | None:
            found = inputs[is_refused.any(axis=0)]
            return table.describe_column(int(found[0])) if len(found) else None

        if not self.allows_infinity and (column := first_with(np.isinf(numbers))):
            raise ValueError(
                f"The model cannot predict for {column} because it holds infinity or a number too "
                f"large for {numbers.dtype}. Clip or replace these values."
            )
        if not allows_nan and (column := first_with(np.isnan(numbers))):
            refused = "NaN" if self.allows_infinity else "NaN or infinity"
            reason = "NaN in a sparse matrix" if self.allows_nan else refused
            way_out = "Pass a dense array" if self.allows_nan else "Fill them in as for training"
            raise ValueError(
                f"The model cannot predict for the missing values in {column} because it takes no "
                f"{reason}. {way_out}."
            )
        if not self.allows_negative and (column := first_with(numbers < 0)):
            raise ValueError(
                f"The model cannot predict for {column} because it holds a negative number, which "
                f"this kind of model does not take."
            )
