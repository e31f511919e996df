from fractions import Fraction

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from tests import twins
from tests.random_trees import chain, random_ensemble, random_rows

WORKED = sq.TreeEnsemble(
    left=[1, 3, 5, -1, -1, -1, -1],
    right=[2, 4, 6, -1, -1, -1, -1],
    feature=[0, 1, 2, 0, 0, 0, 0],
    threshold=[0.5] * 7,
    value=[0, 0, 0, 10, 30, 50, 90],
    cover=[10, 4, 6, 3, 1, 2, 4],
)


def floats(audit):
    return np.array(list(audit.values.values()), float)


def test_worked_table():
    audit = sq.audit(WORKED, {"A": 1, "B": 1, "C": 1})
    assert audit.to_frame(fractions=True).to_numpy().tolist() == [
        [0, "A <= 0.5 and B <= 0.5", False, "10", "3", "-3/2", "-3/2", "0"],
        [0, "A <= 0.5 and B > 0.5", False, "30", "3", "-15/2", "9/2", "0"],
        [0, "A > 0.5 and C <= 0.5", False, "50", "10", "10/3", "0", "-40/3"],
        [0, "A > 0.5 and C > 0.5", True, "90", "36", "30", "0", "24"],
        [-1, "Sum", False, "90", "52", "73/3", "3", "32/3"],
    ]
    assert audit.values == {"A": Fraction(73, 3), "B": 3, "C": Fraction(32, 3)}
    assert repr(audit).splitlines()[-1].split() == ["Sum", "90", "52", "73/3", "3", "32/3"]
    assert "C: -40/3" in repr(audit.leaves[2])


@given(st.integers(0, 10_000))
def test_agrees_with_enumeration(seed):
    trees, row = random_ensemble(seed, n_features=4, depth=4), random_rows(seed, 1, 4)
    for groups, players in ((None, None), ({"pair": [1, 3]}, [0, 1, 2, 1])):
        audit = sq.audit(trees, row, groups=groups)
        worth = twins.path_dependent_worth(trees, row, players)
        np.testing.assert_allclose(floats(audit), twins.values(worth)[0], atol=1e-13)
        assert float(audit.base_value) == pytest.approx(worth[0, 0], abs=1e-13)
        assert audit.base_value + sum(audit.values.values()) == audit.output


@given(st.integers(0, 10_000))
def test_with_a_background_it_agrees_with_enumeration(seed):
    trees, rows = random_ensemble(seed, n_features=4, depth=4), random_rows(seed, 7, 4)
    row, background, weights = rows[:1], rows[1:], np.array([0.1, 0, 3, 1, 1, 2.5])
    for groups, players in ((None, None), ({"pair": [1, 3]}, [0, 1, 2, 1])):
        audit = sq.audit(trees, row, background, background_weights=weights, groups=groups)
        predict = sq.Explainer(trees).predict
        worth = twins.interventional_worth(predict, row, background, weights, players)
        np.testing.assert_allclose(floats(audit), twins.values(worth)[0], atol=1e-13)
        assert audit.base_value + sum(audit.values.values()) == audit.output


def test_weights_are_exact_fractions():
    audit = sq.audit(WORKED, [1, 1, 1], [[0, 0, 0], [1, 1, 0]], background_weights=[1, 2])
    assert audit.base_value == Fraction(110, 3)
    assert audit.values == {"x0": Fraction(50, 3), "x1": Fraction(10, 3), "x2": Fraction(100, 3)}
    assert "interventional game" in repr(audit)


def with_mixtures(X):
    return X.assign(ratio=X["a"] / X["b"], rule=np.where(X["c"] > 1.5, X["a"], -X["d"]))


def logarithms(X):
    return np.log(X)


def test_steps_that_mix_columns_are_probed():
    X = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (90, 4)), columns=[*"abcd"])
    y = with_mixtures(X).sum(axis=1)
    mixed, apart = (
        make_pipeline(FunctionTransformer(step), DecisionTreeRegressor(max_depth=5)).fit(X, y)
        for step in (with_mixtures, logarithms)
    )
    audit = sq.audit(mixed, X[:1], X[10:])
    worth = twins.interventional_worth(mixed.predict, X[:1], X[10:])
    np.testing.assert_allclose(floats(audit), twins.values(worth)[0], atol=1e-13)
    assert audit.base_value + sum(audit.values.values()) == audit.output
    assert audit.dependencies["rule"] == ("a", "c", "d")
    assert any("encoded(rule)" in text for leaf in audit.leaves for text in leaf.conditions)
    with pytest.raises(sq.UnsupportedModelError, match="several features"):
        sq.audit(mixed, X[:1])
    np.testing.assert_allclose(floats(sq.audit(apart, X[:1])), sq.explain(apart, X).values[0])


@pytest.mark.parametrize(
    ("depth", "n_features", "share_of_zeros"), [(210, 210, 0), (220, 220, 0.5), (300, 70, 0.03)]
)
def test_explain_is_exact_on_deep_trees(depth, n_features, share_of_zeros):
    trees = chain(depth, n_features)
    row = (np.random.default_rng(1).random(n_features) >= share_of_zeros) * 1.0
    audit, explanation = sq.audit(trees, row), sq.explain(trees, row)
    assert audit.base_value + sum(audit.values.values()) == audit.output
    np.testing.assert_allclose(explanation.values[0], floats(audit), rtol=0, atol=1e-13)
    assert len(repr(audit).splitlines()) < 30


