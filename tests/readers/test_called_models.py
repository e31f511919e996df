"""Models that have no reader are called, and must match enumeration over their own methods."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xgboost
from sklearn import ensemble, linear_model, multiclass, multioutput, svm
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import shapquad as sq
from tests import twins

pytestmark = pytest.mark.filterwarnings("ignore")

WIDE = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 8)), columns=list("abcdefgh"))
TRAIN = WIDE[["a", "b", "c"]]
REAL = (TRAIN["a"] * TRAIN["b"] + TRAIN["c"]).to_numpy()
BIT, THREE = (REAL > 0) * 1, np.digitize(REAL, [-0.5, 0.5])
WORDS = np.array(["no", "yes"])[BIT]
X, BACKGROUND = TRAIN[:3], TRAIN[-6:]
JOBS = TRAIN.assign(c=pd.Categorical(np.where(BIT, "chef", "nurse")))


def expected(function, rows=X, background=BACKGROUND):
    values = twins.values(twins.interventional_worth(function, rows, background))
    assert abs(values).max() > 0
    return values


def check(model, function, rows=X, background=BACKGROUND, **options):
    result = sq.explain(model, rows, background, **options)
    np.testing.assert_allclose(result.values, expected(function, rows, background), atol=1e-6)
    assert (result.method, result.calls_model, result.exact) == ("enumeration", True, True)
    return result


def positive(model):
    return lambda rows: model.predict_proba(rows)[:, 1]


def formula(rows):
    return rows["a"] * rows["b"] + np.sin(rows["c"])


def by_job(rows):
    assert isinstance(rows, pd.DataFrame)
    return rows["a"] * rows["c"].cat.codes + rows["b"]


@pytest.mark.parametrize("train", [TRAIN, WIDE, TRAIN[["c"]], TRAIN.to_numpy()])
def test_a_classifier_gives_its_positive_class(train):
    model = MLPClassifier(4, max_iter=20, random_state=0).fit(train, WORDS)
    result = check(model, positive(model), train[:2], train[-4:])
    assert (result.scale, result.output_names) == ("probability", ["yes"])
    np.testing.assert_allclose(result.select(outputs="no").values, -result.values)
    assert "By enumerating coalitions, with calls to the model" in repr(result[:1])
    assert check(model.predict_proba, positive(model), train[:2], train[-4:]).classes == (
        "no",
        "yes",
    )


def test_scales_offsets_groups_and_pairs():
    model = KNeighborsClassifier().fit(TRAIN, THREE + 1)
    result = check(model, model.predict_proba, output="response")
    assert result.output_names == [1, 2, 3]
    assert result.dependencies == {"KNeighborsClassifier.predict_proba": ("a", "b", "c")}
    model = MLPClassifier(4, max_iter=20, random_state=0).fit(TRAIN, WORDS)
    check(model, lambda rows: -np.log(positive(model)(rows)), output="log_loss", y=["yes"] * 3)
    model = KNeighborsRegressor().fit(TRAIN, REAL)
    shifted = check(model, model.predict, offset=[1.0, 2.0, 3.0])
    np.testing.assert_allclose(shifted.outputs, model.predict(X) + np.arange(1, 4))
    grouped = sq.explain(formula, X, BACKGROUND, groups={"ab": ["a", "b"]})
    np.testing.assert_allclose(grouped.values[:, 0], expected(formula)[:, :2].sum(axis=1))
    pairs = sq.Explainer(formula, BACKGROUND).interactions(X)
    np.testing.assert_allclose(pairs.to_matrix().sum(axis=1), expected(formula), atol=1e-12)
    assert "calls to the model" in repr(pairs.strongest())
    assert (shifted + check(formula, formula)).dependencies.keys() == {
        "KNeighborsRegressor.predict",
        "formula",
    }


def test_a_wide_function_is_sampled():
    rows = np.random.default_rng(0).normal(size=(5, 40))
    result = sq.explain(lambda z: z.sum(axis=1) + z[:, 0] * z[:, 1], rows[:1], rows[1:])
    assert (result.method, result.calls_model) == ("sampling", True)
    np.testing.assert_allclose(result.values[0, 2:], (rows[0] - rows[1:].mean(0))[2:], atol=0.2)


def tree():
    return DecisionTreeClassifier(max_depth=3, random_state=0)


KNN, SIGMOID = KNeighborsClassifier(), svm.SVC(kernel="sigmoid")
WITH_MEMBERS = [
    (make_pipeline(StandardScaler(), KNN), WORDS, "predict_proba"),
    (make_pipeline(PCA(2), KNN), WORDS, "predict_proba"),
    (
        TransformedTargetRegressor(KNeighborsRegressor(), func=np.log, inverse_func=np.exp),
        np.exp(REAL),
        "predict",
    ),
    (CalibratedClassifierCV(KNN, cv=2), THREE, "predict_proba"),
    (CalibratedClassifierCV(SIGMOID, cv=2), WORDS, "predict_proba"),
    (ensemble.VotingClassifier([("t", tree()), ("k", KNN)], voting="soft"), WORDS, "predict_proba"),
    (
        ensemble.StackingClassifier([("t", tree()), ("p", SIGMOID)], KNN, cv=2),
        THREE,
        "predict_proba",
    ),
    (ensemble.BaggingClassifier(KNN, 2, max_features=2, random_state=0), THREE, "predict_proba"),
    (ensemble.BaggingClassifier(SIGMOID, 2, random_state=0), THREE, "predict_proba"),
    (multiclass.OneVsRestClassifier(KNN), THREE, "predict_proba"),
    (multioutput.MultiOutputRegressor(KNeighborsRegressor()), np.c_[REAL, BIT], "predict"),
]


@pytest.mark.parametrize(("model", "target", "method"), WITH_MEMBERS)
def test_only_the_unreadable_member_is_called(model, target, method):
    model.fit(TRAIN, target)
    function = positive(model) if target is WORDS else getattr(model, method)
    result = check(model, function, output="response")
    assert all(name.startswith(("KNeighbors", "SVC")) for name in result.dependencies)


class Unrecorded(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.is_fitted_ = True
        return self

    def predict(self, X):
        return np.asarray(X)[:, 0] * np.asarray(X)[:, 1]


def test_the_parent_is_called_if_a_members_inputs_are_unknown():
    model = ensemble.BaggingRegressor(Unrecorded(), 2, max_features=2, random_state=0)
    result = check(model.fit(TRAIN, REAL), model.predict)
    assert list(result.dependencies) == ["BaggingRegressor.predict"]
    model = make_pipeline(StandardScaler(), Unrecorded()).fit(TRAIN, REAL)
    check(model, model.predict)


def test_a_function_in_a_composite():
    readable = DecisionTreeRegressor(max_depth=3).fit(TRAIN[["c", "a"]], REAL)
    model = sq.Composite(np.multiply, readable, formula)
    np.testing.assert_allclose(model.predict(X), readable.predict(X[["c", "a"]]) * formula(X))
    assert list(check(model, model.predict).dependencies) == ["formula"]


def test_rows_come_as_the_model_expects_them():
    wanted = expected(by_job, JOBS[:3], JOBS[-6:])
    for rows in (JOBS[:3], JOBS[:3].astype({"c": str}), pl.from_pandas(JOBS[:3])):
        np.testing.assert_allclose(sq.explain(by_job, rows, JOBS[-6:]).values, wanted, atol=1e-12)
    model = KNeighborsRegressor().fit(TRAIN, REAL)
    wanted = expected(model.predict)
    for convert in (pl.from_pandas, pd.DataFrame.to_numpy, lambda rows: rows.assign(id=1)):
        result = sq.explain(model, convert(X), convert(BACKGROUND))
        np.testing.assert_allclose(result.values, wanted, atol=1e-12)
    for unreadable, function in ((model, model.predict), (formula, formula)):
        result = sq.explain(unreadable, X[["c", "b", "a"]], BACKGROUND)
        np.testing.assert_allclose(result.values[:, ::-1], expected(function), atol=1e-12)
    sparse = scipy.sparse.csr_matrix(TRAIN)
    result = sq.explain(lambda rows: rows * np.ones(3), sparse[:3], sparse[-6:])
    np.testing.assert_allclose(result.values, X - BACKGROUND.mean(), atol=1e-12)


class Reordering(RegressorMixin, BaseEstimator):
    """Like an AutoML wrapper, it records the columns that it hands on, in their new order."""

    def fit(self, X, y):
        self.inner_ = KNeighborsRegressor().fit(X.iloc[:, ::-1], y)
        self.feature_names_in_, self.n_features_in_ = self.inner_.feature_names_in_, X.shape[1]
        return self

    def predict(self, X):
        return self.inner_.predict(X[self.feature_names_in_])


@pytest.mark.parametrize("members", [None, ("own", "tree"), ("tree", "own")])
def test_a_wrapper_that_reorders_its_columns(members):
    known = {"own": Reordering(), "tree": DecisionTreeRegressor(max_depth=3)}
    model = ensemble.VotingRegressor([(m, known[m]) for m in members]) if members else known["own"]
    check(model.fit(TRAIN, REAL), model.predict)


def test_boosters_with_options_that_are_not_read():
    spaced = JOBS.rename(columns={"a": "a b"})
    model = lightgbm.LGBMRegressor(
        pred_early_stop=True, n_estimators=3, min_child_samples=5, verbose=-1
    )
    check(model.fit(spaced, REAL), model.predict, spaced[:3], spaced[-6:])
    settings = {"booster": "gblinear", "objective": "binary:logistic"}
    booster = xgboost.train(settings, xgboost.DMatrix(TRAIN, BIT), 3)
    assert check(booster, lambda rows: booster.predict(xgboost.DMatrix(rows))).is_classifier


def test_an_explainer_keeps_its_model_and_pickles():
    model = KNeighborsRegressor().fit(TRAIN, REAL)
    wanted, kept = expected(model.predict), sq.Explainer(model, BACKGROUND)
    closure = sq.Explainer(lambda rows: model.predict(rows), BACKGROUND)
    model.fit(TRAIN, -REAL)
    for explainer in (kept, pickle.loads(pickle.dumps(kept))):
        np.testing.assert_allclose(explainer(X).values, wanted, atol=1e-12)
    with pytest.raises(ValueError, match="no longer returns"):
        closure(X)


def test_one_thread_calls_at_a_time_and_may_write_to_its_rows():
    busy, rows = threading.Lock(), WIDE.to_numpy(copy=True)

    def function(z):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.001)  # lets another thread in, if it can
        z *= 2
        busy.release()
        return z.prod(axis=1)

    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(lambda at: sq.explain(function, rows[at:][:4], rows[-3:], n_jobs=2), range(3))
        )
    np.testing.assert_array_equal(rows, WIDE)


class Labeller:
    def predict(self, X):
        return (X["a"] > 0).to_numpy(int)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda rows: rows["a"] * np.nan, "NaN or infinity"),
        (lambda rows: np.where(rows["a"] == X["a"][0], np.inf, 1.0), "NaN or infinity"),
        (lambda rows: np.where(rows["a"] > 0, "yes", "no"), "must return numbers"),
        (lambda rows: 1.0, "must return shape"),
        (lambda rows: np.ones((len(rows), 2, 2)), "must return shape"),
        (lambda rows: rows["a"] - rows["a"].mean(), "depends on the other rows"),
        (lambda rows: rows["z"], "fails on the background rows: KeyError"),
        (Labeller(), "may be labels"),
        (tree().fit(TRAIN, BIT).predict, "returns labels"),
        (KMeans(2, random_state=0).fit(TRAIN), r"sq.explain\(function, X, background\)"),
        (KNeighborsRegressor(), "not fitted"),
        (KNeighborsRegressor, "no reader"),
    ],
)
def test_faults_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        sq.explain(model, X, BACKGROUND)


def test_a_failed_guard_is_no_reason_to_call():
    model = linear_model.Ridge().fit(TRAIN, REAL)

    class Wrapper:
        predict = model.predict

    def read(wrapper):
        own = sq.read_model(model)
        return sq.Reading(form=own.form, inputs=own.inputs, own_output=lambda t: np.ones(t.n_rows))

    sq.register_reader(Wrapper, read)
    with pytest.raises(sq.AdditivityError):
        sq.explain(Wrapper(), X, BACKGROUND)


def test_interfaces_that_need_a_reading_refuse():
    model = KNeighborsRegressor().fit(TRAIN, REAL)
    for call in (sq.read_model, sq.Explainer, lambda m: sq.TreeExplainer(m, BACKGROUND)):
        with pytest.raises(sq.UnsupportedModelError, match="pass a background"):
            call(model)
    with pytest.raises(sq.UnsupportedModelError):
        sq.audit(model, X[:1])


def test_reasons_and_the_report_show_labels(tmp_path):
    explainer = sq.Explainer(by_job, JOBS[-6:])
    assert explainer(JOBS[:3]).reasons(3).isin(["c = chef", "c = nurse"]).any(axis=1).all()
    page = sq.report(explainer, JOBS[:8], tmp_path / "report.html").read_text()
    assert "with calls to the model" in page
    assert "by_job from" in page


def test_an_offset_is_not_added_to_a_called_probability():
    rows = np.random.default_rng(0).normal(size=(20, 3))
    model = KNeighborsClassifier().fit(rows, rows[:, 0] > 0)
    with pytest.raises(ValueError, match="offset belongs to the margin"):
        sq.explain(model, rows[:2], rows, offset=1.0)


def test_rows_and_background_in_different_orders():
    other = BACKGROUND[["c", "a", "b"]]
    named = KNeighborsRegressor().fit(TRAIN, REAL)
    for function in (
        lambda rows: rows["a"] * rows["b"] + rows["c"],
        lambda rows: rows.to_numpy().prod(axis=1),
    ):
        np.testing.assert_allclose(sq.explain(function, X, other).values, expected(function))
    result = sq.explain(lambda rows: named.predict(rows), X[["c", "a", "b"]], BACKGROUND)
    np.testing.assert_allclose(result.values[:, [1, 2, 0]], expected(named.predict), atol=1e-12)

    def by_position(rows):
        return np.asarray(rows) @ [1.0, 2, 3]

    check(by_position, by_position)
    with pytest.raises(ValueError, match="columns go by position"):
        sq.explain(by_position, X, other)


@pytest.mark.parametrize("last", ["a", np.nan])
@pytest.mark.parametrize("explain", [sq.explain, sq.estimate])
def test_none_is_another_cell_than_nan(explain, last):
    """scikit-learn's encoders take them for two labels."""

    def predict(rows):
        return np.array([label is None for label in rows["label"]]) * rows["size"].to_numpy()

    labels = pd.Series([None, np.nan, np.nan, last], dtype=object)
    rows = pd.DataFrame({"label": labels, "size": [4.0, 1.0, 2.0, 3.0]})
    result = explain(predict, rows[:1], rows[1:])
    np.testing.assert_allclose(result.values, [[3.0, 1.0]], atol=1e-12)


def test_a_composite_of_libraries_that_spell_names_differently():
    rows = pd.DataFrame(np.random.default_rng(0).random((60, 2)), columns=["my size", "age"])
    target = rows.sum(axis=1)
    first = xgboost.XGBRegressor(n_estimators=2, n_jobs=1).fit(rows, target)
    second = lightgbm.LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1).fit(rows, target)
    result = sq.explain(sq.Composite(np.add, first, second), rows[:3], rows[3:9])
    expected = sum(sq.explain(model, rows[:3], rows[3:9]).values for model in (first, second))
    np.testing.assert_allclose(result.values, expected, atol=1e-9)
