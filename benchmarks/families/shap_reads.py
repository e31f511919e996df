"""The other libraries that shap reads, beside shap or the library's own explanation."""

import os
import sys
from functools import cache, partial

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.timing import Peer, Work

N_FEATURES, N_TRAINING_ROWS = 12, 2000
WORDY = ["job", "town", "note"]
SHAP = Peer("shap", peers.shap_trees, rows=100)


def table(n_rows, n_features=N_FEATURES):
    X = np.random.default_rng(n_rows).normal(size=(n_rows, n_features))
    return X, X[:, 0] * X[:, 1] + np.sin(X).sum(axis=1)


X, Y = table(N_TRAINING_ROWS)
TREATED = np.arange(N_TRAINING_ROWS) % 2


def with_labels(numbers):
    """A frame in which three columns hold words."""
    words = np.array(["very low", "rather low", "about even", "rather high", "very high"])
    labels = words[np.digitize(numbers[:, :3], [-1, -0.3, 0.3, 1])]
    frame = pd.DataFrame(numbers[:, 3:]).add_prefix("x")
    return frame.assign(**dict(zip(WORDY, labels.T, strict=True)))


@cache
def spark_forest():
    import pyarrow as pa
    from pyspark.ml.feature import VectorAssembler
    from pyspark.ml.regression import RandomForestRegressor
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    names = [f"x{column}" for column in range(N_FEATURES)]
    frame = builder.getOrCreate().createDataFrame(pa.table([*X.T, Y], [*names, "label"]))
    frame = VectorAssembler(inputCols=names, outputCol="features").transform(frame)
    return RandomForestRegressor(numTrees=10, maxDepth=6, seed=0).fit(frame)


@cache
def ngboost():
    from ngboost import NGBRegressor

    return NGBRegressor(n_estimators=100, minibatch_frac=0.2, verbose=False, random_state=0).fit(
        X, Y
    )


def shap_on_each_parameter(model, threads):
    each = [peers.shap_trees(model, threads, output=parameter) for parameter in range(2)]
    return lambda rows: np.stack([explain(rows) for explain in each], axis=-1)


@cache
def gpboost():
    import gpboost

    effects = gpboost.GPModel(group_data=np.arange(N_TRAINING_ROWS) % 50)
    options = {"verbose": -1, "num_threads": 1, "num_leaves": 31}
    return gpboost.train(options, gpboost.Dataset(X, Y), 100, gp_model=effects)


@cache
def pyod():
    from pyod.models.iforest import IForest

    return IForest(random_state=0).fit(X)


@cache
def skopt():
    from skopt.learning import ExtraTreesRegressor

    options = {"criterion": "squared_error", "max_features": 1.0, "random_state": 0}
    return ExtraTreesRegressor(50, max_depth=8, **options).fit(X, Y)


@cache
def causalml():
    from causalml.inference.tree import CausalRandomForestRegressor

    model = CausalRandomForestRegressor(
        50, min_samples_leaf=10, min_group_samples=5, n_jobs=1, random_state=0
    )
    return model.fit(X=X, treatment=TREATED, y=Y * TREATED)


@cache
def econml():
    from econml.grf import CausalForest

    return CausalForest(20, max_depth=5, n_jobs=1, random_state=0).fit(
        X[:, :8], TREATED, Y * TREATED
    )


def causal_forest(n_rows):
    """shap's tree explainer misses this model's prediction, so its exact explainer calls it."""
    background = X[:5, :8]

    def shap_exact(model, threads):
        explain = peers.shap_exact(model, threads, background)
        return lambda rows: explain(rows)[..., None]

    peer = Peer("shap, exact", shap_exact, rows=10, compiles=True)
    return Work(econml(), table(n_rows, 8)[0], [peer], background)


@cache
def catboost(kind):
    from catboost import CatBoostClassifier

    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1, "border_count": 32}
    model = CatBoostClassifier(200, max_ctr_complexity=1, **options, **{kind: WORDY})
    return model.fit(with_labels(X), Y > 0)


def catboost_texts(n_rows):
    from catboost import Pool

    def own(model, threads):
        return lambda rows: shap_values(model, threads, Pool(rows, text_features=WORDY))

    rows = with_labels(table(n_rows)[0])
    return Work(catboost("text_features"), rows, [Peer("CatBoost", own)])


def catboost_pool(n_rows):
    from catboost import Pool

    class WholePool(Pool):
        """Takes the slice of all rows that the timing asks for."""

        def __getitem__(self, everything):
            return self

    rows = WholePool(with_labels(table(n_rows)[0]), cat_features=WORDY)
    own = Peer("CatBoost", lambda model, threads: partial(shap_values, model, threads))
    return Work(catboost("cat_features"), rows, [own])


def shap_values(model, threads, pool):
    return model.get_feature_importance(pool, "ShapValues", thread_count=threads)[:, :-1]


@cache
def flaml():
    from flaml.default import LGBMRegressor

    model = LGBMRegressor(n_estimators=100, num_leaves=31, n_jobs=1, verbose=-1)
    return model.fit(pd.DataFrame(X).add_prefix("x"), Y)


def flaml_wrapper(n_rows):
    rows = pd.DataFrame(table(n_rows)[0]).add_prefix("x")
    return Work(flaml(), rows, [Peer("LightGBM", peers.lightgbm, rows=100)])


def on_numbers(fit, peer, n_rows):
    return Work(fit(), table(n_rows)[0], [peer])


CASES = {
    "Spark ML forest": partial(on_numbers, spark_forest, Peer("shap", peers.shap_trees)),
    "NGBoost": partial(on_numbers, ngboost, Peer("shap", shap_on_each_parameter, rows=1000)),
    "GPBoost": partial(on_numbers, gpboost, Peer("GPBoost", peers.lightgbm, rows=100)),
    "PyOD IForest": partial(on_numbers, pyod, SHAP),
    "scikit-optimize forest": partial(on_numbers, skopt, SHAP),
    "causalml forest": partial(on_numbers, causalml, SHAP),
    "EconML causal forest": causal_forest,
    "CatBoost with texts": catboost_texts,
    "CatBoost, a Pool with categories": catboost_pool,
    "FLAML LightGBM": flaml_wrapper,
}
