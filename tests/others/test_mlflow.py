import os

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # before it is imported
mlflow = pytest.importorskip("mlflow")

import lightgbm  # noqa: E402
import shap  # noqa: E402

import shapquad as sq  # noqa: E402
from tests.compat.clients import SCORE, X, assert_same, only_ours  # noqa: E402


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [shap.Explainer, sq.TreeExplainer])
def test_an_explainer_is_saved_and_loaded(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "true")  # to load our own pickle
    model, path = lightgbm.LGBMRegressor(n_estimators=4, verbose=-1).fit(X, SCORE), "saved"
    expected = shap.Explainer(model, X[:50])(X[:9]).values
    with only_ours():
        explainer = make(model, X[:50])
        assert_same(explainer(X[:9]).values, expected)
        mlflow.shap.save_explainer(explainer, path, pip_requirements=["shap", "shapquad"])
    loaded = mlflow.shap.load_explainer(path)
    assert isinstance(loaded, sq.TreeExplainer)
    assert_same(loaded(X[:9]).values, expected)
    assert_same(mlflow.pyfunc.load_model(path).predict(X[:9]), expected)
