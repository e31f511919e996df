"""Tables over pandas frames, with and without the privates that make them fast."""

import numpy as np
import pandas as pd
import pytest

from shapquad.data.pandas import PandasTable

NUMBERS = pd.DataFrame(
    {
        "float": [0.5, np.nan, 2.0],
        "whole": [1, 2, 3],
        "truth": [True, False, True],
        "nullable": pd.array([1, None, 3], "Int64"),
        "arrow": pd.array([1.5, None, 3.0], "float64[pyarrow]"),
        "sparse": pd.arrays.SparseArray([0.0, 4.0, 0.0], fill_value=0.0),
        "coded": pd.Categorical([7, 5, None]),
    }
)
OTHERS = pd.DataFrame(
    {
        "text": pd.array(["a", None, "b"], "string"),
        "objects": pd.Series(["a", 1, None], dtype=object),
        "levels": pd.Categorical(["y", "x", None], ["y", "x", "z"]),
        "time": pd.to_datetime(["2020-01-01", "2021-01-01", "2020-01-01"]),
    }
)


class Without:
    """Hides names from us alone, since pandas itself cannot do without them."""

    def __init__(self, wrapped, names):
        self.wrapped, self.names = wrapped, names

    def __getattr__(self, name):
        if name in self.names:
            raise AttributeError(name)
        found = getattr(self.wrapped, name)
        return Without(found, self.names) if name == "_mgr" else found

    def __len__(self):
        return len(self.wrapped)


@pytest.mark.parametrize(
    "names",
    [
        ["_mgr"],
        ["_get_column_array"],
        ["_mgr", "_get_column_array"],
        ["blocks", "get_dtypes"],
        ["blklocs"],
    ],
    ids=" ".join,
)
def test_the_public_ways_read_the_same(names):
    frame = pd.concat([NUMBERS, OTHERS], axis=1)
    usual, table = PandasTable(frame), PandasTable(Without(frame, names))
    assert table.signature == usual.signature
    np.testing.assert_array_equal(
        table.numbers(np.arange(7)[::-1], np.float32),
        [
            [7, 0, 1.5, 1, 1, 1, 0.5],
            [5, 4, np.nan, np.nan, 0, 2, np.nan],
            [np.nan, 0, 3, 3, 1, 3, 2],
        ],
    )
    for column in range(frame.shape[1]):
        assert repr(table.column(column)) == repr(usual.column(column))
        assert repr(table.labels(column)) == repr(usual.labels(column))
        assert table.levels(column) == usual.levels(column)
    with pytest.raises(ValueError, match="text"):
        table.numbers(np.array([7]), np.float64)


def test_a_snapshot_shares_neither_cells_nor_row_labels():
    cells, labels = np.ones((2, 2)), np.array([7, 9])
    frame = pd.DataFrame(cells, index=pd.Index(labels, copy=False), copy=False)
    kept = PandasTable(frame).snapshot().native
    cells[:], labels[:] = 0, 0
    assert (kept.to_numpy().tolist(), kept.index.tolist()) == ([[1, 1], [1, 1]], [7, 9])
