import pickle

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.linear_model import LinearRegression, LogisticRegression

import shapquad as sq
from tests import twins


def table(seed, n_rows, shift=0.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal([shift, 0, 0, 0], size=(n_rows, 4)), columns=[*"abcd"])
    return X, 1 * (X["a"] + X["b"] * (1 + X["c"]) + rng.normal(size=n_rows) / 2 > 0)


@pytest.fixture(scope="module")
def model():
    return xgboost.XGBClassifier(n_estimators=8, max_depth=3).fit(*table(0, 600))


def adds_up(change):
    np.testing.assert_allclose(
        change.values.sum(axis=0) + change.base_change, change.total, atol=1e-9
    )


def test_the_parts_are_the_shapley_values_of_the_change(model):
    (before, _), (after, _), background = table(1, 9), table(2, 7, 1.0), table(3, 5)[0]
    weights = np.arange(9.0), np.arange(7.0) + 2
    explainer = sq.Explainer(model, background, output="response")
    change = explainer.change(before[[*"dcba"]], after, weights=weights)
    worths = [
        twins.interventional_worth(explainer.predict, X, background) @ own / own.sum()
        for X, own in zip((before, after), weights, strict=True)
    ]
    expected = twins.values((worths[1] - worths[0])[:, None])[0]
    assert change.feature_names == [*"dcba"]
    assert change.exact
    assert change.base_name is None
    np.testing.assert_allclose(change.values, expected[::-1], atol=1e-12)
    assert change.after == pytest.approx(
        np.average(model.predict_proba(after)[:, 1], 0, weights[1])
    )
    np.testing.assert_allclose(change.single_output(0).values, -change.values)
    adds_up(change)


def test_a_linear_model_credits_each_shift_and_the_offsets():
    (before, y), (after, _) = table(1, 50), table(2, 30, 1.0)
    model = LinearRegression().fit(before, y)
    change = sq.Explainer(model, before[:3]).change(before, after, offset=(0.5, np.full(30, 2.0)))
    np.testing.assert_allclose(change.values, model.coef_ * (after.mean() - before.mean()))
    assert change.base_change == pytest.approx(1.5)
    frame = pickle.loads(pickle.dumps(change)).to_frame()
    assert frame["feature"][0] == "(Offsets)"
    assert frame["value"].sum() == pytest.approx(change.total)


def test_a_broken_column_gets_the_blame_for_a_loss_and_labels_their_own_share(model):
    X, y = table(1, 300)
    explainer = sq.Explainer(model, X[:20], output="log_loss")
    broken = explainer.change(X, X.assign(a=X["a"].to_numpy()[::-1]), y=(y, y))
    assert broken.base_change == pytest.approx(0)
    assert broken.values[0] > 0.8 * broken.total > 0
    relabelled = explainer.change(X, X, y=(y, 0 * y))
    assert abs(relabelled.base_change) > 1e-3
    assert "(Labels)" in repr(relabelled)
    adds_up(relabelled)


@pytest.mark.parametrize("output", ["response", "log_loss"])
def test_large_tables_are_sampled_with_honest_errors(model, output):
    (before, y_before), (after, y_after) = table(1, 2500), table(2, 2600, 0.5)
    given = {"weights": (None, 1.0 + y_after)}
    given |= {"y": (y_before, y_after)} if output == "log_loss" else {}
    sampled, exact = (
        sq.Explainer(model, before[:8], output=output, relative_error=error).change(
            before, after, **given
        )
        for error in (0.05, 0)
    )
    assert exact.exact
    assert exact.standard_errors is None
    assert sampled.method == "sampling"
    assert "of 2,600 rows" in repr(sampled)
    assert (abs(sampled.values - exact.values) <= 4 * sampled.standard_errors + 1e-9).all()
    assert sampled.standard_errors.max() <= 0.15 * abs(sampled.values).max()
    assert "standard_error" in sampled.to_frame()
    adds_up(sampled)


def test_several_classes():
    before, after = table(1, 2100)[0], table(2, 40, 1.0)[0]
    model = LogisticRegression().fit(before, np.digitize(before["a"] + before["b"], [-1, 1]))
    change = sq.Explainer(model, before[:4], output="response").change(before, after)
    assert change.values.shape == (4, 3)
    assert "value_2" in change.to_frame()
    assert "single_output" in repr(change)
    adds_up(change)


def test_bad_arguments_are_named(model):
    X, explainer = table(1, 5)[0], sq.Explainer(model)
    for tables, options, message in (
        ((X, X[:0]), {}, "after has no rows"),
        ((X, X), {"weights": np.ones(5)}, "weights must be a pair"),
        ((X, X), {"weights": (np.ones(4), None)}, "the table before has 5 rows"),
        ((X, X), {"weights": (None, -np.ones(5))}, "not negative"),
        ((X, X), {"offset": (None, 1.0)}, "Only one"),
    ):
        with pytest.raises(ValueError, match=message):
            explainer.change(*tables, **options)


def test_groups_keep_the_model_name():
    X, y = table(1, 30)
    model = xgboost.XGBClassifier(n_estimators=1).fit(X.to_numpy(), y)
    explanation = sq.explain(model, X, groups={"g": ["a", "c"]})
    assert explanation.model_name == "XGBClassifier"
    assert explanation.feature_names == [*"gbd"]
