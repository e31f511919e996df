"""shap explains one of NGBoost's parameters at a time, which `model_output` picks."""

import pytest

pytest.importorskip("ngboost")

import numpy as np
import shap
from ngboost import NGBClassifier, NGBRegressor, distns

import shapquad as sq
from tests.compat.clients import LABEL, SCORE, X, assert_same, with_and_without

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, SMALL = X.to_numpy(), {"n_estimators": 4, "verbose": False, "random_state": 0}
REGRESSOR = NGBRegressor(col_sample=0.75, **SMALL).fit(ROWS, SCORE)
BINARY = NGBClassifier(**SMALL).fit(ROWS, LABEL)
CLASSES = NGBClassifier(distns.k_categorical(3), **SMALL).fit(ROWS, np.digitize(SCORE, [-2, 2]))


@pytest.mark.parametrize("data", [None, ROWS[:40]])
@pytest.mark.parametrize(
    ("model", "model_output"),
    [(REGRESSOR, "raw"), (REGRESSOR, 0), (REGRESSOR, 1), (BINARY, 0), (CLASSES, 0), (CLASSES, 1)],
)
def test_a_parameter_has_shaps_shapes_and_numbers(model, model_output, data):
    def work():
        explainer = shap.TreeExplainer(model, data, model_output=model_output)
        first = explainer.shap_values(ROWS[:9], tree_limit=2, check_additivity=False)
        return explainer.expected_value, explainer.shap_values(ROWS[:9]), first

    for pair in zip(*with_and_without(work), strict=True):
        assert_same(*pair)


def test_other_outputs():
    explainer = sq.TreeExplainer(CLASSES, ROWS, "predict_proba")
    totals = explainer.shap_values(ROWS[:9]).sum(axis=1) + explainer.expected_value
    assert_same(totals, CLASSES.predict_proba(ROWS[:9]))
    with pytest.raises(ValueError, match="from 0 to 1"):
        sq.TreeExplainer(REGRESSOR, model_output=2)
