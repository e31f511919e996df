import pickle
import subprocess
import sys
import tracemalloc
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

from shapquad.data import as_table

GRID = np.array([[1.0, 0.0, 3.0], [0.0, 5.0, 6.0], [7.0, 8.0, 0.0], [2.0, 0.0, 4.0]])
NAMES = ("a", "b", "c")
FRAME = pd.DataFrame(GRID, columns=NAMES)
FIRST = np.array([0])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


UNNAMED = {
    **{dtype: GRID.astype(dtype) for dtype in ("f2", "f4", ">f8", ">i4", "u1", "g", "O")},
    "fortran": np.asfortranarray(GRID),
    "strided": np.repeat(GRID, 2, axis=1)[:, ::2],
    "read-only": read_only(GRID),
    "matrix": GRID.view(np.matrix),
    "masked": np.ma.array(GRID),
    "lists": GRID.tolist(),
    "arrays": tuple(GRID),
    **{f: sparse.coo_array(GRID).asformat(f) for f in ("csr", "csc", "coo", "lil", "dok", "dia")},
    "bsr": sparse.bsr_matrix(GRID.astype(int)),
}
MIXED = FRAME.astype({"a": "int8", "b": "float32"})
NAMED = {
    "records": MIXED.to_records(index=False),
    "swapped records": FRAME.to_records(index=False).astype([(name, ">f4") for name in NAMES]),
    "columns": MIXED.to_dict("list"),
    "dicts": [dict(reversed(r.items())) if r["a"] == 7 else r for r in FRAME.to_dict("records")],
    "series": [row for _, row in FRAME.iterrows()],
    "pandas": FRAME,
    "pandas mixed": MIXED.set_axis(["x", "x", None, "y"]),
    **{
        f"pandas {dtype}": FRAME.astype(dtype)
        for dtype in ("Int64", "Float32", "double[pyarrow]", "category", "Sparse[int]", "O", "f2")
    },
    "polars": pl.from_pandas(FRAME),
    "polars mixed": pl.from_pandas(MIXED),
    "polars lazy": pl.from_pandas(FRAME).lazy(),
    "polars decimal": pl.from_pandas(FRAME).cast(pl.Decimal(9, 2)),
    "polars 128": pl.from_pandas(FRAME).cast(pl.Int128),
    "arrow": pa.table(MIXED),
    "arrow batch": pa.RecordBatch.from_pandas(FRAME),
    "arrow chunks": pa.concat_tables([pa.table(FRAME[:1]), pa.table(FRAME[1:])]),
    "arrow dictionary": pa.table(FRAME.astype("category")),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", [*UNNAMED, *NAMED])
def test_every_container_gives_the_same_numbers(kind, dtype):
    table = as_table((UNNAMED | NAMED)[kind])
    assert table.names == (NAMES if kind in NAMED else None)
    assert (table.n_rows, table.n_columns) == GRID.shape
    hash(table.signature)
    for columns in map(np.intp, ([0, 1, 2], [2, 0, 2], [1], [])):
        for which in (slice(None), slice(1, 9), slice(0), slice(None, None, -2), np.r_[3, 0, -1]):
            numbers = table.rows(which).numbers(columns, dtype)
            assert_array_equal(numbers, GRID[which][:, columns].astype(dtype), strict=True)
            numbers[:] = -1  # it is ours to write to, and later rounds would show if it were not
    selected = pickle.loads(pickle.dumps(table.select(np.array([2, 0]))))
    assert selected.names == (("c", "a") if kind in NAMED else None)
    assert selected.column(np.int64(0)).tolist() == GRID[:, 2].tolist()
    assert table.select(np.intp([])).n_rows == 4


def pandas_column(dtype):
    return lambda values: pd.DataFrame({"x": pd.Series(values, dtype=dtype), "other": 0.5})


def arrow_chunks(values, kind):
    parts = values[: len(values) // 2], values[len(values) // 2 :]
    return pa.table({"x": pa.chunked_array(pa.array(p, kind).dictionary_encode() for p in parts)})


def masked(values, filler):
    data = [[filler if value is None else value] for value in values]
    return np.ma.array(data, type(filler), mask=[[v is None] for v in values]).reshape(-1, 1)


INTEGER_COLUMNS = {
    "objects": lambda values: np.array(values, object).reshape(-1, 1),
    "masked": lambda values: masked(values, 0),
    **{d: pandas_column(d) for d in ("Int64", "int64[pyarrow]", "category", "O", "f8")},
    "polars": lambda values: pl.DataFrame({"x": pl.Series(values, dtype=pl.Int64)}),
    "polars floats": lambda values: pl.DataFrame({"x": pl.Series(values, dtype=pl.Float64)}),
    "arrow": lambda values: pa.table({"x": pa.array(values, pa.int64())}),
    "arrow dictionary": lambda values: arrow_chunks(values, pa.int64()),
}
TEXT_COLUMNS = {
    "objects": INTEGER_COLUMNS["objects"],
    "masked": lambda values: masked(values, ""),
    **{
        str(d): pandas_column(d)
        for d in ("O", "string", "string[python]", "category", pd.ArrowDtype(pa.string()))
    },
    "pandas default": pandas_column(None),
    "pandas dictionary": lambda v: arrow_chunks(v, pa.string()).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    **{
        f"polars {d}": lambda values, d=d: pl.DataFrame({"x": pl.Series(values, dtype=d)})
        for d in (pl.String, pl.Categorical, pl.Enum(["unused", "é", "b", "", "1"]))
    },
    "arrow": lambda values: pa.table({"x": pa.array(values, pa.large_string())}),
    "arrow dictionary": lambda values: arrow_chunks(values, pa.string()),
}


def assert_labels(table, values):
    codes, labels = table.labels(0)
    assert [None if code == -1 else labels[code] for code in codes] == values
    assert sorted(labels) == sorted(set(values) - {None})
    assert [None if pd.isna(value) else value for value in table.column(0)] == values


# Repeats take a column past the length where the vectorised paths begin.
@given(st.lists(st.none() | st.integers(-3, 3), max_size=6), st.sampled_from([1, 70]))
def test_integers_with_gaps(values, repeats):
    values = values * repeats
    for make in INTEGER_COLUMNS.values():
        table = as_table(make([9, *values])).rows(slice(1, None))
        assert_labels(table, values)
        assert_array_equal(table.numbers(FIRST, np.float32)[:, 0], np.array(values, float))


@given(st.lists(st.sampled_from([None, "b", "", "é", "1"]), max_size=6), st.sampled_from([1, 70]))
def test_text_with_gaps(values, repeats):
    for make in TEXT_COLUMNS.values():
        table = as_table(make(["unused", *values * repeats])).rows(slice(1, None))
        assert_labels(table, values * repeats)


@pytest.mark.parametrize("repeats", [1, 70])
@pytest.mark.parametrize("kind", ["Int64", "int64[pyarrow]", "category", "polars", "arrow"])
def test_integers_are_rounded_once_and_stay_integers_as_labels(kind, repeats):
    # Just above a float32 tie, which float64 would round down to first.
    large = 2**60 + 2**36 + 1
    once = np.array([large]).astype(np.float32)[0]
    assert once != np.float32(float(large))
    data = INTEGER_COLUMNS["Int64" if kind == "category" else kind]([large, None] * repeats)
    table = as_table(data.astype("category") if kind == "category" else data)
    for part in (table, table.rows(slice(1))):
        assert part.numbers(FIRST, np.float32)[0, 0] == once
        assert [(type(label), label) for label in part.labels(0)[1]] == [(int, large)]
    for plain in ([[large]], pd.DataFrame({"x": [large], "y": 0.5})):
        assert as_table(plain).numbers(FIRST, np.float32)[0, 0] == once


@pytest.mark.parametrize(
    "data",
    [
        pandas_column("boolean")([True, None, False]),
        pandas_column("bool[pyarrow]")([True, None, False]),
        pandas_column("O")([Decimal(1), pd.NA, np.False_]),
        pandas_column("Sparse[float]")([1, None, 0]),
        pl.DataFrame({"x": [True, None, False]}),
        pa.table({"x": [True, None, False]}),
        pa.table({"x": [Decimal(1), None, Decimal(0)]}),
        np.ma.array([[1.0], [5.0], [0.0]], mask=[[0], [1], [0]]),
        np.ma.array([(1,), (5,), (0,)], [("x", int)], mask=[(0,), (1,), (0,)]),
    ],
)
def test_other_kinds_of_gap(data):
    assert_array_equal(as_table(data).numbers(FIRST, np.float64)[:, 0], [1, np.nan, 0])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, dict])
