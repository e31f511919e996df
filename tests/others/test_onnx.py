import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import shapquad as sq
from tests import twins
from tests.cli.loans import explained
from tests.enumerated import assert_exact, assert_pickles, policies

pytest.importorskip("onnx")
import onnx
import onnxmltools
import onnxruntime
from onnx import helper, numpy_helper
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx

pytestmark = pytest.mark.filterwarnings("ignore")
FRAME, SCORE = policies(200)
ROWS = FRAME.assign(job=FRAME.job.map("pqrs".index)).to_numpy(np.float32)
BIT, THREE = (SCORE > 0) * 1, np.digitize(SCORE, [-1, 1])
SMALL = {"n_estimators": 3, "max_depth": 3, "random_state": 0}


def runner(model, kept=slice(None)):
    """ONNX Runtime's last output."""
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def predict(rows):
        names = [own.name for own in session.get_inputs()]
        tensors = {names[0]: rows} if len(names) == 1 else {n: rows[[n]].to_numpy() for n in names}
        output = pd.DataFrame(session.run(None, tensors)[-1]).to_numpy()
        return output[:, -1] if output.shape[1] <= 2 else output[:, kept]

    return predict


def check(model, rows=ROWS, output="response"):
    return assert_exact(model, runner(model), rows[:3], rows[5:11], atol=1e-5, output=output)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (ensemble.RandomForestRegressor(**SMALL), SCORE),
        (ensemble.RandomForestRegressor(**SMALL), ROWS[:, :3]),
        (ensemble.RandomForestClassifier(**SMALL), np.array(["no", "yes"])[BIT]),
        (ensemble.RandomForestClassifier(**SMALL), THREE),
        (ensemble.GradientBoostingRegressor(**SMALL), SCORE),
        (ensemble.GradientBoostingClassifier(**SMALL), BIT),
        (ensemble.GradientBoostingClassifier(**SMALL), THREE),
        (ensemble.HistGradientBoostingClassifier(max_iter=3), BIT),
        (
            make_pipeline(preprocessing.StandardScaler(), ensemble.ExtraTreesRegressor(**SMALL)),
            SCORE,
        ),
        (make_pipeline(preprocessing.MinMaxScaler(), linear_model.Ridge()), SCORE),
        (make_pipeline(preprocessing.Normalizer(), linear_model.Ridge()), SCORE),
        (linear_model.LogisticRegression(), BIT),
        (linear_model.LogisticRegression(), THREE),
        (linear_model.SGDClassifier(loss="log_loss", alpha=0.1, random_state=0), BIT),
        (linear_model.PoissonRegressor(), abs(SCORE)),
    ],
)
def test_scikit_learn(model, target):
    check(to_onnx(model.fit(ROWS, target), ROWS[:1]))


@pytest.mark.parametrize("target", [BIT, THREE])
def test_doubles_and_scores(target):
    rows = ROWS.astype(np.float64)
    model = make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    check(to_onnx(model.fit(rows, target), rows[:1], options={"zipmap": False}), rows)
    check(to_onnx(svm.LinearSVC().fit(ROWS, target), ROWS[:1]), output="raw")


@pytest.mark.parametrize("target", [SCORE, BIT, THREE])
def test_boosters_with_missing_values_and_categories(target):
    rows, kind = (
        np.where(ROWS < -0.6, np.nan, ROWS),
        "Regressor" if target is SCORE else "Classifier",
    )
    types = [("x", FloatTensorType([None, 4]))]
    light = getattr(lightgbm, f"LGBM{kind}")(
        **SMALL, verbose=-1, n_jobs=1, min_data_per_group=5, max_cat_to_onehot=1, cat_smooth=1
    )
    light.fit(rows, target, categorical_feature=[3])
    check(onnxmltools.convert_lightgbm(light, initial_types=types), rows)
    extreme = getattr(xgboost, f"XGB{kind}")(**SMALL, n_jobs=1).fit(rows, target)
    check(converted := onnxmltools.convert_xgboost(extreme, initial_types=types), rows)
    expected = sq.explain(extreme, rows[:3], rows[5:11]).values
    np.testing.assert_allclose(
        sq.explain(converted, rows[:3], rows[5:11]).values, expected, atol=1e-5
    )


def test_sets_of_categories_written_as_chains_of_equalities():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.integers(0, 30, 1000), rng.normal(size=1000)]).astype(np.float32)
    model = lightgbm.LGBMRegressor(n_estimators=3, min_data_per_group=5, verbose=-1, n_jobs=1)
    model.fit(rows, np.sin(7 * rows[:, 0]) + rows[:, 1], categorical_feature=[0])
    types = [("x", FloatTensorType([None, 2]))]
    rows[1, 0], rows[2, 0] = rows[0, 0] + 0.5, np.nan
    form = check(onnxmltools.convert_lightgbm(model, initial_types=types), rows).reading.form
    assert len(form.left) == len(sq.read_model(model).form.left)


