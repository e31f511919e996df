"""Results come back whole from their files.

`stored/format-1.parquet` holds `of_version_1()`, and `stored/0.2.0/` holds what that release saved
for the `RESULTS` of the same names. Never write those files again, or change those results.
"""

import dataclasses
import datetime as dt
import json
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

import shapquad as sq
from shapquad.results.origins import Origin
from shapquad.results.storage import record, writing
from tests.results import examples
from tests.results.examples import VALUES, applicants, as_sparse, crowd, explanation, with_classes

STORED = Path(__file__).parent / "stored"
VERSION_1 = STORED / "format-1.parquet"
DAYS = pd.to_datetime(["2024-03-01", None, "2024-03-31", "2020-01-01"])


def assert_same(loaded, saved):
    assert type(loaded) is type(saved)
    for field in dataclasses.fields(saved):
        ours, theirs = getattr(loaded, field.name), getattr(saved, field.name)
        if isinstance(theirs, pd.DataFrame):
            pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
        elif isinstance(theirs, pd.Index):
            pd.testing.assert_index_equal(ours, theirs, exact="equiv")
        elif isinstance(theirs, pl.DataFrame):
            polars.testing.assert_frame_equal(ours, theirs)
        elif isinstance(theirs, pa.Table):
            assert (ours.schema, ours.to_pydict()) == (theirs.schema, theirs.to_pydict())
        elif sparse.issparse(theirs):
            assert ours.format == theirs.format
            np.testing.assert_array_equal(ours.toarray(), theirs.toarray(), strict=True)
        elif isinstance(theirs, np.ndarray):
            assert (ours.dtype, repr(ours.tolist())) == (theirs.dtype, repr(theirs.tolist()))
        else:
            assert repr(ours) == repr(theirs), field.name


def with_data(data):
    names = list(getattr(data, "column_names", None) or getattr(data, "columns", []))
    fields = {"feature_names": names} if names else {}
    return explanation(np.ones(data.shape), data, **fields)


def pandas_types():
    columns = {
        "grade": pd.Categorical(["C", "A", None, "A"], ["C", "B", "A"], ordered=True),
        "code": pd.Categorical([5, 1, 1, None], [5, 2, 1]),
        "band": pd.cut([1, 20, 30, 99], [0, 25, 60]),
        "empty": pd.Categorical([None] * 4),
        "count": pd.array([2**60 + 1, None, 3, 4], "Int64"),
        "flag": pd.array([True, None, False, True], "boolean"),
        "small": np.array([1, np.nan, 3, np.inf], np.float32),
        "byte": np.arange(4, dtype=np.uint8),
        "text": pd.array(["a", None, "", "é"], "string"),
        "objects": pd.Series(["a", np.nan, "b", "c"], dtype=object),
        "mixed": pd.Series([1, "1", None, np.nan], dtype=object),
        "amount": [Decimal("1.50"), None, Decimal(2), Decimal(3)],
        "day": DAYS.as_unit("s"),
        "zoned": DAYS.tz_localize("Europe/Paris"),
        "wait": DAYS - DAYS[0],
        "month": DAYS.to_period("M"),
        "rare": pd.arrays.SparseArray([0.0, 0, 2, np.nan], fill_value=0.0),
        "arrow": pd.array([1, None, 3, 4], "int16[pyarrow]"),
    }
    labels = [pd.Categorical(list("baab")), DAYS.fillna(DAYS[0])]
    return pd.DataFrame(columns).set_axis(pd.MultiIndex.from_arrays(labels, names=["k", None]))


def of_version_1():
    data = pd.DataFrame(examples.APPLICANTS, index=pd.Index([40, 30, 20, 10], name="id"))
    jobs = pd.CategoricalDtype(pd.Index(["freelance", "other", "fixed"], dtype=object), True)
    data = data.astype({"Job": jobs})
    fields = {"scale": "log-odds", "log_rate": 1.0, "class_total": 0.0, "is_classifier": True}
    fields |= {"output_names": [1], "classes": (0, 1), "game": "interventional"}
    fields |= {"method": "sampling", "inexact_reason": "sampled", "error_bound": None}
    fields |= {"origins": (Origin("A", "a1", 9, "b1"), Origin("B", "a2", 9, "b1"))}
    fields |= {"row_origins": np.array([0, 0, 1, 1], np.int32), "index": sq.BetaShapley(4, 1)}
    fields |= {"feature_names": ["Income", "Work"], "feature_columns": [(0,), (1, 2)]}
    return explanation(VALUES[:, :2], data, standard_errors=abs(VALUES[:, :2]) / 8, **fields)


