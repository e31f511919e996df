"""How XGBoost, LightGBM and GPBoost turn labels into codes, and how the guard gives them rows."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.data import FrameTable, Table, is_sparse
from shapquad.models.recoding import Categories, LabelTypeError, Recoding
from shapquad.models.trees import CODES_PER_WORD, LEAF, TreeEnsemble


def label_columns(table: Table, columns: Sequence[int]) -> list[int]:
    """Those of `columns` that hold categories or text."""
    return [c for c in columns if table.is_categorical(c) or _holds_text(table.column(c))]


def _holds_text(cells: NDArray[Any]) -> bool:
    return cells.dtype.kind in "OUT" and any(isinstance(cell, str) for cell in cells)


def is_pandas(table: Table) -> bool:
    """Whether the table is a pandas frame, the only kind with a row index."""
    return table.row_index is not None


def is_pandas_category(table: Table, column: int) -> bool:
    """Whether the column has pandas' own category type, as opposed to Arrow's."""
    return is_pandas(table) and table.native.dtypes.iloc[column].name == "category"


def is_other_frame(table: Table) -> TypeGuard[FrameTable]:
    """Whether the table is a frame from another library than pandas."""
    return isinstance(table, FrameTable) and not is_pandas(table)


def is_number_matrix(table: Table) -> bool:
    """Whether the table is an array or sparse matrix of numbers, which libraries take as is."""
    return table.names is None and table.native.dtype.kind in "biuf"


def holds_codes(table: Table) -> bool:
    """Whether the table's numbers are category codes. Those of a list or a Series are labels."""
    return is_number_matrix(table) and not table.is_loose


def by_label(labels: Sequence[Hashable], unseen: float | None) -> Categories:
    """The recoding of each label to its position."""
    return Categories({label: code for code, label in enumerate(labels)}, unseen)


def by_label_if_certain(labels: Sequence[Hashable]) -> Recoding:
    """The recoding of a category column that holds plain numbers, which the library refuses.

    They are read as labels, unless one of them could also be the code of another label.
    """
    numbers = [(code, label) for code, label in enumerate(labels) if isinstance(label, int | float)]
    if any(label != code and label in range(len(labels)) for code, label in numbers):
        return _refuse_numbers
    return by_label(labels, unseen=None)


def _refuse_numbers(table: Table, column: int) -> Floats:
    if (table.labels(column)[0] < 0).all():
        return np.full(table.n_rows, np.nan)
    raise ValueError(
        f"The model was fitted with categories in {table.describe_column(column)}, which holds "
        f"plain numbers here: they could be its labels or their codes. Pass a data frame in which "
        f"the column has a category type, or an array of numbers with codes in every such column."
    )


def highest_codes(form: TreeEnsemble, sources: Ints) -> dict[int, int]:
    """For each input that is split as a category, the highest code that a split lists."""
    if not len((sets := form.categories).nodes):
        return {}
    n_words = np.diff(sets.starts)
    is_kept = (n_words > 0) & (form.left[sets.nodes] != LEAF)
    last_bit = np.frexp(sets.words[sets.starts[1:][is_kept] - 1])[1] - 1
    highest = np.full(len(sources), -1)
    columns = form.feature[sets.nodes[is_kept]]
    np.maximum.at(highest, columns, (n_words[is_kept] - 1) * CODES_PER_WORD + last_bit)
    return dict(zip(sources[highest >= 0].tolist(), highest[highest >= 0].tolist(), strict=True))


def spelled_number(label: Hashable) -> float | None:
    """The number that a label is, or that its text spells."""
    try:
        return float(label) if isinstance(label, str | int | float) else None
    except (OverflowError, ValueError):
        return None


def by_level_order(
    table: Table, columns: Ints, categorical: Mapping[int, int]
) -> dict[int, Recoding]:
    """The recodings of a model that kept no labels: both libraries take the frame's own codes.

    `categorical` has the inputs that were fitted as categories, with their `highest_codes`.
    """
    if not (isinstance(table, FrameTable) and table.may_have_categories()):
        return {}
    with_levels = [column for column in columns.tolist() if table.is_categorical(column)]
    for column in with_levels:
        _require_levels_for_codes(table, column, categorical.get(column))
    return dict.fromkeys(with_levels, frame_codes)


