import copy
import io
import pickle
import subprocess
import sys
from dataclasses import replace

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import shap
import xgboost
from shap import Explainer, TreeExplainer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression

import shapquad as sq
from tests.compat.clients import LABEL, SCORE, X, assert_same, only_ours, with_and_without

ROWS = X[:9]
FOREST = RandomForestRegressor(3, max_depth=3, random_state=0).fit(X, SCORE)
BOOSTER = lightgbm.LGBMClassifier(n_estimators=4, verbose=-1).fit(X, LABEL)
pytestmark = pytest.mark.filterwarnings("ignore:LightGBM binary")


@pytest.fixture(autouse=True)
def _unpatched_afterwards():
    yield
    sq.unpatch_shap()


def is_patched():
    return isinstance(TreeExplainer(FOREST), sq.TreeExplainer)


@pytest.mark.parametrize("make", [Explainer, TreeExplainer])
@pytest.mark.parametrize("model", [FOREST, BOOSTER])
@pytest.mark.parametrize("data", [None, X, X.to_numpy(), shap.maskers.Independent(X, 7)])
def test_names_imported_earlier_give_shaps_results(make, model, data):
    def work():
        explainer = make(model, data)
        assert isinstance(explainer, shap.TreeExplainer)
        return explainer(ROWS), explainer.shap_values(ROWS), explainer.expected_value

    (ours, *our_arrays), (theirs, *their_arrays) = with_and_without(work)
    for field in ("values", "base_values", "data"):
        assert_same(getattr(ours, field), getattr(theirs, field))
    for pair in zip(our_arrays, their_arrays, strict=True):
        assert_same(*pair)
    assert ours.feature_names == theirs.feature_names


def test_options_reach_us_through_explainer():
    options = {"masker": X, "model_output": "probability", "feature_names": list("wxyz"), "seed": 1}
    ours, theirs = with_and_without(lambda: Explainer(BOOSTER, **options)(ROWS.to_numpy()))
    assert_same(ours.values, theirs.values)
    assert ours.feature_names == theirs.feature_names


def test_blocks_nest_and_a_call_lasts_until_it_is_undone():
    classes = TreeExplainer, Explainer, joblib.Parallel
    before = [dict(vars(kind)) for kind in classes]
    with sq.patch_shap(n_jobs=2):
        with pytest.raises(KeyError), sq.patch_shap(n_jobs=1):  # noqa: PT012
            assert TreeExplainer(FOREST)._options["n_jobs"] == 1
            raise KeyError
        kept = TreeExplainer(FOREST)
        assert kept._options["n_jobs"] == 2
    assert not is_patched()
    assert_same(kept.shap_values(ROWS), sq.explain(FOREST, ROWS).values)
    sq.patch_shap()
    with sq.patch_shap():
        sq.patch_shap()
    assert is_patched()
    sq.unpatch_shap()
    assert [dict(vars(kind)) for kind in classes] == before


@pytest.mark.parametrize("options", [{"n_jobs": 0}, {"device": "gpu"}])
def test_bad_options_patch_nothing(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sq.patch_shap(**options)
    assert not is_patched()


def test_importing_and_explaining_load_no_shap():
    script = (
        "import sys, pickle, shapquad as sq; "
        "pickle.dumps(sq.TreeExplainer(sq.TreeEnsemble.constant(1.0))); "
        "assert not {'shap', 'joblib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_rest_stays_with_shap():
    class Subclass(TreeExplainer):
        pass

    parsed = TreeExplainer(FOREST).model
    with sq.patch_shap():
        assert type(Explainer(LinearRegression().fit(X, SCORE), X)) is shap.LinearExplainer
        assert type(Explainer(FOREST.predict, X)) is shap.ExactExplainer
        assert type(Subclass(FOREST)) is Subclass
        assert type(TreeExplainer(parsed.trees)) is TreeExplainer
        with pytest.raises(shap.utils._exceptions.InvalidMaskerError):
            TreeExplainer(FOREST, shap.maskers.Partition(X))
        with pytest.raises(shap.utils._exceptions.InvalidFeaturePerturbationError):
            TreeExplainer(FOREST, feature_perturbation="other")
        with pytest.raises(shap.utils._exceptions.InvalidModelError):
            TreeExplainer(LinearRegression().fit(X, SCORE))
        explainer = TreeExplainer(FOREST)
    rough = TreeExplainer(FOREST).shap_values(ROWS, approximate=True)
    assert_same(explainer.shap_values(ROWS, approximate=True), rough)
    assert_same(explainer(ROWS, approximate=True).values, rough)
    assert_same(explainer.model.thresholds, parsed.thresholds)


def test_a_quantized_pool_goes_to_shap():
    pool = catboost.Pool(X, SCORE)
    pool.quantize()
    model = catboost.CatBoostRegressor(3, depth=2, verbose=0, allow_writing_files=False).fit(pool)
    with sq.patch_shap():
        values = TreeExplainer(model).shap_values(pool)
    assert_same(values, TreeExplainer(model).shap_values(pool))


def test_trees_that_only_we_read():
    model = GradientBoostingClassifier(n_estimators=2).fit(X, np.digitize(SCORE, [-2, 2]))
    with only_ours():
        assert_same(Explainer(model)(ROWS).values, sq.explain(model, ROWS).values)


class Doubling(lightgbm.LGBMRegressor):
    def predict(self, X):
        return 2 * super().predict(X)


def test_shap_takes_a_refused_model_with_a_warning():
    model = Doubling(n_estimators=2, verbose=-1).fit(X, SCORE)
    with sq.patch_shap(), pytest.warns(UserWarning, match="may be wrong.*replaces the predict"):
        assert type(Explainer(model)) is TreeExplainer


@pytest.mark.parametrize("data", [None, X])
def test_a_failed_guard_raises(data, monkeypatch):
    misread = replace(sq.read_model(FOREST), own_output=lambda table: [99] * table.n_rows)
    monkeypatch.setattr("shapquad.compat.trees.read_model", lambda model: misread)
    with sq.patch_shap(), pytest.raises(sq.AdditivityError):
        Explainer(FOREST, data)(ROWS)


def test_a_bad_background_raises():
    with sq.patch_shap(), pytest.raises(ValueError, match="'d'"):
        TreeExplainer(FOREST, X.drop(columns="d"))


@pytest.mark.parametrize("levels", [["x", "y", "z"], [2, 0, 1], [1, 2, 3], [10, 20, 30]])
@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMRegressor(n_estimators=4, min_data_per_group=5, verbose=-1),
        xgboost.XGBRegressor(n_estimators=4, max_depth=3, enable_categorical=True),
    ],
)
def test_a_masker_of_categories_stands_for_its_frame(model, levels):
    frame = X.assign(c=pd.Categorical.from_codes(np.digitize(X["c"], [-1, 1]), levels))
    model.fit(frame, SCORE)
    with only_ours():
        found = Explainer(model, frame[:50])(frame[:9])
    assert_same(found.values, sq.explain(model, frame[:9], frame[:50]).values)
    assert found.data[:, 2].tolist() == frame["c"][:9].tolist()


