"""What we ask of CatBoost itself: its predictions, and which way its splits send a row.

It does not hand out the numbers that it estimates from texts and embeddings, nor the labels in a
Pool. But bit k of the leaf that a row reaches in a symmetric tree is the outcome of its split k,
and the outcomes of a column's splits are all that the trees read of it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad import budgets
from shapquad.arrays import Floats, Ints
from shapquad.data import Table
from shapquad.data.cells import objects
from shapquad.lazy import cached_property
from shapquad.readers.catboost.cbm import CbmField, CbmModel
from shapquad.readers.catboost.model_features import ModelFeatures

_BYTES_PER_LEAF = 8  # a 32-bit number, and its transposed copy


@dataclass(frozen=True, eq=False)
class OwnModel:
    """A copy of the model that a refit leaves alone.

    Attributes:
        data: The model, in CatBoost's binary format.
        outputs: The columns of CatBoost's prediction that the model has trees for.
    """

    data: bytes
    features: ModelFeatures
    outputs: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _model(self) -> Any:
        from catboost import CatBoost

        return CatBoost().load_model(blob=self.data)

    @cached_property
    def is_symmetric(self) -> bool:
        return not len(CbmModel.parse(self.data).vector(CbmField.STEPS, "<u4"))

    def raw_values(self, rows: Any) -> Floats:
        """`RawFormulaVal`, for a Pool or for rows from `rows_with`."""
        with _errors_reported():
            raw = self._model.predict(rows, "RawFormulaVal", thread_count=1)
        return raw if raw.ndim == 1 else raw[:, self.outputs]

    def rows_with(self, table: Table, estimated: Iterable[int]) -> NDArray[Any]:
        """A new array with these inputs' texts and embeddings, and blanks in all other places."""
        features, positions = self.features, self.features.positions
        dtype = np.float64 if len(features.float_inputs) == len(positions) else object
        dtype = object if features.label_inputs else dtype
        rows = np.zeros((table.n_rows, positions.max(initial=0) + 1), dtype)
        if features.text_inputs:
            rows[:, positions[features.text_inputs]] = ""
        for column, size in features.embedding_sizes.items():
            rows[:, positions[column]] = objects([np.zeros(size, np.float32)])
        for column in estimated:
            rows[:, positions[column]] = cells = table.column(column)
            if column in features.text_inputs:
                _require_texts(cells, table.describe_column(column))
        return rows

    def columns(self, rows: Any, wanted: Ints) -> NDArray[np.float32]:
        """Numbers that pass the same borders as do the `wanted` columns, listed in rising order."""
        from catboost import Pool

        model, features, parsed = self._model, self.features, CbmModel.parse(self.data)
        splits, first = np.unique(parsed.vector(CbmField.SPLITS, "<i4"), return_index=True)
        is_wanted = np.isin(features.split_column[splits], wanted)
        splits, first = splits[is_wanted], first[is_wanted]
        column = np.searchsorted(wanted, features.split_column[splits])
        starts = parsed.vector(CbmField.TREE_STARTS, "<i4")
        tree = np.searchsorted(starts, first, side="right") - 1
        bit = (first - starts[tree]).tolist()
        n_passed = np.zeros((len(wanted), rows.shape[0]), np.uint32)
        step = max(1, budgets.WORKING_BYTES // (_BYTES_PER_LEAF * max(1, rows.shape[0])))
        with _errors_reported():
            if not isinstance(rows, Pool):
                rows = model._process_predict_input_data(rows, "calc_leaf_indexes", 1)[0]
            for start in np.unique(tree // step * step).tolist():
                end = min(start + step, len(starts))
                leaves = model.calc_leaf_indexes(rows, start, end, thread_count=1).T.copy()
                for split in np.flatnonzero((tree >= start) & (tree < end)).tolist():
                    n_passed[column[split]] += leaves[tree[split] - start] >> bit[split] & 1
        with np.errstate(over="ignore"):
            above = np.nextafter(features.split_border[splits].astype(np.float32), np.inf)
        numbers = np.empty(n_passed.shape, np.float32)
        for at, passed in enumerate(n_passed):  # a column's borders are in rising order
            numbers[at] = np.append(-np.inf, above[column == at])[passed]
        return numbers.T


def _require_texts(cells: NDArray[Any], column: str) -> None:
    for cell in cells:
        if not isinstance(cell, str | bytes):
            raise ValueError(
                f"CatBoost takes only strings in the text {column}, but it holds {cell!r}. "
                f"Convert it, and fill in missing values, as you did for training."
            )


@contextmanager
def _errors_reported() -> Iterator[None]:
    from catboost import CatBoostError

    try:
        yield
    except CatBoostError as error:
        raise ValueError(f"CatBoost cannot predict with this model: {error}") from error
