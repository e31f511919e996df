"""A small table with every awkward kind of column, and models of it."""

from functools import cache

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import shapquad as sq
from shapquad.cli import run

FEATURES = ["Age", "Loan amount", "Job", "Branch", "Grade"]
LABELS = ["Job", "Branch", "Grade"]


@cache
def _loans():
    rng = np.random.default_rng(0)
    n = 240
    frame = pd.DataFrame(
        {
            "id": [f"{row:05}" for row in range(n)],
            "Age": rng.integers(18, 70, n),
            "Loan amount": np.where(rng.random(n) < 0.1, np.nan, rng.uniform(5, 4e3, n).round(2)),
            "Job": rng.choice(np.array(["fixed", "freelance", "NA", np.nan], object), n),
            "Branch": rng.choice(["007", "1.0", "12"], n),
            "Grade": rng.choice([1, 2, 5], n),
        }
    )
    y = (
        frame["Age"] / 30
        + frame["Loan amount"].fillna(-2e3) / 2e3
        + frame["Job"].map({"fixed": -1, "freelance": 1, "NA": 2}).fillna(-2)
        + frame["Branch"].map({"007": 2, "1.0": -2, "12": 0})
        + frame["Grade"].map({1: 1, 2: -1, 5: 0})
    )
    return frame.astype(dict.fromkeys(LABELS, "category")), y.astype(float)


def loans():
    return _loans()[0].copy()


def inputs_for(kind):
    X = loans()[FEATURES]
    if kind == "catboost":
        X["Job"] = X["Job"].astype(object).fillna("NA").replace("NA", "nan")
    return X


@cache
def fitted(kind):
    X, y = inputs_for(kind), _loans()[1]
    if kind == "xgboost":
        from xgboost import XGBRegressor

        return XGBRegressor(n_estimators=8, max_depth=4, enable_categorical=True).fit(X, y)
    if kind == "lightgbm":
        from lightgbm import LGBMRegressor

        return LGBMRegressor(n_estimators=20, min_child_samples=3, verbose=-1).fit(X, y)
    if kind == "catboost":
        from catboost import CatBoostRegressor

        options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        return CatBoostRegressor(20, depth=4, cat_features=LABELS, **options).fit(X, y)
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    if kind == "histogram":
        return HistGradientBoostingRegressor(max_iter=20, min_samples_leaf=3).fit(X, y)
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), LABELS), remainder=SimpleImputer()
    )
    classes = np.array(["bad", "fair", "good"])[np.digitize(y, [1, 3])]
    forest = RandomForestClassifier(4, max_depth=5, random_state=0)
    return make_pipeline(encode, forest).fit(X, classes)


@cache
def wide_classifier():
    """A model with too many features to enumerate, its rows and their classes."""
    from lightgbm import LGBMClassifier

    X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 60))).add_prefix("c")
    y = (X.sum(axis=1) > 0).to_numpy(int)
    return LGBMClassifier(n_estimators=100, num_leaves=8, verbose=-1).fit(X, y), X, y


def saved(kind):
    """The name of the model's file, in the current folder."""
    model = fitted(kind)
    if kind in ("histogram", "pipeline"):
        import skops.io

        skops.io.dump(model, "model.skops")
        return "model.skops"
    name = "model.json" if kind == "xgboost" else "model.bin"
    (model.booster_ if kind == "lightgbm" else model).save_model(name)
    return name


def explained(*arguments):
    """What `shapquad explain` writes."""
    assert run(["explain", *arguments, "-o", "out.parquet"]) == 0
    return pq.read_table("out.parquet").to_pandas()


def assert_matches_library(result, kind, X=None):
    X = inputs_for(kind) if X is None else X
    expected = sq.explain(fitted(kind), X).to_frame().reset_index(drop=True)
    pd.testing.assert_frame_equal(result, expected, rtol=0, atol=1e-12)
