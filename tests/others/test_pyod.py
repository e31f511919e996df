import numpy as np
import pytest

import shapquad as sq
from tests.others.tree_checks import X, assert_called, assert_exact

iforest, pca = map(pytest.importorskip, ("pyod.models.iforest", "pyod.models.pca"))
ROWS = X.to_numpy()


def test_isolation_forest():
    model = iforest.IForest(n_estimators=5, max_features=0.75, random_state=0).fit(ROWS)
    usual_length = 2 * (np.log(len(ROWS) - 1) + np.euler_gamma - 1 + 1 / len(ROWS))

    def path_length(rows):
        return -usual_length * np.log2(model.decision_function(rows) - model.offset_)

    assert_exact(model, path_length, ROWS)
    assert_exact(model, model.decision_function, ROWS, output="response", is_sum=False)
    with pytest.raises(ValueError, match="missing values"):
        sq.explain(model, [[0, np.nan, 0, 0]])
    with pytest.raises(ValueError, match="not fitted"):
        sq.Explainer(iforest.IForest())


def test_other_detectors_are_called():
    model = pca.PCA().fit(ROWS)
    assert_called(model, model.decision_function, ROWS)