@pytest.mark.parametrize("final", [linear_model.Ridge(), ensemble.RandomForestRegressor(**SMALL)])
def test_named_columns_with_labels(final):
    frame = FRAME.astype(dict.fromkeys(["a", "b", "size"], np.float32) | {"job": object})
    frame.loc[1::4, "a"] = np.nan
    steps = make_column_transformer(
        (SimpleImputer(), ["b", "a"]),
        (preprocessing.OneHotEncoder(sparse_output=False), ["job"]),
        remainder="passthrough",
    )
    explainer = check(to_onnx(make_pipeline(steps, final).fit(frame, SCORE), frame[:1]), frame)
    assert explainer.input_names == list(frame)
    assert_pickles(explainer, frame[:3])
    with pytest.raises(ValueError, match="only text in column 'job'"):
        explainer(frame[:3].assign(job=1))


def tree_ensemble(mode, is_nan_true, aggregate=0, second=1):
    """Two trees that share their leaves."""
    sets = {"membership_values": numpy_helper.from_array(np.array([0, 1.5, np.nan] * 2))}
    node = helper.make_node(
        "TreeEnsemble",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        aggregate_function=aggregate,
        tree_roots=[0, 2],
        nodes_modes=numpy_helper.from_array(np.array([mode, mode, 0], np.uint8)),
        nodes_featureids=[0, 1, 1],
        nodes_splits=numpy_helper.from_array(np.array([1.5, 0.0, 1.0])),
        nodes_missing_value_tracks_true=[is_nan_true] * 3,
        nodes_truenodeids=[second, 0, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 0],
        nodes_falseleafs=[1, 1, 1],
        leaf_targetids=[0] * 4,
        leaf_weights=numpy_helper.from_array(np.array([1.0, 3.0, 9.0, 27.0])),
        **(sets if mode == 6 else {}),
    )
    x, y = (helper.make_tensor_value_info(n, 11, [None, w]) for n, w in (("x", 2), ("y", 1)))
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    graph = helper.make_graph([node], "trees", [x], [y])
    return helper.make_model(graph, opset_imports=versions, ir_version=10)


@pytest.mark.parametrize("is_nan_true", [0, 1])
@pytest.mark.parametrize("mode", range(7))
def test_every_mode_of_the_newer_operator(mode, is_nan_true):
    rows = np.stack(np.meshgrid(*[[-1, 0, 1, 1.5, 2, np.nan]] * 2), axis=-1).reshape(-1, 2)
    model = tree_ensemble(mode, is_nan_true)
    assert_exact(model, runner(model), rows, rows[::5])


def test_what_is_called_or_refused(tmp_path):
    network = to_onnx(MLPClassifier(3, max_iter=5, random_state=0).fit(ROWS, BIT), ROWS[:1])
    onnx.save(network, path := tmp_path / "network.onnx")
    with pytest.raises(sq.UnsupportedModelError, match=r"Relu.*pass a background"):
        sq.Explainer(path)
    worth = twins.interventional_worth(runner(network), ROWS[:3], ROWS[5:11])
    for model in (network, path):
        result = sq.explain(model, ROWS[:3], ROWS[5:11])
        assert result.calls_model
        np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-6)
    assert sq.explain(tree_ensemble(0, 0, aggregate=3), ROWS[:3, :2], ROWS[5:9, :2]).calls_model
    with pytest.raises(ValueError, match="needs a background"):
        sq.Explainer(tree_ensemble(0, 0))
    with pytest.raises(ValueError, match="cycle"):
        sq.read_model(tree_ensemble(0, 0, second=0))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="corrupt"):
        sq.read_model(path)


def test_without_the_runtime(monkeypatch):
    model = make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    converted = to_onnx(model.fit(ROWS, THREE), ROWS[:1])
    monkeypatch.setattr("shapquad.readers.onnx.graph.find_spec", lambda name: None)
    check(converted)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(ROWS[:9], columns=list(FRAME)).to_csv("rows.csv", index=False)
    for model in (ensemble.RandomForestRegressor(**SMALL), svm.SVR()):
        onnx.save(to_onnx(model.fit(ROWS, SCORE), ROWS[:1]), "model.onnx")
        found = explained("model.onnx", "rows.csv", "--background", "rows.csv")
        expected = sq.explain("model.onnx", ROWS[:9], ROWS[:9]).values
        np.testing.assert_allclose(found.iloc[:, :4], expected, atol=1e-6)


def test_the_drop_in_counts_its_data_as_the_covers():
    forest = ensemble.RandomForestRegressor(bootstrap=False, **SMALL).fit(ROWS, BIT)
    explainer = sq.TreeExplainer(to_onnx(forest, ROWS[:1]), ROWS, "raw", "tree_path_dependent")
    expected = sq.explain(forest, ROWS[:5]).values
    np.testing.assert_allclose(explainer.shap_values(ROWS[:5]), expected, atol=1e-6)