@pytest.mark.parametrize("repeats", [1, 70])
@pytest.mark.parametrize(
    "values",
    [["1.5"], [b"1"], [date(2020, 1, 1)], np.array([1], "M8[ns]"), np.array([1], "m8[ns]")],
)
def test_what_is_no_number_is_refused_only_where_it_is_read(make, values, repeats):
    values = np.repeat(values, repeats) if isinstance(values, np.ndarray) else values * repeats
    table = as_table(make({"fine": [2.0] * repeats, "bad": values}))
    assert table.numbers(FIRST, np.float64)[0, 0] == 2
    assert len(table.labels(1)[1]) == 1
    with pytest.raises(ValueError, match="column 'bad' as numbers"):
        table.numbers(np.array([0, 1]), np.float64)


@pytest.mark.parametrize("repeats", [1, 70])
@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_nested_columns_are_refused(make, repeats):
    table = as_table(make({"x": [[1, 2]] * repeats}))
    for read in (table.labels, lambda column: table.numbers(FIRST, np.float64)):
        with pytest.raises(ValueError, match="column 'x'"):
            read(0)


@pytest.mark.parametrize("value", ["a", 1j, 10**400, object()])
def test_a_bad_cell_is_found(value):
    with pytest.raises(ValueError, match="column 1 as numbers"):
        as_table(np.array([[1, 2, 3], [4, value, 6]], object)).numbers(np.r_[2, 0, 1], np.float64)


