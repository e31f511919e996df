"""A Series or a list holds a row's labels, although its category type is lost."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingRegressor

import shapquad as sq

MODELS = {
    "catboost": lambda: catboost.CatBoostRegressor(
        3, cat_features=[1], one_hot_max_size=3, verbose=False, allow_writing_files=False
    ),
    "lightgbm": lambda: lightgbm.LGBMRegressor(n_estimators=3, min_data_per_group=5, verbose=-1),
    "xgboost": lambda: xgboost.XGBRegressor(n_estimators=3, enable_categorical=True),
    "scikit-learn": lambda: HistGradientBoostingRegressor(max_iter=3),
}


def fitted(library, levels, names):
    rng = np.random.default_rng(0)
    codes, numbers = rng.integers(len(levels), size=200), rng.normal(size=200)
    X = pd.DataFrame(
        dict(zip(names, (numbers, pd.Categorical.from_codes(codes, levels)), strict=True))
    )
    return MODELS[library]().fit(X, numbers + 5 * (codes == 1)), X[codes == 1][:1]


def loose(row):
    floats = row.astype(float).iloc[0]
    return row.iloc[0], floats, floats.tolist(), list(row.itertuples(index=False))


@pytest.mark.parametrize("names", [["x", "shop"], [0, 1]])
@pytest.mark.parametrize("library", MODELS)
def test_numbers_are_labels(library, names):
    model, row = fitted(library, [10, 20, 30], names)
    explainer = sq.Explainer(model)
    for data in loose(row):
        assert_allclose(explainer(data).values, explainer(row).values)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_labels_that_could_be_codes_are_refused(library):
    model, row = fitted(library, [1, 2, 3], [0, 1])
    for data in loose(row):
        with pytest.raises(ValueError, match="labels or their codes"):
            sq.explain(model, data)


@pytest.mark.parametrize("label", [20.5, 2**53 + 1])
def test_catboost_refuses_floats_that_name_no_one_integer(label):
    model, _ = fitted("catboost", [10, 20, 30], ["x", "shop"])
    with pytest.raises(ValueError, match="only strings and integers"):
        sq.explain(model, [0.5, label])
