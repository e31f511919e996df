import numpy as np
import pandas as pd
import pytest
import xgboost

import shapquad as sq

X = pd.DataFrame(
    {
        "$a_": np.resize([1.0, 2.0, 5.0, np.nan, 9.0], 60),
        "job": pd.Categorical(np.resize(["x", "$y$", None], 60)),
        "same": 1.0,
    }
)


@pytest.fixture(scope="module")
def explainer():
    y = X["$a_"].fillna(20) * (1 + (X["job"] == "x"))
    return sq.Explainer(xgboost.XGBRegressor(n_estimators=3, enable_categorical=True).fit(X, y), X)


def texts(labels):
    return [label.get_text() for label in labels]


def test_trees_are_steps_and_gaps_stand_apart(explainer):
    curve = explainer.partial_dependence("$a_", individual=4)
    ax = sq.plots.partial_dependence(curve)
    ax.figure.canvas.draw()
    (line,) = (line for line in ax.lines if line.get_linewidth() == 2)
    assert line.get_drawstyle() == "steps-post"
    np.testing.assert_array_equal(line.get_ydata()[:-1], curve.values[curve.grid <= 9])
    assert texts(ax.get_xticklabels())[-1] == "missing"
    assert ax.collections[0].get_offsets().tolist() == [[ax.get_xticks()[-1], curve.values[-1]]]
    for feature, grid in (("same", None), ("$a_", [np.nan]), (("same", "$a_"), ([1], [None]))):
        sq.plots.partial_dependence(explainer.partial_dependence(feature, grid))


def test_labels_are_dots_and_a_pair_is_a_heat_map(explainer):
    ax = sq.plots.partial_dependence(explainer.partial_dependence("job"))
    assert texts(ax.get_yticklabels()) == ["$y$ (33%)", "x (33%)", "missing (33%)"]
    pair = explainer.partial_dependence(("$a_", "job"))
    in_range = pair.values[~(pair.grid[0] > 9)]  # XGBoost sets gaps apart at a higher threshold
    ax = sq.plots.partial_dependence(pair)
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.collections[0].get_array().compressed(), in_range.T.ravel())


def test_a_change_is_a_waterfall(explainer):
    change = explainer.change(X, X[::3])
    assert texts(sq.plots.change(change).get_yticklabels())[::4] == ["Before", "After"]
    with pytest.raises(TypeError, match="PartialDependence"):
        sq.plots.partial_dependence(change)


def test_dates_are_shown_from_the_first_to_the_last():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=91)})
    curve = sq.Explainer(lambda X: X["day"].dt.month * 1.0, days).partial_dependence("day")
    names = texts(sq.plots.partial_dependence(curve, top=3).get_yticklabels())
    assert [name[:10] for name in names] == ["2024-01-01", "2024-02-15", "2024-03-31"]
