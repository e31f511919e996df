"""Nothing that the caller does afterwards changes a result or an explainer."""

import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn import ensemble, linear_model
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import shapquad as sq
from shapquad.data import as_table

X = np.random.default_rng(0).normal(size=(40, 3))
Y = X[:, 0] * X[:, 1] + X[:, 2]
NAMES = ["age", "income", "debt"]
FOREST = ensemble.RandomForestRegressor(3, max_depth=3, random_state=0).fit(X, Y)

# Each of these reads the caller's buffer without copying it.
VIEWS = {
    "array": lambda buffer: buffer,
    "pandas": lambda buffer: pd.DataFrame(buffer, columns=NAMES, copy=False),
    "polars": lambda buffer: pl.DataFrame(dict(zip(NAMES, buffer.T, strict=True))),
    "arrow": lambda buffer: pa.table(list(buffer.T), NAMES),
    "sparse": lambda buffer: scipy.sparse.csr_array(
        (buffer.T.reshape(-1), np.tile(np.arange(3), len(buffer)), np.arange(len(buffer) + 1) * 3)
    ),
}
CALLS = {
    "values": lambda rows: sq.explain(FOREST, rows),
    "interactions": lambda rows: sq.Explainer(FOREST).interactions(rows),
    "gradient": lambda rows: sq.Explainer(FOREST).gradient(rows),
    "estimate": lambda rows: sq.estimate(lambda Z: np.ones(Z.shape[0]), rows, X[:2]),
}


def cells(data):
    return as_table(data).numbers(np.arange(3), np.float64)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_reused_buffer_does_not_change_a_result(view, call):
    buffer = np.asfortranarray(X)
    rows = VIEWS[view](buffer)
    before = cells(rows)
    result = CALLS[call](rows)
    buffer[:] = 7
    assert (cells(rows) == 7).all()
    np.testing.assert_array_equal(cells(result.data), before)


def test_a_frame_of_several_types_is_copied_too():
    numbers, counts = X[:, 0].copy(), np.arange(40)
    frame = pd.DataFrame({"age": numbers, "income": counts, "debt": X[:, 2]}, copy=False)
    before, result = cells(frame), sq.explain(FOREST, frame)
    numbers[:] = counts[:] = 7
    assert (cells(frame)[:, :2] == 7).all()
    np.testing.assert_array_equal(cells(result.data), before)


def test_an_audit_and_the_drop_in_keep_their_rows():
    rows = X[:1].copy()
    audit, exported = sq.audit(FOREST, rows), sq.TreeExplainer(FOREST)(rows)
    rows[:] = 7
    np.testing.assert_array_equal(audit.data, X[:1])
    np.testing.assert_array_equal(exported.data, X[:1])


EDITS = {
    "insert": lambda frame: frame.insert(0, "id", 0),
    "sort": lambda frame: frame.sort_values("age", inplace=True),
    "pop": lambda frame: frame.pop("age"),
    "assign": lambda frame: frame.loc.__setitem__((slice(None), "age"), 0.0),
    "rename": lambda frame: frame.rename(columns={"age": "debt", "debt": "age"}, inplace=True),
    "name the index": lambda frame: setattr(frame.index, "name", "id"),
}


@pytest.mark.parametrize("n_copies", [1, 10_000])
@pytest.mark.parametrize("edit", EDITS)
def test_editing_a_frame_does_not_change_a_result(edit, n_copies):
    frame = pd.DataFrame(np.tile(X, (n_copies, 1)), columns=NAMES)
    original, result = frame.copy(), sq.explain(FOREST, frame)
    reasons = result[:40].reasons(2).copy()
    EDITS[edit](frame)
    pd.testing.assert_frame_equal(result.data, original)
    pd.testing.assert_frame_equal(result[:40].reasons(2), reasons)


