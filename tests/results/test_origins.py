"""Names and fingerprints of models and backgrounds."""

import gc
import os
import pickle
import sqlite3
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.data import as_table
from shapquad.results.fingerprints import fingerprint, table_fingerprint
from shapquad.results.origins import name_of

RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.normal(size=60), "b": RNG.normal(size=60), "c": list("xyz") * 20})
Y = X["a"] * X["b"] + (X["c"] == "x")


def fitted(kind, y=Y):
    """A model and its rows."""
    rows = X[["a", "b"]]
    if kind == "pipeline":
        steps = make_column_transformer((OneHotEncoder(), ["c"]), remainder=StandardScaler())
        return make_pipeline(steps, DecisionTreeRegressor(random_state=0)).fit(X, y), X
    if kind == "xgboost":
        from xgboost import XGBRegressor

        rows = X.astype({"c": "category"})
        return XGBRegressor(n_estimators=3, enable_categorical=True).fit(rows, y), rows
    if kind == "lightgbm":
        from lightgbm import LGBMRegressor

        rows = X.astype({"c": "category"})
        return LGBMRegressor(n_estimators=3, verbose=-1).fit(rows, y), rows
    if kind == "catboost":
        from catboost import CatBoostRegressor

        options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        return CatBoostRegressor(3, cat_features=["c"], one_hot_max_size=0, **options).fit(X, y), X
    models = {"linear": Ridge(), "kernel": SVR(), "called": KNeighborsRegressor()}
    return models[kind].fit(rows, y), rows


def origin(model, background, **options):
    return sq.Explainer(model, background, **options)._model.description["origins"][0]


@pytest.mark.parametrize(
    "kind", ["pipeline", "xgboost", "lightgbm", "catboost", "linear", "kernel", "called"]
)
def test_each_fingerprint_changes_with_its_own_subject_alone(kind):
    model, rows = fitted(kind)
    first = origin(model, rows[:9])
    assert None not in first.facts().values()
    model.predict(rows)
    assert origin(pickle.loads(pickle.dumps(model)), rows[:9]) == first
    refit, other_rows = origin(fitted(kind, Y + X["a"])[0], rows[:9]), origin(model, rows[9:18])
    assert refit.model_fingerprint != first.model_fingerprint == other_rows.model_fingerprint
    assert refit.background_fingerprint == first.background_fingerprint
    assert other_rows.background_fingerprint != first.background_fingerprint
    assert origin(model, rows[:9], background_weights=np.arange(1, 10)) != first


def test_another_process_agrees():
    code = (
        "from tests.results.test_origins import *; model, rows = fitted('pipeline'); "
        "print(fingerprint(model, {'p', 'q', 'r'}), table_fingerprint(as_table(X), np.ones(60)))"
    )
    settings = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=settings, text=True)
    ours = fingerprint(fitted("pipeline")[0], {"p", "q", "r"})
    assert printed.split() == [ours, table_fingerprint(as_table(X), np.ones(60))]


def test_the_container_of_a_background_makes_no_difference():
    tables = X, X.astype({"c": "category"}), pl.from_pandas(X), X.to_numpy()
    assert len({table_fingerprint(as_table(own), np.ones(60)) for own in tables}) == 1


def test_small_changes_to_large_arrays_show():
    numbers = RNG.normal(size=30_000).astype(np.float32).astype(np.float64)
    variants = [numbers, -numbers, 2 * numbers, numbers[::-1], np.roll(numbers, 512)]
    for positions in ([0], [5, 6], [100, 612], [29_999]):
        variants.append(numbers.copy())
        variants[-1][positions] *= -1
    assert len(set(map(fingerprint, variants))) == len(variants)
    assert fingerprint(np.asfortranarray(numbers.reshape(100, -1))) == fingerprint(
        numbers.reshape(100, -1)
    )


def test_functions_count_by_what_they_do_and_hidden_state_gives_none():
    def scaled(factor):
        return lambda rows: factor * rows

    functions = scaled(1), scaled(2), lambda rows: rows + 1, lambda rows: rows - 1
    assert len(set(map(fingerprint, functions))) == 4
    assert fingerprint(scaled(1)) == fingerprint(scaled(1))
    connection = sqlite3.connect(":memory:")
    assert fingerprint(scaled(connection)) is None
    connection.close()


def test_a_result_names_its_model_and_does_not_hold_it():
    model, rows = fitted("linear")
    explainer = sq.Explainer(model, rows)
    result, form = explainer(rows), weakref.ref(explainer.reading.form)
    explainer.model_name = "scorecard 3.1"
    assert (result.model_name, explainer(rows).model_name) == ("Ridge", "scorecard 3.1")
    assert sq.explain(model, rows, rows, groups={"both": ["a", "b"]}).model_name == "Ridge"
    del explainer
    gc.collect()
    assert form() is None
    assert pickle.loads(pickle.dumps(result)).origins == result.origins
    assert name_of(fitted("pipeline")[0]) == "DecisionTreeRegressor in a Pipeline"
    assert name_of(model.predict) == "Ridge.predict"
