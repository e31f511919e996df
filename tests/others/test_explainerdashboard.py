import pytest

pytest.importorskip("explainerdashboard")

import lightgbm
from explainerdashboard import ClassifierExplainer, RegressionExplainer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from tests.compat.clients import LABEL, SCORE, X, assert_same, with_and_without

SMALL = {"n_estimators": 4, "max_depth": 3, "random_state": 0}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "model", "y", "options"),
    [
        (RegressionExplainer, RandomForestRegressor(**SMALL), SCORE, {}),
        (ClassifierExplainer, RandomForestClassifier(**SMALL), LABEL, {}),
        (ClassifierExplainer, lightgbm.LGBMClassifier(**SMALL, verbose=-1), LABEL, {}),
        (
            ClassifierExplainer,
            lightgbm.LGBMClassifier(**SMALL, verbose=-1),
            LABEL,
            {"model_output": "logodds"},
        ),
    ],
)
def test_values_and_contributions(kind, model, y, options, tmp_path):
    model.fit(X, y)

    def work():
        explainer = kind(model, X, y, **options)
        found = [explainer.get_shap_values_df(), explainer.shap_base_value()]
        explainer.dump(path := tmp_path / "explainer.joblib")
        found.append(kind.from_file(path).get_contrib_df(X_row=X[:1])["contribution"])
        if explainer.interactions_should_work:
            found.append(explainer.shap_interaction_values())
        return found

    for pair in zip(*with_and_without(work), strict=True):
        assert_same(*pair)