def test_editing_what_a_result_gives_out_does_not_change_it():
    result = sq.explain(FOREST, pd.DataFrame(X, columns=NAMES))
    original = copy.deepcopy(result)
    frame, exported = result.to_frame(), result.to_shap()
    frame.iloc[:, :] = 0.0
    exported.values[:] = exported.base_values[:] = exported.data[:] = 0
    np.testing.assert_array_equal(result.outputs, original.outputs)
    pd.testing.assert_frame_equal(result.data, original.data)


@pytest.mark.skipif(pd.__version__ < "3", reason="copy-on-write is the default from pandas 3")
def test_a_large_frame_with_copy_on_write_is_not_held_twice():
    frame = pd.DataFrame(np.tile(X, (25_000, 1)), columns=NAMES)
    explainer = sq.Explainer(FOREST)
    explainer(frame)
    tracemalloc.start()
    result = explainer(frame)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < result.values.nbytes + result.base_values.nbytes + frame.size
    columns = pl.from_pandas(frame)
    kept = explainer(columns).data
    assert np.shares_memory(kept["age"].to_numpy(), columns["age"].to_numpy())


def refit(model, rows):
    model.fit(rows[::-1], Y > 0 if hasattr(model, "classes_") else -3 * Y)


def refit_warm(model, rows):
    grown = {name: 9 for name in ("n_estimators", "max_iter") if name in model.get_params()}
    refit(model.set_params(warm_start=True, **grown), rows)


def reuse_the_training_rows(model, rows):
    rows[:] = 0


def edit_the_leaves(model, rows):
    model.estimators_[0].tree_.value[:] = 5


CHANGES = [
    (linear_model.SGDRegressor(), lambda model, rows: model.partial_fit(rows, 9 - Y)),
    (linear_model.SGDClassifier(), lambda model, rows: model.partial_fit(rows, Y < 0)),
    (linear_model.Lasso(0.01), refit_warm),
    (linear_model.LogisticRegression(), refit_warm),
    (ensemble.RandomForestRegressor(3), refit_warm),
    (ensemble.RandomForestRegressor(3), edit_the_leaves),
    (ensemble.RandomForestRegressor(3), lambda model, rows: refit(model.estimators_[0], rows)),
    (ensemble.GradientBoostingRegressor(n_estimators=3), refit_warm),
    (ensemble.HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=3), refit_warm),
    (
        ensemble.VotingRegressor([("a", linear_model.SGDRegressor()), ("b", SVR())]),
        lambda model, rows: model.estimators_[0].partial_fit(rows, 9 - Y),
    ),
    (make_pipeline(StandardScaler(), SVR()), lambda model, rows: model[0].partial_fit(rows + 5)),
    (KernelRidge(kernel="rbf"), reuse_the_training_rows),
    (GaussianProcessRegressor(alpha=0.1, copy_X_train=False), reuse_the_training_rows),
    (GaussianProcessClassifier(copy_X_train=False), reuse_the_training_rows),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model", "change"), CHANGES)
def test_a_kept_explainer_stays_with_the_model_as_it_was(model, change):
    rows = X.copy()
    model.fit(rows, Y > 0 if "Classifier" in repr(model) or "Logistic" in repr(model) else Y)
    explainer = sq.Explainer(model, rows[:5])
    before = explainer(X).values
    change(model, rows)
    # A call of this size is always compared with the model's own output.
    for kept in (explainer, pickle.loads(pickle.dumps(explainer))):
        np.testing.assert_allclose(kept(X).values, before, rtol=0, atol=1e-12)


@pytest.mark.parametrize("view", VIEWS)
def test_a_kept_explainer_stays_with_the_background_as_it_was(view):
    buffer = np.asfortranarray(X)
    model, background = SVR().fit(X, Y), VIEWS[view](buffer)
    expected = sq.explain(model, X[:2], cells(background)).values
    explainer = sq.Explainer(model, background)
    buffer[:] = 7
    for kept in (explainer, pickle.loads(pickle.dumps(explainer))):
        np.testing.assert_allclose(kept(X[:2]).values, expected, rtol=0, atol=1e-12)
