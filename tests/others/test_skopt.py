import pytest
from sklearn.ensemble import GradientBoostingRegressor

import shapquad as sq
from tests.others.tree_checks import X, Y, assert_called, assert_exact

learning = pytest.importorskip("skopt.learning")
SMALL = {"n_estimators": 4, "max_depth": 3, "criterion": "squared_error", "max_features": 1.0}


@pytest.mark.parametrize("kind", ["RandomForestRegressor", "ExtraTreesRegressor"])
def test_forests(kind):
    model = getattr(learning, kind)(random_state=0, **SMALL)
    with pytest.raises(ValueError, match="not fitted"):
        sq.Explainer(model)
    assert_exact(model.fit(X, Y), model.predict)


def test_boosted_quantiles():
    base = GradientBoostingRegressor(loss="quantile", n_estimators=4)
    model = learning.GradientBoostingQuantileRegressor(base_estimator=base, random_state=0)
    assert_exact(model.fit(X, Y), model.predict)
    with pytest.raises(sq.UnsupportedModelError, match="regressors_"):
        sq.Explainer(model.set_params(quantiles=[0.1]).fit(X, Y))


def test_what_changes_the_prediction_is_called():
    class Doubled(learning.RandomForestRegressor):
        def predict(self, rows):
            return 2 * super().predict(rows)

    rows = X.to_numpy()
    process = learning.GaussianProcessRegressor(optimizer=None, noise=0.1)
    for model in Doubled(random_state=0, **SMALL), process:
        assert_called(model.fit(rows[:50], Y[:50]), model.predict, rows)
