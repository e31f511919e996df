import pytest

pytest.importorskip("shap_select")

import xgboost
from shap_select import shap_select

from tests.compat.clients import LABEL, SCORE, X, with_and_without


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "y", "task"),
    [(xgboost.XGBRegressor, SCORE, "regression"), (xgboost.XGBClassifier, LABEL, "binary")],
)
def test_it_selects_the_same_features(kind, y, task):
    model = kind(n_estimators=8, max_depth=4).fit(X[:80], y[:80])
    ours, theirs = with_and_without(lambda: shap_select(model, X[80:], y[80:], task=task))
    for column in ("feature name", "selected"):
        assert ours[column].tolist() == theirs[column].tolist()
    assert ours["t-value"].tolist() == pytest.approx(theirs["t-value"].tolist(), rel=1e-3)
