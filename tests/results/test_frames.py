import subprocess
import sys
import tracemalloc

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import shapquad as sq
from shapquad.results.explanation import flat_columns, reason_columns
from tests.results.examples import (
    CONTAINERS,
    VALUES,
    applicants,
    as_sparse,
    crowd,
    explanation,
    with_classes,
)


def as_lists(frame):
    return nw.from_native(frame).to_arrow().to_pydict()


@pytest.mark.parametrize("container", CONTAINERS)
def test_frames_come_in_the_callers_library(container):
    result = applicants(container)
    library = pd.DataFrame if container == "objects" else type(result.data)
    for rows in (result, result[:0]):
        for frame in (rows.to_frame(), rows.to_frame(long=True), rows.reasons(), rows.importance()):
            assert type(frame) is library
    wide, long = as_lists(result.to_frame()), as_lists(result.to_frame(long=True))
    assert wide["Job"] == VALUES[:, 1].tolist()
    assert wide["output"] == [9.5, 13, 8.75, 10]
    assert long["value"] == VALUES.ravel().tolist()
    assert long["feature"][:4] == ["Income", "Job", "Age", "Income"]
    assert long["feature_value"][2::3] == [30, 58, 46, 24]
    assert long["feature_label"][1::3] == ["freelance", "fixed", None, "fixed"]


def test_frames_keep_the_row_index_and_integer_names():
    result = applicants(feature_names=[7, 0, ("a", "b")])
    assert result.to_frame()[0].to_dict() == {40: -2, 30: 0, 20: 0.25, 10: 0}
    assert result.reasons().index.equals(result.row_index)
    assert result.to_frame(long=True).loc[30, "value"].tolist() == [3, 0, 0]


def test_changing_a_frame_leaves_the_explanation_alone():
    result = applicants(values=VALUES.copy())
    frame = result.to_frame()
    frame.iloc[0, 0] = 99.0
    assert_array_equal(result.values, VALUES)


@pytest.mark.parametrize("container", CONTAINERS)
def test_reasons_show_the_features_own_values(container):
    reasons = as_lists(applicants(container).reasons(2))
    assert reasons["reason_1"] == ["Job = freelance", "Income = missing", "Income = 1234568", ""]
    assert reasons["reason_2"] == ["Age = 30", "", "Age = 46", ""]
    assert reasons["reason_1_value"] == [-2, 3, -1, 0]
    assert as_lists(applicants(container).reasons(direction="up"))["reason_1"][2] == "Job = missing"


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (np.array([0.1], np.float32), "0.1"),
        (np.array([2**62 + 1]), "4611686018427387905"),
        (np.array([1.7e9]), "1700000000"),
        (np.array([-np.inf]), "-inf"),
        (np.array([1e300]), "1e+300"),
        (np.array([True]), "True"),
        (pd.Categorical([7]), "7"),
        (np.array(["2024-03-01"], "M8[ns]"), "2024-03-01"),
    ],
)
def test_values_read_naturally(column, text):
    result = explanation(np.ones((1, 1)), pd.DataFrame({"a": column}), feature_names=["%d {}"])
    assert result.reasons()["reason_1"].tolist() == [f"%d {{}} = {text}"]


def test_a_group_is_a_reason_by_name():
    assert set(crowd()["Place"].reasons()["reason_1"]) == {"Place"}


@given(
    arrays(float, (4, 20), elements=st.integers(-3, 3)),
    st.sampled_from([1, 3, 18, 25]),
    st.sampled_from([("both", abs), ("up", float), ("down", lambda value: -value)]),
    st.sampled_from([np.asarray, as_sparse]),
)
def test_reasons_agree_with_sorting_each_row(values, top, way, store):
    direction, score = way
    data = np.arange(80).reshape(4, 20) % 7
    columns = reason_columns(explanation(store(values), store(data)), top, direction)
    for row, own in enumerate(values):
        best = sorted((j for j in range(20) if score(own[j]) > 0), key=lambda j: -score(own[j]))
        expected = [(f"x{j} = {data[row, j]}", own[j]) for j in best] + [("", 0)] * 20
        for place in range(min(top, 20)):
            name = f"reason_{place + 1}"
            assert (columns[name][row], columns[f"{name}_value"][row]) == expected[place]


@pytest.mark.parametrize("store", [np.asarray, as_sparse])
def test_reasons_say_which_class_they_are_for(store):
    values = with_classes("abc").values
    result = applicants(values=store(values), output_names=list("abc"), is_classifier=True)
    reasons = result.reasons(1)
    assert reasons["reasons_for"].tolist() == ["a", "c", "a", "a"]
    assert reasons["reason_1_value"].tolist() == [-2, 9, -1, 0]
    assert result.reasons(1, output_name="b")["reason_1_value"].tolist() == [-4, 6, -2, 0]
    assert set(with_classes(["no", "yes"]).reasons()["reasons_for"]) == {"yes"}
    with pytest.raises(ValueError, match="output_name"):
        with_classes("ab", is_classifier=False).reasons()


