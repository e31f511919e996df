"""Rows are copied only for a result that outlives the call."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.batches import BatchExplainer
from shapquad.data import ArrayTable

X = np.random.default_rng(0).normal(size=(30, 3))


def test_bare_values_take_no_snapshot(monkeypatch):
    model = DecisionTreeRegressor(max_depth=2).fit(X, X[:, 0] * X[:, 1])
    explainer, like_shap = sq.Explainer(model), sq.TreeExplainer(model)
    monkeypatch.setattr(ArrayTable, "snapshot", lambda _: 1 / 0)
    like_shap.shap_values(X)
    like_shap.shap_interaction_values(X)
    BatchExplainer(explainer, sq.Shapley(), (), None, 2, "both", None)(X)
    for keeps_rows in (explainer, like_shap):
        with pytest.raises(ZeroDivisionError):
            keeps_rows(X)
