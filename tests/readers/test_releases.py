"""Releases and subclasses whose predictions may differ from what we read are refused."""

import re
import sys
import tomllib
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.releases import OLDEST

ROOT = Path(__file__).parents[2]
X = np.arange(60.0).reshape(30, 2)
MODELS = {
    "catboost": (
        catboost.CatBoostRegressor,
        {"iterations": 1, "verbose": 0, "allow_writing_files": False},
    ),
    "lightgbm": (lightgbm.LGBMRegressor, {"n_estimators": 1, "verbose": -1}),
    "sklearn": (DecisionTreeRegressor, {}),
    "xgboost": (xgboost.XGBRegressor, {"n_estimators": 1}),
}


@pytest.mark.parametrize("library", MODELS)
def test_an_older_release_is_refused_by_name(library, monkeypatch):
    estimator, options = MODELS[library]
    model = estimator(**options).fit(X, X[:, 0])
    for release in (OLDEST[library], "10.0.0rc1", "10.1.dev0+g12"):
        monkeypatch.setattr(sys.modules[library], "__version__", release)
        assert sq.read_model(model).n_inputs == 2
    monkeypatch.setattr(sys.modules[library], "__version__", "1.2.7")
    with pytest.raises(ValueError, match=f"{OLDEST[library]} or newer, but 1.2.7 is installed"):
        sq.read_model(model)


@pytest.mark.parametrize("library", MODELS)
def test_a_subclass_that_replaces_predict_is_refused(library):
    estimator, options = MODELS[library]

    class Clipped(estimator):
        def predict(self, X):
            return super().predict(np.minimum(X, 50))

    with pytest.raises(sq.UnsupportedModelError, match="replaces the predict method"):
        sq.read_model(Clipped(**options).fit(X, X[:, 0]))


def test_the_manual_lists_the_declared_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = project["dependencies"] + project["optional-dependencies"]["plot"]
    declared = dict(line.split(">=") for line in required) | OLDEST
    declared["scikit-learn"] = declared.pop("sklearn")
    manual = (ROOT / "docs/models.md").read_text(encoding="utf-8").lower()
    assert dict(re.findall(r"^\| ([\w-]+) \| ([\d.]+) \|", manual, re.MULTILINE)) == declared
