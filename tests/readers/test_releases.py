"""Releases and subclasses whose predictions may differ from what we read are refused."""

import json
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
from shapquad.releases import NEWEST_TESTED, OLDEST, newer_release_blamed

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


def fitted(library):
    estimator, options = MODELS[library]
    return estimator(**options).fit(X, X[:, 0])


def newer(library, release):
    return re.escape(f"{library} {release}, which is newer than {NEWEST_TESTED[library]},")


# For each library, the method that exports a model, and a text in the export to spoil.
EXPORTS = [
    ("xgboost", xgboost.Booster, "save_raw", b"left_children", b"west_children"),
    ("lightgbm", lightgbm.Booster, "model_to_string", "leaf_value", "twig_value"),
    ("catboost", catboost.CatBoost, "_serialize_model", b"Model_v1", b"Model_v2"),
]


@pytest.mark.parametrize(("library", "owner", "method", "old", "new"), EXPORTS)
def test_a_strange_export_is_corrupt_only_if_its_release_was_tested(
    library, owner, method, old, new, monkeypatch
):
    model, export = fitted(library), getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *a, **k: export(*a, **k).replace(old, new))
    monkeypatch.setattr(sys.modules[library], "__version__", f"{NEWEST_TESTED[library]}.1")
    with pytest.raises(ValueError, match="corrupt"):
        sq.read_model(model)
    monkeypatch.setattr(sys.modules[library], "__version__", "9.1.0")
    with pytest.raises(sq.UnsupportedModelError, match=newer(library, "9.1.0")) as refusal:
        sq.read_model(model)
    assert "corrupt" not in str(refusal.value)


# For each format: the release as it is stored, a later one, and that one's name.
STAMPS = {
    "xgboost.json": (rb'"version":\[\d+,\d+,\d+]', b'"version":[9,1,0]', "9.1.0"),
    "xgboost.ubj": (rb"(?s)i.i.i.}\Z", b"i\x09i\x01i\x00}", "9.1.0"),
    "lightgbm.txt": (rb"version=v4", b"version=v9", "9"),
    "catboost.cbm": (rb"tags/v\d\.\d+\.\d+", None, "9"),
    "catboost.json": (rb"tags\\?/v\d\.\d+\.\d+", None, "9"),
}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("xgboost.json", b"left_children", b"west_children"),
        ("xgboost.json", b"reg:squarederror", b"reg:novel"),
        ("xgboost.json", b'"gbtree"', b'"novel"'),
        ("xgboost.json", b'"learner"', b'"novel"'),
        ("xgboost.ubj", b"[$d", b"[$h"),
        ("lightgbm.txt", b"leaf_value", b"twig_value"),
        ("lightgbm.txt", b"=regression", b"=novel"),
        ("catboost.cbm", b"Model_v1", b"Model_v2"),
        ("catboost.json", b"leaf_values", b"twig_values"),
    ],
)
def test_a_file_from_a_newer_release_is_read_or_says_so(name, old, new, tmp_path):
    (library, kind), path = name.split("."), tmp_path / name
    model = fitted(library)
    saver = model.booster_ if library == "lightgbm" else model
    saver.save_model(str(path), **({"format": kind} if library == "catboost" else {}))
    stored, later, release = STAMPS[name]
    # CatBoost's binary format stores lengths, so only its major number is replaced.
    content, count = re.subn(
        stored, lambda found: later or found[0].replace(b"v1", b"v9"), path.read_bytes()
    )
    assert count == 1
    path.write_bytes(content)
    np.testing.assert_allclose(sq.explain(path, X).outputs, model.predict(X), rtol=1e-6)
    path.write_bytes(content.replace(old, new))
    with pytest.raises(sq.UnsupportedModelError, match=f"{library} {release}.*which is newer than"):
        sq.read_model(path)


def test_a_file_that_the_installed_xgboost_is_too_old_for(tmp_path, monkeypatch):
    document = json.loads(fitted("xgboost").get_booster().save_raw("json"))
    document["version"] = [3, 5, 0]
    del document["learner"]["gradient_booster"]["model"]["trees"][0]["base_weights"]
    (tmp_path / "model.json").write_text(json.dumps(document))
    monkeypatch.setattr(xgboost, "__version__", "3.2.0")
    with pytest.raises(ValueError, match=r"xgboost 3.5.0, and the installed 3.2.0.*Upgrade xgb"):
        sq.read_model(tmp_path / "model.json")


def test_a_moved_attribute_is_blamed_only_on_an_untested_release(monkeypatch):
    @newer_release_blamed("sklearn")
    def read(model):
        return sq.read_model(model), model.moved_

    monkeypatch.setattr(sys.modules["sklearn"], "__version__", NEWEST_TESTED["sklearn"])
    with pytest.raises(AttributeError):
        read(fitted("sklearn"))
    model = fitted("sklearn")
    monkeypatch.setattr(sys.modules["sklearn"], "__version__", "9.1")
    with pytest.raises(sq.UnsupportedModelError, match=r"scikit-learn 9.1, .* newer.*moved_"):
        read(model)
    with pytest.raises(ValueError, match=r"^This DecisionTreeRegressor is not fitted"):
        read(DecisionTreeRegressor())


def test_the_manual_lists_the_declared_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = project["dependencies"] + project["optional-dependencies"]["plot"]
    declared = dict(line.split(">=") for line in required) | OLDEST
    declared["scikit-learn"] = declared.pop("sklearn")
    manual = (ROOT / "docs/models.md").read_text(encoding="utf-8").lower()
    assert dict(re.findall(r"^\| ([\w-]+) \| ([\d.]+) \|", manual, re.MULTILINE)) == declared