RESULTS = {
    **{name: lambda name=name: applicants(name) for name in examples.CONTAINERS},
    "everything": of_version_1,
    "no data": lambda: explanation(VALUES),
    "no rows": lambda: with_data(pandas_types().drop(columns="band"))[:0],
    "groups": lambda: crowd(20, dependencies={"ratio": ("Income", 3)}),
    "sliced": lambda: applicants()[::-1, ["Age", "Job"]],
    "classes": lambda: with_classes([False, True], classes=(False, True)),
    "float32": lambda: applicants(values=VALUES.astype(np.float32)),
    "points": lambda: (600 - 20 * applicants()).with_scale("points"),
    "sparse": lambda: explanation(
        as_sparse(VALUES), as_sparse(VALUES), standard_errors=as_sparse(abs(VALUES))
    ),
    "sparse classes": lambda: explanation(as_sparse(with_classes("abc").values)),
    "wide": lambda: explanation(np.arange(2400.0).reshape(2, -1), np.ones((2, 1200), np.int8)),
    "odd names": lambda: with_data(
        pd.DataFrame(np.eye(7), columns=[0, "0", "output", "OUTPUT", "", 1.5, dt.date(2024, 1, 2)])
    ),
    "tuples": lambda: with_data(
        pd.DataFrame(np.eye(2), columns=pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]))
    ),
    "pandas types": lambda: with_data(pandas_types()),
    "polars types": lambda: with_data(
        pl.DataFrame(
            {
                "grade": pl.Series(["C", None], dtype=pl.Enum(["C", "B", "A"])),
                "job": pl.Series(["b", "a"], dtype=pl.Categorical),
                "day": [dt.date(2024, 1, 1), None],
                "count": pl.Series([1, None], dtype=pl.UInt8),
            }
        )
    ),
    "arrow types": lambda: with_data(
        pa.table(
            {
                "code": pa.DictionaryArray.from_arrays(
                    pa.array([2, None], pa.int8()), [7, 5, 3], ordered=True
                ),
                "time": pa.array([1, None], pa.timestamp("s")),
                "text": pa.array(["a", None], pa.string_view()),
            }
        )
    ),
    "texts": lambda: with_data(np.array([["a", "bc"], ["", "d"]])),
    "pairs": lambda: examples.pairs(),
    "pairs of classes": lambda: examples.pairs((3,), standard_errors=np.ones((4, 2, 3))),
    "no pairs": lambda: examples.pairs(subsets=[], values=np.zeros((4, 0))),
    **{
        name: lambda name=name: examples.pairs(aggregated=True, index=getattr(sq, name)())
        for name in ("FaithShap", "ShapleyTaylor", "FaithBanzhaf", "Banzhaf")
    },
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.parquet"


@pytest.mark.parametrize("name", RESULTS)
def test_the_whole_result_comes_back(name, path):
    result = RESULTS[name]()
    assert_same(loaded := sq.load(result.save(path)), result)
    assert repr(loaded) == repr(result)


def test_a_file_of_version_1_opens():
    loaded, fresh = sq.load(VERSION_1), of_version_1()
    assert loaded.data.columns.tolist() == fresh.data.columns.tolist()
    assert_same(loaded, fresh)
    assert loaded.reasons(1, relativities=True)["reason_1"].tolist()[:2] == [
        "Work",
        "Income = missing",
    ]


@pytest.mark.parametrize("file", sorted(STORED.glob("0.2.0/*.parquet")), ids=lambda file: file.stem)
def test_the_files_of_a_release_open_whole(file):
    assert_same(sq.load(file), RESULTS[file.stem.replace("_", " ")]())