def customers():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "my age": rng.integers(18, 70, 300).astype(float),
            "job": pd.Categorical(rng.choice(["clerk", "nurse", "pilot"], 300)),
            "town": pd.Categorical(rng.choice(list("uvwx"), 300)),
        }
    )
    return X, (X["job"] == "nurse") * (5 + (X["town"] == "v") * 9) + (X["my age"] > 40) * 3.0


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBRegressor(n_estimators=2, enable_categorical=True),
        lightgbm.LGBMRegressor(n_estimators=2, min_data_per_group=5, verbose=-1),
        HistGradientBoostingRegressor(max_iter=2),
    ],
)
def test_conditions_use_names_and_labels(model):
    X, y = customers()
    row = X.iloc[:1, ::-1]
    audit = sq.audit(model.fit(X, y), row)
    assert audit.feature_names == list(row)
    np.testing.assert_allclose(floats(audit), sq.explain(model, row).values[0], atol=1e-12)
    assert float(audit.output) == pytest.approx(model.predict(X[:1])[0], rel=1e-5)
    assert {"job in {nurse}", "job in {clerk, pilot}"} & {
        c for f in audit.leaves for c in f.conditions
    }

    def holds(condition):
        name, _, listed = condition.replace(" not in ", " in ").partition(" in ")
        if not listed:
            return row.eval(condition.replace("my age", "`my age`")).item()
        return (row[name].item() in listed[1:-1].split(", ")) != (" not in " in condition)

    for leaf in audit.leaves:
        assert all(map(holds, leaf.conditions)) == leaf.is_reached


def test_catboost_combinations_and_pipelines_match_explain():
    X, y = customers()
    options = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    boosted = catboost.CatBoostRegressor(8, depth=3, cat_features=["job", "town"], **options)
    pipeline = make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=2))
    for model, table in ((boosted, X), (pipeline, X[["my age"]])):
        audit, explanation = sq.audit(model.fit(table, y), table[:1]), sq.explain(model, table[:1])
        np.testing.assert_allclose(floats(audit), explanation.values[0], atol=1e-12)
        assert audit.inexact_reason == explanation.inexact_reason
        given = model, table[:1], table[1:9]
        np.testing.assert_allclose(
            floats(sq.audit(*given)), sq.explain(*given).values[0], atol=1e-12
        )
        assert "encoded(" in audit.leaves[0].conditions[0]


@pytest.mark.parametrize(
    "model",
    [RandomForestClassifier(3, max_depth=3), lightgbm.LGBMClassifier(n_estimators=2, verbose=-1)],
)
def test_outputs_and_trees_can_be_chosen(model):
    X = np.random.default_rng(0).normal(size=(200, 3))
    model.fit(X, np.array(["a", "b", "c"])[X.argmax(axis=1)])
    audit = sq.audit(model, X[0], output_name="b")
    np.testing.assert_allclose(floats(audit), sq.explain(model, X[0]).values[0, :, 1], atol=1e-13)
    first = sq.audit(model, X[0], output_name="b", trees=[1])
    assert first.leaves == [leaf for leaf in audit.leaves if leaf.tree == 1]
    with pytest.raises(ValueError, match="output_name"):
        sq.audit(model, X[0])


def test_pipeline_conditions_name_the_label_behind_a_dummy():
    X, y = customers()
    prepare = make_column_transformer((OneHotEncoder(), ["town", "job"]))
    pipeline = make_pipeline(prepare, DecisionTreeRegressor(max_depth=1)).fit(X, y)
    leaf = sq.audit(pipeline, X[:1]).leaves[1]
    assert leaf.conditions == ("encoded(job_nurse) > 0.5",)
    assert list(leaf.parts) == ["job"]


def test_gaps_are_worded_and_frames_keep_their_library():
    audit = sq.audit(WORKED, pl.DataFrame({"value": [np.nan], "B": [0], "C": [0]}))
    assert audit.leaves[0].conditions[0] == "value <= 0.5, not missing"
    assert audit.leaves[2].conditions[0] == "(value > 0.5 or missing)"
    assert audit.to_frame().columns[3:] == ["value", "base", "value_", "B", "C"]


def test_refusals():
    with pytest.raises(sq.TooLargeError, match="trees=range"):
        sq.audit(chain(100_000, 2), [0, 0])
    with pytest.raises(ValueError, match="one row"):
        sq.audit(WORKED, np.ones((2, 3)))
    with pytest.raises(sq.UnsupportedModelError, match="not all trees"):
        sq.audit(SVR().fit([[0], [1]], [0, 1]), [0])
    with pytest.raises((ValueError, IndexError), match="tree"):
        sq.audit(WORKED, [1, 1, 1], trees=[3])


def test_a_binary_boosters_other_class():
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = lightgbm.LGBMClassifier(n_estimators=3, min_child_samples=5, verbose=-1)
    model.fit(X, np.where(X[:, 0] * X[:, 1] > 0.2, "bad", "good"))
    audit = sq.audit(model, X[0], X[:9], output_name="bad")
    expected = sq.explain(model, X[0], X[:9])[:, :, "bad"]
    assert list(map(float, audit.values.values())) == pytest.approx(expected.values[0])
    assert float(audit.base_value) == pytest.approx(expected.base_values[0])
    assert float(audit.output) == pytest.approx(-model.predict(X[:1], raw_score=True)[0])