def test_importance():
    sizes = np.abs(VALUES).mean(axis=0)
    assert as_lists(applicants("polars").importance()) == {
        "feature": ["Income", "Job", "Age"],
        "importance": sizes.tolist(),
    }
    assert_allclose(with_classes("ab").importance()["importance"], 2 * sizes)
    three = with_classes("abc").importance()
    assert_allclose(three[["importance", "importance_c"]], np.outer(sizes, [6, 3]))


def test_flat_columns_have_every_feature_and_class():
    columns = flat_columns(with_classes([1, 2]), np.eye(4, 2), reasons=1)
    names = ["Income", "Job", "Age", "base_value", "output"]
    expected = [f"{name}_{label}" for name in names for label in (1, 2)]
    assert list(columns) == [*expected, "reasons_for", "reason_1", "reason_1_value"]
    assert_array_equal(columns["Job_2"], 2 * VALUES[:, 1])
    assert_array_equal(columns["output_2"], [0, 1, 0, 0])
    assert pa.table(columns).schema.field("reason_1").type == pa.string()


def test_an_output_is_never_made_up():
    assert "output" not in flat_columns(applicants(index=sq.Banzhaf()))
    with pytest.raises(ValueError, match="shape"):
        flat_columns(applicants(), np.zeros(3))


def test_clashing_names_are_all_kept():
    assert applicants("polars", feature_names=["x", "X", "y"]).to_frame().columns[:2] == ["x", "X"]
    result = applicants(feature_names=["Output", "output_", "id"])
    columns = flat_columns(result, reserved=["ID"])
    assert list(columns) == ["Output", "output_", "id_", "base_value", "output__"]
    assert_array_equal(columns["output_"], VALUES[:, 1])
    assert len(flat_columns(with_classes(["b", "a_b"], feature_names=["x", "x_a", "y"]))) == 10


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_sparse_frames_match_dense_ones(outputs):
    values = np.random.default_rng(0).integers(-1, 2, (4, 3, *outputs)).astype(float)
    full, stored = applicants(values=values), applicants(values=as_sparse(values))
    pd.testing.assert_frame_equal(stored.to_frame().sparse.to_dense(), full.to_frame())
    pd.testing.assert_frame_equal(stored.importance(), full.importance())
    long = full.to_frame(long=True)
    pd.testing.assert_frame_equal(stored.to_frame(long=True), long[long["value"] != 0])


def test_wide_sparse_values_are_never_made_dense():
    size = 200_000
    values = sparse.csr_array(([1.0, -2.0], ([0, 5], [size - 1, 3])), shape=(size, size))
    result = explanation(values, values)
    tracemalloc.start()
    assert result.reasons(1)["reason_1"][5] == "x3 = -2"
    assert result.importance()["feature"][0] == "x3"
    assert len(result.to_frame(long=True)) == 2
    assert "x3 = -2" in repr(result[5])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    for densify in (flat_columns, sq.Explanation.to_shap):
        with pytest.raises(ValueError, match="GB"):
            densify(result)


def test_importing_and_plain_columns_need_no_frame_or_plot_library():
    script = """
import sys, numpy as np, shapquad as sq
from shapquad.results.explanation import flat_columns
result = sq.Explanation(values=np.eye(2), base_values=np.zeros(2), data=np.eye(2),
                        feature_names=["a", "b"], game="path-dependent", index=sq.Shapley())
assert flat_columns(result, reasons=1)["reason_1"].tolist() == ["a = 1", "b = 1"]
assert repr(result) and sq.plots.bar and sq.report
assert not {"pandas", "polars", "pyarrow", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("container", CONTAINERS)
def test_reasons_are_the_same_in_batches(container, monkeypatch):
    result = with_classes("abc", container).with_scale("points")
    whole = result.reasons(2)
    monkeypatch.setattr("shapquad.results.explanation._REASONS_AT_ONCE", 6)
    monkeypatch.setattr("shapquad.results.explanation._REASONS_PER_FEATURE", 0)
    if isinstance(whole, pd.DataFrame):
        pd.testing.assert_frame_equal(result.reasons(2), whole)
    else:
        assert result.reasons(2).equals(whole)


def test_a_long_frame_repeats_cells_for_each_output_and_shares_no_memory():
    result = with_classes("abc")
    long = result.to_frame(long=True)
    assert as_lists(long)["feature_label"][:9] == [None] * 3 + ["freelance"] * 3 + [None] * 3
    assert long["feature_value"].tolist()[6:9] == [30] * 3
    assert not np.shares_memory(long["value"].to_numpy(), result.values)
