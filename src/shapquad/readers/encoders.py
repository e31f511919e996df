"""The common way from a table of inputs to the columns that a tree form reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from shapquad.arrays import Bools, Floats, Ints, Matrix
from shapquad.data import SparseTable, Table
from shapquad.readers.label_types import require_same_kind

Recoding: TypeAlias = Callable[[Table, int], Floats]  # one input's labels to codes


def used_columns(feature: Ints, is_split: Bools, scratch: Ints | None = None) -> tuple[Ints, Ints]:
    """The distinct inputs that splits read, and `feature` renumbered as positions in that list.

    Encoding only these keeps the cost of a wide table at what the trees read of it. `scratch` is an
    int64 array that may be overwritten and returned, such as `feature` itself.
    """
    read = np.multiply(feature, is_split, out=scratch, dtype=np.int64)  # 0 at leaves
    if read.min(initial=0) < 0 or read.max(initial=0) > len(read):  # too wide a range to count
        sources = np.unique(read[is_split])
        return sources, np.searchsorted(sources, read) * is_split
    counts = np.bincount(read, minlength=1)
    counts[0] -= len(read) - np.count_nonzero(is_split)
    is_read = counts > 0
    return np.flatnonzero(is_read), read if is_read.all() else (np.cumsum(is_read) - is_read)[read]


@dataclass(frozen=True, eq=False)
class Categories:
    """The usual `Recoding`: turns one input's labels into the codes that a model gave them.

    Attributes:
        codes: The code of each label that the model knows.
        unseen: The code of any other label, or None to refuse it.
        missing: The code of a missing value.
    """

    codes: Mapping[Hashable, float]
    unseen: float | None = np.nan
    missing: float = np.nan

    def __call__(self, table: Table, column: int) -> Floats:
        positions, labels = table.labels(column)
        codes = [self.codes.get(label) for label in labels]
        if None in codes:
            require_same_kind(labels, self.codes, table, column)
            if self.unseen is None:
                raise ValueError(
                    f"The model was not fitted with the label {labels[codes.index(None)]!r} in "
                    f"{table.describe_column(column)}, and cannot predict for it. Replace it with "
                    f"a known label or a missing value."
                )
            codes = [self.unseen if code is None else code for code in codes]
        return np.array([*codes, self.missing], np.float64)[positions]


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """Reads the inputs `sources`, casting numbers and recoding labels.

    Attributes:
        sources: The input behind each column.
        dtype: The float type that the library casts to before it compares.
        absent: What an entry that a sparse matrix does not store stands for.
        categories: The recoding of each input that holds labels.
    """

    sources: Ints
    dtype: DTypeLike = np.float64
    absent: float = 0.0
    categories: Mapping[int, Recoding] = field(default_factory=dict)

    def __call__(self, table: Table) -> Matrix:
        if not self.categories:
            return table.numbers(self.sources, self.dtype, self.absent)
        sources = self.sources.tolist()
        is_plain = np.array([source not in self.categories for source in sources], bool)
        columns = np.empty((table.n_rows, len(sources)), self.dtype, order="F")
        columns[:, is_plain] = table.numbers(self.sources[is_plain], self.dtype, self.absent)
        for position, source in enumerate(sources):
            if source in self.categories:
                columns[:, position] = self.categories[source](table, source)
        return columns


@dataclass(frozen=True, eq=False)
class CheckingEncoder:
    """A `ColumnEncoder` for a model that refuses some numbers, even in inputs it never reads.

    Attributes:
        allow_nan: Whether the model takes missing values. In a sparse matrix it never does.
        allow_infinity: Whether it takes infinity, and numbers that overflow the encoder's type.
    """

    encoder: ColumnEncoder
    allow_nan: bool
    allow_infinity: bool

    def __call__(self, table: Table) -> Matrix:
        encoder = self.encoder
        if isinstance(table, SparseTable):
            with np.errstate(over="ignore"):
                stored = table.native.data.astype(encoder.dtype)
            self._check(table, stored[None], table.native.indices, allow_nan=False)
            return encoder(table)
        numeric = np.arange(table.n_columns)
        if encoder.categories:
            numeric = np.delete(numeric, list(encoder.categories))
        numbers = table.numbers(numeric, encoder.dtype)
        self._check(table, numbers, numeric, self.allow_nan)
        if not self.allow_nan:
            for source in encoder.categories:
                gaps = np.where(table.labels(source)[0] < 0, np.nan, 0)
                self._check(table, gaps[:, None], np.array([source]), allow_nan=False)
        return encoder(table) if encoder.categories else numbers[:, encoder.sources]

    def _check(self, table: Table, numbers: Matrix, inputs: Ints, allow_nan: bool) -> None:
        if np.isfinite(numbers).all():
            return
        if not self.allow_infinity and (is_infinite := np.isinf(numbers).any(axis=0)).any():
            source = inputs[is_infinite][0]
            raise ValueError(
                f"The model cannot predict for {table.describe_column(source)}, which holds "
                f"infinity or a number too large for {numbers.dtype}. Clip or replace these values."
            )
        if not allow_nan and (is_missing := np.isnan(numbers).any(axis=0)).any():
            source = inputs[is_missing][0]
            way_out = "Pass a dense array" if self.allow_nan else "Fill them in as for training"
            raise ValueError(
                f"The model cannot predict for the missing values (NaN) in "
                f"{table.describe_column(source)}. {way_out}."
            )
