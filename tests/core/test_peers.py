"""Interactions beside other libraries' own, on shallow trees, where those are right."""

import numpy as np
import pytest
import xgboost
from sklearn.datasets import load_diabetes
from sklearn.ensemble import RandomForestRegressor

import shapquad as sq

X, Y = load_diabetes(return_X_y=True)
X, Y = X[:, :6].astype(np.float32).astype(np.float64), Y / 100


@pytest.mark.parametrize("n_classes", [None, 3])
def test_pairs_are_xgboosts(n_classes):
    rows = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    kind = xgboost.XGBClassifier if n_classes else xgboost.XGBRegressor
    target = np.digitize(Y, [1, 2]) if n_classes else Y
    model = kind(n_estimators=5, max_depth=5, n_jobs=1).fit(rows, target)
    theirs = model.get_booster().predict(xgboost.DMatrix(rows[:20]), pred_interactions=True)
    theirs = np.moveaxis(theirs, 1, -1) if n_classes else theirs
    ours = sq.Explainer(model).interactions(rows[:20])
    np.testing.assert_allclose(ours.to_matrix(), theirs[:, :-1, :-1], atol=1e-5)
    np.testing.assert_allclose(ours.base_values, theirs[:, -1, -1], atol=1e-5)


@pytest.mark.parametrize("background", [None, X[100:108]], ids=["path", "background"])
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [("SII", {}), ("k-SII", {"aggregate": True}), ("BII", {"index": sq.Banzhaf()})],
)
def test_interactions_are_shapiqs(name, options, order, background):
    shapiq = pytest.importorskip("shapiq", minversion="1.8")
    model = RandomForestRegressor(3, max_depth=5, random_state=0).fit(X, Y)
    game = {} if background is None else {"mode": "interventional", "reference_dataset": background}
    theirs = shapiq.TreeExplainer(model, max_order=order, index=name, **game).explain(X[0])
    ours = sq.Explainer(model, background).interactions(X[0], order, **options)
    assert np.count_nonzero(ours.values) > 3
    np.testing.assert_allclose(ours.values[0], [theirs[s] for s in ours.subsets], atol=1e-6)