def test_levels_keep_their_declared_order():
    levels = ["z", "unused", "a"]
    frame = pd.DataFrame({"x": pd.Categorical(["a", "z"], levels), "y": ["a", "z"]})
    for data in (
        frame,
        pa.table(frame),
        pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame({"x": pl.Series(["a", "z"], dtype=pl.Enum(levels)), "y": ["a", "z"]}),
    ):
        table = as_table(data)
        assert [table.levels(0), table.levels(1)] == [levels, None]
        assert [table.is_categorical(0), table.is_categorical(1)] == [True, False]


def test_single_rows():
    frame = pd.DataFrame({"n": [1.5, 2.5], "t": ["a", "b"]}, index=["p", "q"])
    for row in (frame.iloc[1], {"n": 2.5, "t": "b"}, frame.to_records(index=False)[1], [2.5, "b"]):
        table = as_table(row)
        assert table.names == (None if isinstance(row, list) else ("n", "t"))
        assert table.numbers(FIRST, np.float64).tolist() == [[2.5]]
        assert table.labels(1)[1] == ["b"]
    assert as_table(frame.iloc[1]).row_index.tolist() == ["q"]
    for row in (GRID[0], pd.Series(GRID[0]), pl.Series(GRID[0]), sparse.coo_array(GRID[0])):
        assert as_table(row).names is None
        assert_array_equal(as_table(row).numbers(np.arange(3), np.float64), GRID[:1])


@pytest.mark.parametrize("names", [[2, 1, 0], ["a", 1, 2.5], [("a", 1), ("a", 2), ("b", 1)]])
def test_pandas_names_of_any_type(names):
    table = as_table(MIXED.set_axis(pd.Index(names), axis=1)).select(np.array([2, 0]))
    assert table.names == (names[2], names[0])
    assert_array_equal(table.numbers(np.arange(2), np.float64), GRID[:, [2, 0]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME.set_axis(["a", "b", "a"], axis=1), "duplicate column names: 'a'"),
        (pa.table([[1], [2]], names=["a", "a"]), "duplicate column names: 'a'"),
        (pd.Series([1, 2], index=["a", "a"]), "duplicate column names: 'a'"),
        ([[1, 2], [3]], "differ in length"),
        ([["a", 2], [3]], "differ in length"),
        ({"a": [1, 2], "b": [3]}, "equally long"),
        ([{"a": 1}, {"b": 1}], "Row 1"),
        (np.zeros((2, 2, 2)), r"shape \(2, 2, 2\)"),
        ("rows.csv", "not str"),
        (None, "not NoneType"),
        (sparse.csr_array([[1j]]), "real numbers"),
        (sparse.csc_array(([1.0], [99], [0, 1]), shape=(2, 1)), "indices"),
    ],
)
def test_bad_tables_are_refused(data, message):
    with pytest.raises(ValueError, match=message):
        as_table(data)


def test_signatures_differ_where_column_types_do():
    dtypes = ("f4", "f8", "Float64", "float[pyarrow]", "double[pyarrow]", "category")
    assert len({as_table(FRAME.astype(dtype)).signature for dtype in dtypes}) == len(dtypes)
    categories = FRAME.astype("category"), (FRAME + 1).astype("category")
    assert len({as_table(frame).signature for frame in categories}) == 1


def test_sparse_keeps_stored_zeros_sums_duplicates_and_is_left_alone():
    matrix = sparse.csr_matrix(([1.0, 0.0, 2.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    assert_array_equal(as_table(matrix).numbers(np.arange(3), np.float32, np.nan), [[0, np.nan, 3]])
    assert (matrix.data.tolist(), matrix.indices.tolist()) == ([1, 0, 2], [2, 0, 2])


def test_wide_sparse_is_not_densified():
    matrix = sparse.eye_array(2_000, 100_000, format="coo")
    tracemalloc.start()
    numbers = as_table(matrix).numbers(np.array([99_999, 5]), np.float64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.argwhere(numbers).tolist() == [[5, 1]]
    assert peak < 10_000_000


def test_plain_data_imports_no_frame_library():
    code = (
        "import sys; from shapquad.data import as_table; as_table({'a': 1}); as_table([[1]]);"
        "assert not {'pandas', 'polars', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not hasattr(pa, "decimal32"), reason="from PyArrow 19")
def test_narrow_decimals_are_numbers():
    column = pa.array([Decimal("1.25"), None] * 50, pa.decimal32(5, 2))
    numbers = as_table(pa.table({"a": column})).numbers(np.arange(1), np.float64)
    np.testing.assert_array_equal(numbers[:, 0], [1.25, np.nan] * 50)
