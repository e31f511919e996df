"""Small CatBoost models, and checks of a reading against CatBoost itself."""

import tempfile

import catboost
import numpy as np
import pandas as pd

import shapquad as sq
from shapquad.data import as_table
from tests import twins

POLICIES = ["SymmetricTree", "Depthwise", "Lossguide"]
LABELS = ["city", "shop", "sex"]


def fit(X, y, kind=catboost.CatBoostRegressor, **params):
    params = {"iterations": 6, "depth": 4, "learning_rate": 0.5, "thread_count": 1} | params
    params |= {"allow_writing_files": False, "logging_level": "Silent"}
    model = kind(params) if kind is catboost.CatBoost else kind(**params)
    return model.fit(X if isinstance(X, catboost.Pool) else X.copy(), y)


def numeric_data(n_rows=200, seed=0):
    X = np.random.default_rng(seed).normal(size=(n_rows, 4))
    return X, X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3]


def labelled_data(n_rows=500, seed=0):
    """Float and categorical columns in turn, with a target that rewards combining them."""
    rng = np.random.default_rng(seed)
    city, shop, sex = (rng.integers(n, size=n_rows) for n in (6, 5, 2))
    size, age = rng.normal(size=(2, n_rows))
    y = np.sin(7 * city * shop + city) + 2 * (size > 0) * np.cos(2 * city) + age / 4
    y += 2 * sex * np.cos(3 * shop) + sex
    size[::9] = np.nan
    X = pd.DataFrame(
        {
            "city": np.array(["Oslo", "Köln", "東京", "", "Rio de Janeiro", "7"])[city],
            "size": size,
            "shop": shop * 1000 - 2000,
            "age": age,
            "sex": np.array(["f", "m"])[sex],
        }
    )
    return X, y


def labelled_rows(n_rows=16):
    """Fresh rows, some with labels that training never met."""
    X, _ = labelled_data(n_rows, seed=1)
    X.loc[1::7, "city"], X.loc[2::7, "shop"], X.loc[3::7, "sex"] = "Lima", 5, "x"
    return X


def rows_at_borders(model, X):
    """Rows on and next to borders, in both float widths, and with extreme values."""
    rng = np.random.default_rng(0)
    rows = X[:48].copy()
    for column, borders in model.get_borders().items():
        near = [np.nan, np.inf, -np.inf, 1e300]
        for border in np.array([b for b in borders if abs(b) < 1e38], np.float32):
            for x in (border, np.float64(border)):
                near += [x, np.nextafter(x, x + 1000), np.nextafter(x, x - 1000)]
        rows[:, column] = rng.choice(near, len(rows))
        rows[column, column] = np.nan
    return rows


def raw(model, X):
    return model.predict(X.copy(), prediction_type="RawFormulaVal", thread_count=1)


def with_leaves_as_nodes(model):
    """The same trees, read back from JSON, where no split holds one of its leaves in itself.

    CatBoost's SHAP miscounts the weights at such splits, and then misses its own prediction.
    """
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(f"{folder}/model.json", "json")
        return catboost.CatBoost().load_model(f"{folder}/model.json", "json")


def own_shap(model, X):
    """CatBoost's values and base values, in our layout."""
    if model.get_param("grow_policy") in POLICIES[1:]:
        model = with_leaves_as_nodes(model)
    pool = catboost.Pool(X.copy(), cat_features=model.get_cat_feature_indices(), thread_count=1)
    shap = model.get_feature_importance(pool, type="ShapValues", thread_count=1)
    shap = shap.transpose(0, 2, 1) if shap.ndim == 3 else shap
    return shap[:, :-1], shap[:, -1]


def enumerated_shap(model, X):
    """Shapley values by enumeration, with each combination as one player whose value is shared."""
    reading = sq.read_model(model)
    n_inputs = reading.n_inputs
    worth = twins.path_dependent_worth(
        model, X, np.arange(n_inputs + len(reading.inputs.combinations))
    )
    values = twins.values(worth)
    for player, members in enumerate(reading.inputs.combinations, n_inputs):
        values[:, members] += values[:, [player]] / len(members)
    return values[:, :n_inputs], worth[0]


def assert_close(ours, theirs, tolerance=1e-12):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_predicts(model, X, read_from=None):
    reading = sq.read_model(read_from or model)
    assert_close(twins.predict(reading, X), raw(model, X))
    assert_close(reading.own_output(as_table(X)), raw(model, X))


def assert_explains(model, X):
    assert_predicts(model, X)
    values, base_values = own_shap(model, X)
    for ours, theirs in zip(enumerated_shap(model, X[:8]), (values, base_values), strict=True):
        assert_close(ours, theirs[:8], 1e-10)
    explanation = sq.explain(model, X)
    assert_close(explanation.values, values, 1e-10)
    assert_close(explanation.base_values, base_values, 1e-10)
    assert explanation.exact == (sq.read_model(model).inexact_reason is None)