def test_the_command_lines_file_of_a_release_opens():
    """It has a kept id, relativities, reasons and the data, for a Poisson model of two rows."""
    loaded = sq.load(STORED / "0.2.0-command-line.parquet")
    np.testing.assert_allclose(loaded.values, [[-0.5, 1.0], [0.5, -1.0]])
    np.testing.assert_allclose(loaded.outputs, [2.0, 1.0])
    assert (loaded.scale, loaded.row_index.tolist()) == ("log of the mean", ["007", "008"])
    assert loaded.reasons(1)["reason_1"].tolist() == ["power = 1", "power = 0"]


def test_a_name_of_another_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Parquet, and not \.csv"):
        applicants().save(tmp_path / "values.csv")


def test_todays_files_are_laid_out_as_version_1(path):
    old, new = (pq.read_metadata(own) for own in (VERSION_1, of_version_1().save(path)))
    assert old.schema.names == new.schema.names
    assert (
        json.loads(old.metadata[b"shapquad"]).keys() == json.loads(new.metadata[b"shapquad"]).keys()
    )


def test_other_tools_read_plain_columns_and_the_record(path):
    result = applicants(values=VALUES.astype(np.float32), scale="log-odds")
    frame = pl.read_parquet(result.save(path))
    expected = result.to_frame()
    assert frame.columns == [*expected, "id", "Income_data", "Job_data", "Age_data"]
    np.testing.assert_array_equal(frame[:, :5], expected)
    facts = json.loads(pq.read_metadata(path).metadata[b"shapquad"])
    assert (facts["format_version"], facts["shapquad_version"]) == (1, sq.__version__)
    assert (facts["scale"], facts["precision"], facts["exact"]) == ("log-odds", "float32", True)


def test_damage_anywhere_is_refused_or_harmless(path):
    content, n_refused = VERSION_1.read_bytes(), 0
    for position in range(0, len(content), 17):
        damaged = bytearray(content)
        damaged[position] ^= 4
        path.write_bytes(damaged)
        try:
            loaded = sq.load(path)
        except ValueError as error:
            n_refused += path.name in str(error)
        else:
            assert_same(loaded, of_version_1())
    assert n_refused > 100


def test_foreign_cut_and_newer_files_are_named(path, monkeypatch):
    def refusal(message):
        with pytest.raises(ValueError, match=message):
            sq.load(path)

    path.write_bytes(pickle.dumps(applicants()))
    refusal("not a Parquet file")
    applicants().to_frame().to_parquet(path)
    refusal("no record of a shapquad result")
    path.write_bytes(VERSION_1.read_bytes()[:-100])
    refusal("is damaged")
    with monkeypatch.context() as later:
        later.setattr(record, "FORMAT_VERSION", 2)
        applicants().save(path)
    refusal("format version 2.*Upgrade shapquad")
    with pytest.raises(ValueError, match="is a folder"):
        sq.load(path.parent)
    with pytest.raises(FileNotFoundError):
        sq.load(path.with_name("other.parquet"))


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    before = applicants().save(path).read_bytes()
    with pytest.raises(TypeError, match="Cannot store <object"):
        with_data(np.array([[object()]])).save(path)
    with pytest.raises(TypeError, match="not a CreditCurve"):
        examples.curve().save(path)
    monkeypatch.setattr(writing, "footer_of", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        crowd().save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_data_can_be_given_afterwards(path):
    result = crowd(9)
    dataclasses.replace(result, data=None).save(path)
    loaded = sq.load(path, data=result.data.iloc[:, ::-1])
    pd.testing.assert_frame_equal(loaded.reasons(), result.reasons())
    with pytest.raises(ValueError, match="data has 3 rows, but the file has 9"):
        sq.load(path, data=result.data[:3])


@pytest.mark.parametrize("store", [np.asarray, as_sparse])
@pytest.mark.parametrize("width", [3, 1001])
def test_a_large_result_goes_in_several_row_groups(width, store, tmp_path, monkeypatch):
    monkeypatch.setattr("shapquad.budgets.TASK_BYTES", 64 * width)
    values = np.random.default_rng(0).normal(size=(11, width))
    result = explanation(store(values), store(values + 1))
    path = result.save(tmp_path / "large.parquet")
    assert pq.read_metadata(path).num_row_groups > 1
    assert_same(sq.load(path), result)
