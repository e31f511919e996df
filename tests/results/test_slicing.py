import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import shapquad as sq
from shapquad.data import as_table
from shapquad.data.convert import as_dense
from tests.results import examples
from tests.results.examples import CONTAINERS, VALUES, applicants, as_sparse, with_classes

ROW_KEYS = [1, -1, np.int64(2), slice(1, 3), slice(None, None, -1), [3, 0, 0], [], VALUES[:, 0] > 0]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("key", ROW_KEYS, ids=str)
def test_rows_go_by_position_and_keep_their_axis(container, key):
    rows = np.atleast_1d(np.arange(4)[key])
    chosen = applicants(container)[key]
    assert len(chosen) == len(rows)
    assert_array_equal(chosen.values, VALUES[rows])
    assert as_table(chosen.data).column(2).tolist() == [[30, 58, 46, 24][row] for row in rows]
    if container == "pandas":
        assert chosen.row_index.tolist() == [[40, 30, 20, 10][row] for row in rows]


@pytest.mark.parametrize("container", CONTAINERS)
def test_features_by_name_keep_their_data_and_the_output(container):
    whole = applicants(container)
    for chosen in (whole[:, ["Age", "Job"]], whole[["Age", "Job"]], whole[:, [2, "Job"]]):
        assert chosen.feature_names == ["Age", "Job"]
        assert_array_equal(chosen.values, VALUES[:, [2, 1]])
        assert as_table(chosen.data).column(0).tolist() == [30, 58, 46, 24]
        assert_allclose(chosen["Job"][1:].outputs, whole.outputs[1:])


def test_groups_keep_their_columns():
    chosen = examples.crowd()[:, ["Place", "Job"]]
    assert list(chosen.data) == ["Job", "lat", "lon"]
    assert chosen.feature_columns == [(1, 2), (0,)]


def test_one_class_drops_the_axis_and_a_list_keeps_it():
    whole = with_classes("abc")
    for chosen in (whole[:, :, "b"], whole[..., "b"], whole[:, :, 1], whole[..., "b"][..., "b"]):
        assert chosen.output_names == ["b"]
        assert chosen.base_values.shape == (4,)
        assert_array_equal(chosen.values, 2 * VALUES)
    assert whole[0, "Age", ["c", "a"]].values.tolist() == [[[3.0, 1.0]]]


@pytest.mark.parametrize(
    ("labels", "key", "position"),
    [([0, 1, 2], 1, 1), ([3, 5, 7], 5, 1), ([1, 2, 3], 3, 2), ([False, True], True, 1)],
)
def test_an_integer_that_can_only_be_a_label_is_one(labels, key, position):
    assert_array_equal(with_classes(labels)[:, :, key].values, VALUES * (position + 1))


@pytest.mark.parametrize(
    ("labels", "key"),
    [([1, 2, 3], 1), ([1, 2, 3], 0), ([-1, 1], -1), ([1.0, 2.0], 1), ([2, 1, 0], [0, 1])],
)
def test_an_integer_that_could_be_either_is_refused(labels, key):
    with pytest.raises(ValueError, match="a name or a position"):
        with_classes(labels)[:, :, key]


@pytest.mark.parametrize("container", ["nullable", "pandas-arrow", "polars"])
def test_a_gap_in_a_mask_leaves_the_row_out(container):
    whole = applicants(container)
    np.testing.assert_array_equal(whole[whole.data["Income"] > 1].values, VALUES[[0, 2]])


def test_select_and_take_settle_integer_names():
    whole = with_classes([1, 2, 3], feature_names=[2, 0, 1])
    with pytest.raises(ValueError, match=r"select\(features=0\)"):
        whole[:, 0]
    assert_array_equal(whole.select(features=0, outputs=1).values, VALUES[:, [1]])
    assert_array_equal(whole.take(features=0, outputs=1).values, 2 * VALUES[:, [0]])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (4, IndexError, "no row at position 4"),
        ([True, False], ValueError, "2 entries"),
        (1.5, TypeError, "by position"),
        ((0, "Incom"), ValueError, "Did you mean 'Income'"),
        ((0, slice("Job", None)), TypeError, "goes by position"),
        ((0, ["Job", "Job"]), ValueError, "only once"),
        ((0, 0, 0), ValueError, "only one output"),
        ((0, 0, 0, 0), TypeError, "three axes"),
        (pd.Series([True] * 4, index=[10, 20, 30, 40]), ValueError, "mask's index"),
        (pd.Series([True] * 4, [10, 20, 30, 40], "Sparse[bool]"), ValueError, "mask's index"),
    ],
)
def test_bad_keys_name_the_cause(key, error, message):
    with pytest.raises(error, match=message):
        applicants()[key]


@given(
    st.sampled_from([(), (1,), (3,)]),
    st.one_of(st.slices(5), st.lists(st.integers(-5, 4))),
    st.one_of(st.slices(4), st.lists(st.integers(0, 3), unique=True)),
)
def test_sparse_values_slice_like_dense_ones(outputs, rows, features):
    values = np.random.default_rng(0).integers(-1, 2, (5, 4, *outputs)).astype(float)
    chosen = examples.explanation(as_sparse(values), as_sparse(np.eye(5, 4)))[rows, features]
    assert not isinstance(chosen.values, np.ndarray)
    assert_array_equal(as_dense(chosen.values), values[rows][:, features])
    assert_array_equal(chosen.outputs, 10 + values[rows].sum(axis=1))
    if outputs:
        assert_array_equal(as_dense(chosen.take(outputs=-1).values), values[rows][:, features, -1])


def test_loops_arrays_and_pickles():
    whole = applicants(standard_errors=np.abs(VALUES))
    assert [row.standard_errors.tolist() for row in whole] == np.abs(VALUES)[:, None].tolist()
    assert_array_equal(np.asarray(whole), VALUES)
    assert repr(pickle.loads(pickle.dumps(whole))) == repr(whole)


def test_curves_gradients_and_rankings_slice_by_row_and_output():
    assert_allclose(examples.curve()[1:].areas, VALUES[1:])
    shared = {
        k: v for k, v in vars(with_classes("ab")).items() if k in sq.Ranking.__dataclass_fields__
    }
    ranking = sq.Ranking(**shared)[0, :, "b"]
    assert repr(ranking).splitlines()[3].split() == ["Age", "=", "30", "+2.00"]
    assert ranking.ordered_names.tolist() == [["Age", "Income", "Job"]]
    gradient = sq.Gradient(**shared, probabilities=VALUES, value=np.eye(4, 2))[1, :, "b"]
    assert (gradient.value.tolist(), gradient.probabilities.tolist()) == ([1.0], [[3.0, 0, 0]])
    with pytest.raises(TypeError, match="not by feature"):
        ranking[:, "Age"]