def test_a_sparse_background():
    rows = scipy.sparse.csr_matrix(X[:50])
    with only_ours():
        values = Explainer(FOREST, rows).shap_values(ROWS)
    assert_same(values, sq.explain(FOREST, ROWS, X[:50]).values)


def test_joblibs_workers_are_patched_for_as_long():
    def kind():
        return joblib.Parallel(2)([joblib.delayed(shap.Explainer)(FOREST)])[0]

    with sq.patch_shap():
        assert isinstance(kind(), sq.TreeExplainer)
        assert joblib.Parallel(1)(joblib.delayed(dict)(function=i) for i in (1,)) == [
            {"function": 1}
        ]
    assert type(kind()) is TreeExplainer


def saved_and_loaded(explainer, load=Explainer.load):
    explainer.save(stream := io.BytesIO())
    return load(io.BytesIO(stream.getvalue()))


@pytest.mark.parametrize("make", [Explainer, sq.TreeExplainer])
@pytest.mark.parametrize(
    "again",
    [
        saved_and_loaded,
        lambda explainer: saved_and_loaded(explainer, TreeExplainer.load),
        lambda explainer: saved_and_loaded(explainer, sq.TreeExplainer.load),
        lambda explainer: pickle.loads(pickle.dumps(explainer)),
        copy.deepcopy,
    ],
)
def test_explainers_can_be_stored_and_outlive_the_patch(make, again):
    with sq.patch_shap():
        explainer = make(BOOSTER, X, model_output="log_loss")
    loaded = again(explainer)
    assert type(loaded) is type(explainer)
    assert isinstance(loaded, TreeExplainer)
    assert_same(loaded(ROWS, LABEL[:9]).values, explainer(ROWS, LABEL[:9]).values)
    assert loaded.expected_value(1) == explainer.expected_value(1)


@pytest.mark.parametrize("saver", [False, pickle.dump])
def test_the_model_can_be_saved_apart(saver):
    explainer = sq.TreeExplainer(FOREST)
    explainer.save(stream := io.BytesIO(), model_saver=saver)
    loader = pickle.load if saver else lambda _: FOREST
    loaded = Explainer.load(io.BytesIO(stream.getvalue()), model_loader=loader)
    assert_same(loaded.model.original_model.predict(ROWS), loaded.model.predict(ROWS))
    assert explainer.model.original_model is FOREST
    if saver:
        with pytest.raises(ValueError, match="model_loader"):
            Explainer.load(io.BytesIO(stream.getvalue()))


def test_supports_model_with_masker():
    supports = sq.TreeExplainer.supports_model_with_masker
    assert all(supports(FOREST, data) for data in (None, X, shap.maskers.Independent(X)))
    assert not supports(FOREST, shap.maskers.Partition(X))
    others = LinearRegression().fit(X, SCORE), RandomForestRegressor(), len, "no such file", None
    assert not any(supports(model, None) for model in others)


def test_the_device_reaches_the_explainer(monkeypatch):
    with pytest.raises(ValueError, match="device must be"):
        sq.TreeExplainer(FOREST, device="gpu")
    monkeypatch.setattr("shapquad.explainer.require_cuda", lambda: 1 / 0)
    with sq.patch_shap(device="cuda"), pytest.raises(ZeroDivisionError):
        Explainer(FOREST)


def test_a_masker_given_to_explain_is_refused_with_the_way_out():
    rows = np.eye(3)
    with pytest.raises(TypeError, match="Pass the background rows themselves"):
        sq.explain(lambda X: X.sum(axis=1), rows, shap.maskers.Independent(rows))
