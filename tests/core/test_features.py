"""Matching columns, groups, and the shapes that results take."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from tests import twins
from tests.random_trees import random_ensemble, random_rows

TREES = random_ensemble(0)
NAMED = replace(sq.read_model(TREES), input_names=tuple("abcde"))
FRAME = pd.DataFrame(random_rows(0, 4), columns=list("abcde"), index=list("wxyz"))
VALUES = twins.values(twins.path_dependent_worth(TREES, FRAME))


def test_features_follow_the_callers_order_and_extra_columns_are_left_out():
    found = sq.explain(NAMED, FRAME.assign(id="text")[["e", "id", "a", "d", "b", "c"]])
    assert found.feature_names == list(found.data.columns) == list("eadbc")
    assert list(found.row_index) == list("wxyz")
    np.testing.assert_allclose(found.values, VALUES[:, [4, 0, 3, 1, 2]], atol=1e-13)


def test_interactions_and_gradients_follow_the_callers_order():
    explainer, order = sq.Explainer(NAMED, FRAME[list("dcbae")]), [4, 0, 3, 1, 2]
    moved, p = FRAME.iloc[:, order], np.linspace(0, 1, 5)
    np.testing.assert_allclose(
        explainer.interactions(moved).to_matrix(),
        explainer.interactions(FRAME).to_matrix()[:, order][:, :, order],
        atol=1e-13,
    )
    np.testing.assert_allclose(
        explainer.gradient(moved, p[order]).values, explainer.gradient(FRAME, p).values[:, order]
    )


@pytest.mark.parametrize("rows", [FRAME.to_numpy(), pd.DataFrame(FRAME.to_numpy())])
def test_rows_without_names_go_by_position_and_take_the_models_names(rows):
    found = sq.explain(NAMED, rows)
    assert found.feature_names == list("abcde")
    np.testing.assert_allclose(found.values, VALUES, atol=1e-13)


def test_columns_that_do_not_match_are_named():
    with pytest.raises(ValueError, match=r"data is missing .*'c'"):
        sq.explain(NAMED, FRAME.drop(columns="c"))
    with pytest.raises(ValueError, match=r"background is missing .*'a'"):
        sq.Explainer(NAMED, FRAME.rename(columns={"a": "A"}))
    with pytest.raises(ValueError, match="has 4 columns, but the model was fitted on 5"):
        sq.explain(TREES, np.ones((2, 4)))
    with pytest.raises(ValueError, match="in other places than the background"):
        sq.explain(TREES, FRAME[list("bacde")], FRAME)


@pytest.mark.parametrize("model", [NAMED, TREES])
@pytest.mark.parametrize("members", [["d", "b"], [1, 3]])
def test_a_group_is_one_player(model, members):
    found = sq.explain(model, FRAME, groups={"both": members, "last": "e"})
    assert found.feature_names == ["a", "both", "c", "last"]
    assert found.feature_columns == [(0,), (1, 3), (2,), (4,)]
    worth = twins.path_dependent_worth(TREES, FRAME, [0, 1, 2, 1, 3])
    np.testing.assert_allclose(found.values, twins.values(worth), atol=1e-13)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"g": ["a", "q"]}, "names 'q'"),
        ({"g": [5]}, "names 5"),
        ({"g": ["a"], "h": ["a", "b"]}, "both the groups"),
        ({"g": [True, False, True, False, False]}, "names True"),
        ({"g": []}, "no columns"),
        ({"c": ["a", "b"]}, "name of a column outside it"),
    ],
)
def test_faulty_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        sq.Explainer(NAMED, groups=groups)


def test_numbers_in_groups_are_never_both_names_and_positions():
    numbered, groups = FRAME.set_axis([1, 2, 3, 4, 5], axis=1), {"both": [2, 4]}
    expected = twins.values(twins.path_dependent_worth(TREES, FRAME, [0, 1, 2, 1, 3]))
    named = sq.Explainer(TREES, groups=groups, feature_names=numbered.columns)
    for found in (sq.explain(TREES, numbered, groups=groups), named(numbered)):
        assert found.feature_names == [1, "both", 3, 5]
        np.testing.assert_allclose(found.values, expected, atol=1e-13)
    with pytest.raises(ValueError, match="groups hold positions"):
        sq.Explainer(TREES, groups=groups)(numbered)
    with pytest.raises(ValueError, match="names 0"):
        sq.explain(TREES, numbered, groups={"both": [0, 2]})


NUMBERS = pd.Series([0.1, 0.2, 0.3, 0.4], index=FRAME.index)
BY_ROW = {
    "offset": lambda X, given: sq.explain(TREES, X, offset=given).base_values,
    "y": lambda X, given: sq.explain(TREES, X, X, output="log_loss", y=given).values,
    "background_weights": lambda X, given: sq.explain(TREES, X, X, background_weights=given).values,
}


@pytest.mark.parametrize("name", BY_ROW)
def test_a_series_must_not_contradict_the_rows(name):
    call, plain = BY_ROW[name], NUMBERS.reset_index(drop=True)
    expected = call(FRAME, NUMBERS.to_numpy())
    unlabelled = FRAME.reset_index(drop=True)
    for X, given in ((FRAME, NUMBERS), (FRAME, plain), (unlabelled, NUMBERS)):
        np.testing.assert_array_equal(call(X, given), expected)
    for X, given in (
        (FRAME, NUMBERS[::-1]),
        (FRAME, NUMBERS.set_axis(list("stuv"))),
        (unlabelled[::-1], plain),
    ):
        with pytest.raises(ValueError, match=f"labels of {name}"):
            call(X, given)


def test_labelled_probabilities_must_not_contradict_the_features_or_the_rows():
    explainer, p = sq.Explainer(NAMED), pd.Series(np.linspace(0, 1, 5), index=FRAME.columns)
    by_row = pd.DataFrame([p] * 4, index=FRAME.index)
    expected = explainer.gradient(FRAME, p.to_numpy()).values
    for given in (p, by_row):
        np.testing.assert_array_equal(explainer.gradient(FRAME, given).values, expected)
    for given in (p[::-1], by_row[::-1], by_row.iloc[:, ::-1]):
        with pytest.raises(ValueError, match="labels of probabilities"):
            explainer.gradient(FRAME, given)


def test_the_row_index_outlives_a_transformation():
    X = pd.DataFrame(np.eye(4), index=FRAME.index)
    model = make_pipeline(PCA(2), DecisionTreeRegressor()).fit(X, NUMBERS)
    explainer = sq.Explainer(model, X[:3], columns="transformed")
    assert explainer.model_name.endswith(" in a Pipeline")
    assert explainer.background_size == 3
    assert list(explainer(X).row_index) == list("wxyz")
    with pytest.raises(ValueError, match="labels of offset"):
        explainer(X, offset=NUMBERS[::-1])


def test_changing_a_result_leaves_the_explainer_as_it_was():
    reading = replace(sq.read_model(random_ensemble(0, width=2)), output_names=("u", "v"))
    explainer = sq.Explainer(reading, groups={"both": [0, 1]})
    first = explainer(FRAME)
    before = copy.deepcopy(first)
    for names in (first.feature_names, first.feature_columns, first.output_names):
        names.reverse()
    explainer.output_names.reverse()
    first.values[:], first.base_values[:], explainer.base_value[:] = 0, 0, 0
    again = explainer(FRAME)
    for name in ("feature_names", "feature_columns", "output_names", "values", "base_values"):
        np.testing.assert_equal(getattr(again, name), getattr(before, name))


def test_a_combination_shares_its_value_equally():
    plain = sq.read_model(TREES)
    inputs = replace(plain.inputs, sources=np.array([0, 1, 2, 3, 5]), combinations=((0, 4),))
    reading = replace(plain, inputs=inputs)
    found = sq.explain(replace(reading, inexact_reason="shared"), FRAME)
    expected = VALUES + VALUES[:, 4:] * [0.5, 0, 0, 0, -0.5]
    np.testing.assert_allclose(found.values, expected, atol=1e-13)
    assert not found.exact
    pairs = sq.Explainer(reading).interactions(FRAME, 3, aggregate=True)
    np.testing.assert_allclose(pairs.values.sum(axis=1), VALUES.sum(axis=1), atol=1e-12)


@pytest.mark.parametrize("rows", [FRAME[:0], np.empty((0, 5)), []])
def test_no_rows(rows):
    explainer = sq.Explainer(NAMED, FRAME)
    assert explainer(rows).values.shape == (0, 5)
    assert explainer(rows, sparse=True).values.shape == (0, 5)
    assert explainer.interactions(rows).to_matrix().shape == (0, 5, 5)
    assert explainer.predict(rows).shape == (0,)
    assert explainer.credit_curve(rows).values.shape == (0, 5, 41)


@pytest.mark.parametrize("width", [None, 2])
def test_wide_sparse_rows_give_a_sparse_result(width):
    narrow, columns = random_ensemble(1, width=width), np.array([3, 70, 9_000, 50_000, 99_999])
    wide = random_ensemble(1, width=width)
    wide.feature, wide.n_features = columns[narrow.feature], 100_000
    rows = np.nan_to_num(random_rows(1, 300))
    stored = scipy.sparse.coo_array(rows)
    matrix = scipy.sparse.csr_array(
        (stored.data, (stored.row, columns[stored.col])), (300, 100_000)
    )
    found = sq.explain(wide, matrix, sparse=True).values
    assert found.shape[:2] == (300, 100_000)
    by_column = scipy.sparse.csr_array(found.reshape(300, -1))
    picked = (columns[:, None] * (width or 1) + np.arange(width or 1)).ravel()
    expected = sq.explain(narrow, rows).values.reshape(300, -1)
    np.testing.assert_allclose(by_column[:, picked].toarray(), expected, atol=1e-13)
    assert by_column.nnz == by_column[:, picked].nnz


def test_a_dmatrix_brings_its_own_marker_and_margin():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"])
    frame.loc[::4, "a"] = -999
    target, margin = np.where(frame["a"] == -999, 3, frame["a"]), rng.normal(size=200)
    booster = xgboost.train({}, xgboost.DMatrix(frame, target, missing=-999), 5)
    expected = sq.explain(booster, frame.replace(-999, np.nan), frame[:9].replace(-999, np.nan))
    for rows in (frame, frame.to_numpy()):
        matrices = (xgboost.DMatrix(part, missing=-999) for part in (rows, rows[:9]))
        for result in (
            sq.explain(booster, *matrices),
            sq.explain(booster, rows, rows[:9], missing=-999),
            sq.explain(booster, rows, rows[:9], missing=-999, groups={"first": [0]}),
        ):
            np.testing.assert_allclose(result.values, expected.values, rtol=0, atol=1e-12)
    matrix = xgboost.DMatrix(frame, missing=-999, base_margin=margin)
    outputs = sq.explain(booster, matrix).outputs
    np.testing.assert_allclose(outputs, booster.predict(matrix), atol=1e-5)
    with pytest.raises(ValueError, match="offsets of its own"):
        sq.explain(booster, matrix, offset=margin)
    with pytest.raises(TypeError, match="Pass the table"):
        sq.explain(DecisionTreeRegressor().fit(frame, target), matrix)