def _require_levels_for_codes(table: Table, column: int, highest_code: int | None) -> None:
    """Refuse levels whose codes differ from the numbers of training. The guard would miss it."""
    levels = table.levels(column) or []
    if highest_code is None:
        is_wrong = any(isinstance(level, str | float) for level in levels[:1])
    else:  # a level such as "7" spells a code that the model knows, but the frame has fewer levels
        spelled = (spelled_number(level) for level in levels if isinstance(level, str))
        is_wrong = any(len(levels) <= (number or 0) <= highest_code for number in spelled)
    if is_wrong:
        kind = "floats" if isinstance(levels[0], float) else "text"
        raise LabelTypeError(
            f"The model was fitted with numbers in {table.describe_column(column)}, which is a "
            f"category of {kind} here. Pass it as the plain numbers that the model was fitted with."
        )


def frame_codes(table: Table, column: int) -> Floats:
    """A pandas category column's own codes."""
    if not is_pandas_category(table, column):
        raise ValueError(
            f"The model kept no labels for {table.describe_column(column)}, so its categories "
            f"cannot be matched. Pass the codes that the model was fitted with, as numbers."
        )
    codes = table.native.iloc[:, column].cat.codes.to_numpy()
    return np.where(codes < 0, np.nan, codes)


def coded_rows(table: Table, read: Ints, recodings: Mapping[int, Recoding]) -> Matrix:
    """Rows for the library's `predict`: as they are if they are numbers, else as float64 codes.

    Only the inputs in `read` are converted, as the others may hold anything.
    """
    if is_sparse(table.native):
        from scipy.sparse import csr_matrix

        is_single = table.native.dtype == np.float32
        return csr_matrix(table.native, dtype=np.float32 if is_single else np.float64)
    if is_number_matrix(table) and not recodings:
        return np.ascontiguousarray(table.native)
    rows = _numbers_without(table, read, recodings)
    for column in recodings.keys() & read.tolist():
        rows[:, column] = recodings[column](table, column)
    return rows


def labelled_rows(table: Table, read: Ints, recodings: Mapping[int, Recoding]) -> Any:
    """Rows that the library can recode by itself, or None: pandas with its category columns."""
    if not (recodings and all(is_pandas_category(table, column) for column in recodings)):
        return None

    def labelled(column: int) -> Any:
        values = table.native.iloc[:, column].array
        # XGBoost 3.2 ignores the strides of integer levels, such as reversed ones.
        return values.rename_categories(values.categories.copy(deep=True))

    return _frame(table, read, {column: labelled(column) for column in recodings})


def relabelled_rows(table: Table, read: Ints, recodings: Mapping[int, Recoding]) -> Any:
    """`labelled_rows` for labels in any other container, with the levels that occur; or None.

    The library still gives each label its code, so that a wrong code of ours shows.
    """
    pd = sys.modules.get("pandas")  # without it the libraries take no labels either
    if pd is None or not recodings:
        return None
    columns, is_read = {}, set(read.tolist())
    for column, recoding in recodings.items():
        if not isinstance(recoding, Categories):
            return None
        known = list(islice(recoding.codes, 1))
        codes, labels = table.labels(column) if column in is_read else ([-1] * table.n_rows, [])
        # We take True and 1 for one label, and pandas does not.
        if any(isinstance(label, bool | np.bool_) for label in [*labels, *known]):
            return None
        # XGBoost refuses integers of another width than in training, which is usually 64 bits.
        widened = [int(label) if isinstance(label, np.integer) else label for label in labels]
        levels = pd.Index(widened or known, tupleize_cols=False)
        columns[column] = pd.Categorical.from_codes(codes, levels)
    return _frame(table, read, columns)


def _frame(table: Table, read: Ints, categories: Mapping[int, Any]) -> Any:
    """A pandas frame of these category columns, and of the table's numbers in the others."""
    import pandas as pd

    numbers = _numbers_without(table, read, categories)
    return pd.DataFrame({c: categories.get(c, values) for c, values in enumerate(numbers.T)})


def _numbers_without(table: Table, read: Ints, labelled: Iterable[int]) -> Floats:
    """The table as float64, with zeros in the inputs that are `labelled` or are not `read`."""
    numbers = np.zeros((table.n_rows, table.n_columns))
    plain = np.setdiff1d(read, list(labelled))
    numbers[:, plain] = table.numbers(plain, np.float64)
    return numbers
