import numpy as np
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import shapquad as sq
from tests import twins
from tests.enumerated import assert_exact, assert_pickles, policies

pytest.importorskip("sksurv")
from sksurv import ensemble, linear_model, svm, tree
from sksurv.util import Surv

FRAME, SCORE = policies(80)
FRAME = FRAME.drop(columns="job")
TARGET = Surv.from_arrays(np.arange(80) % 4 > 0, 1 + np.exp(SCORE / 3))
X, BACKGROUND = FRAME[:3], FRAME[5:10]
TIMES = [0, 1.8, TARGET["time"][1], 3]
FOREST = ensemble.RandomSurvivalForest(3, max_depth=3, random_state=0)
Boosting = ensemble.GradientBoostingSurvivalAnalysis
Componentwise = ensemble.ComponentwiseGradientBoostingSurvivalAnalysis
WITH_CURVES = [
    tree.SurvivalTree(max_depth=3),
    FOREST,
    ensemble.ExtraSurvivalTrees(3, max_depth=3, random_state=0),
    Boosting(n_estimators=4),
    Boosting(n_estimators=4, dropout_rate=0.3, random_state=0),
    Componentwise(n_estimators=9),
    linear_model.CoxPHSurvivalAnalysis(),
    linear_model.CoxnetSurvivalAnalysis(n_alphas=5, fit_baseline_model=True),
    make_pipeline(StandardScaler(), FOREST),
    make_pipeline(StandardScaler(), linear_model.CoxPHSurvivalAnalysis()),
]


@pytest.mark.parametrize("model", WITH_CURVES)
def test_risks_and_curves(model):
    model = clone(model).fit(FRAME, TARGET)
    assert assert_exact(model, model.predict, X, BACKGROUND).is_additive
    for times in (TIMES, [2.0], 2.0):
        curve = sq.SurvivalCurve(model, times)
        explainer = assert_exact(curve, curve.predict, X, BACKGROUND)
        assert explainer.output_names == np.ravel(times).tolist()
    assert_pickles(explainer, X)


@pytest.mark.parametrize(
    "model",
    [
        clone(FOREST).set_params(low_memory=True),
        Boosting(n_estimators=4, loss="squared"),
        Componentwise(n_estimators=9, loss="ipcwls"),
        linear_model.IPCRidge(),
        svm.FastSurvivalSVM(random_state=0),
        svm.FastSurvivalSVM(rank_ratio=0.5, fit_intercept=True, random_state=0),
    ],
)
def test_models_without_curves(model):
    assert_exact(model.fit(FRAME, TARGET), model.predict, X, BACKGROUND, output="response")
    with pytest.raises((TypeError, ValueError), match=r"coxph|low_memory|has none"):
        sq.Explainer(sq.SurvivalCurve(model, 1.0), BACKGROUND)


def test_a_forest_with_missing_values_and_no_background():
    rows = FRAME.mask(FRAME < -1)
    curve = sq.SurvivalCurve(clone(FOREST).fit(rows, TARGET), TIMES)
    result = sq.explain(curve, rows[:9])
    expected = twins.values(twins.path_dependent_worth(curve, rows[:9]))
    np.testing.assert_allclose(result.values, expected, atol=1e-12)
    np.testing.assert_allclose(
        result.base_values + expected.sum(axis=1), curve.predict(rows[:9]), atol=1e-12
    )


def test_what_is_called_or_refused():
    kernel = svm.FastKernelSurvivalSVM(kernel="rbf", max_iter=50).fit(FRAME, TARGET)
    assert sq.explain(kernel, X, BACKGROUND).calls_model

    class Shifted(linear_model.CoxPHSurvivalAnalysis):
        def predict(self, X):
            return super().predict(X) + 1

    assert sq.explain(sq.SurvivalCurve(Shifted().fit(FRAME, TARGET), 1), X, BACKGROUND).calls_model
    with pytest.raises(ValueError, match="not fitted"):
        sq.read_model(FOREST)
    with pytest.raises(ValueError, match="times must lie from 0"):
        sq.read_model(sq.SurvivalCurve(clone(FOREST).fit(FRAME, TARGET), [1e6]))
    with pytest.raises(ValueError, match="distinct"):
        sq.SurvivalCurve(FOREST, [1, 1])
