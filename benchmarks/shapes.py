"""Shapes that the code was not tuned on: `python -m benchmarks.shapes [WORD ...]`.

Words choose the lines that contain them. All lines take about 3 minutes.
"""

import os
import sys
import warnings
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits, make_classification
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import shapquad as sq
from benchmarks import peers
from benchmarks import workloads as w
from benchmarks.timing import Peer, Work, number, print_header, print_machine, print_row, seconds

XGBOOST = partial(Peer, "XGBoost", peers.xgboost)
LIGHTGBM = partial(Peer, "LightGBM", peers.lightgbm)
SHAP = partial(Peer, "shap", peers.shap_trees)
SHAPIQ = partial(Peer, "shapiq", peers.shapiq_trees)


@cache
def coded_flights():
    X, y = w.flights()
    return w.as_codes(X), y.to_numpy()


@cache
def on_flights(kind, **options):
    X, y = coded_flights()
    return kind(**options).fit(X[:50_000], y[:50_000])


def flight_rows(n_rows, *others, kind=XGBRegressor, one_row_a_call=False, work=Work, **options):
    X = coded_flights()[0]
    rows = np.resize(X, (n_rows, X.shape[1]))
    return work(on_flights(kind, **options), rows, list(others), one_row_a_call=one_row_a_call)


class DropIn(Work):
    def ours(self, model, threads):
        return sq.TreeExplainer(model).shap_values  # it uses every core, as the process is pinned


def one_large_tree():
    X, y = coded_flights()
    model = DecisionTreeRegressor(max_leaf_nodes=100_000, random_state=0).fit(X, y)
    return Work(model, X[:1000], [SHAPIQ(100), SHAP(30)])


def classes(n_classes, model, peer):
    X, y = load_digits(return_X_y=True)
    if n_classes != 10:
        X, y = make_classification(5000, 30, n_informative=15, n_classes=n_classes, random_state=0)
    return Work(model.fit(X, y), X[:1000], [peer])


def wide_and_dense():
    X = np.random.default_rng(0).normal(size=(5000, 2000))
    return Work(XGBRegressor(max_bin=32).fit(X, X[:, :500].sum(axis=1)), X, [XGBOOST()])


def wide_and_sparse():
    X, y = w.documents(4000, 100_000)
    return Work(LGBMRegressor(verbose=-1).fit(X, y * 1.0), X, [LIGHTGBM()], sparse=True)


def many_levels():
    X, y = w.flights()
    X = X[:50_000].assign(flight=pd.Categorical(X["flight"][:50_000] % 1000))
    model = XGBRegressor(enable_categorical=True, max_cat_threshold=500).fit(X, y[:50_000])
    return Work(model, X[:20_000], [XGBOOST()])


@dataclass
class _LastStep:
    """A peer that is handed a pipeline's transformed columns."""

    build: object

    def __call__(self, pipeline, threads):
        explain = self.build(pipeline[-1], threads)
        return lambda X: explain(pipeline[0].transform(X))


def pipeline(n_rows, one_row_a_call=False):
    X, y = w.flights()
    labelled = list(X.select_dtypes("category"))
    X = X[[*labelled, *X.columns.drop(labelled)]]  # one value a column, in the peer's order
    steps = make_column_transformer((OrdinalEncoder(), labelled), remainder=SimpleImputer())
    model = make_pipeline(steps, XGBRegressor()).fit(X, y)
    peer = Peer("XGBoost", _LastStep(peers.xgboost))
    return Work(model, X[:n_rows], [peer], one_row_a_call=one_row_a_call)


def deep_with_background(n_rows, n_background):
    work = flight_rows(n_rows, max_depth=10, n_estimators=30)
    work.background = coded_flights()[0][-n_background:]
    work.peers = [Peer("woodelf", partial(peers.woodelf, background=work.background))]
    if n_background <= 100:
        work.peers.append(Peer("shap", partial(peers.shap_trees, background=work.background), 200))
    return work


SHAPES = {
    **{
        f"XGBoost, 100 trees; {n:,} rows": partial(flight_rows, n, XGBOOST(min(n, 20_000)))
        for n in (1, 10, 100, 1000, 1_000_000)
    },
    **{
        f"LightGBM, 100 trees; {n:,} rows": partial(
            flight_rows, n, LIGHTGBM(), kind=LGBMRegressor, verbose=-1
        )
        for n in (1, 10, 100)
    },
    "LightGBM, one row a call, explainer built": partial(
        flight_rows, 500, LIGHTGBM(), kind=LGBMRegressor, verbose=-1, one_row_a_call=True
    ),
    **{
        f"Histogram boosting; {n:,} rows": partial(
            flight_rows, n, SHAP(min(n, 2000)), kind=HistGradientBoostingRegressor, random_state=0
        )
        for n in (1, 20_000)
    },
    **{
        f"TreeExplainer on XGBoost; {n:,} rows": partial(flight_rows, n, SHAP(), work=DropIn)
        for n in (1, 20_000)
    },
    "Pipeline on a data frame; 20,000 rows": partial(pipeline, 20_000),
    "Pipeline, one row a call, explainer built": partial(pipeline, 200, True),
    "5,000 stumps; 20,000 rows": partial(
        flight_rows, 20_000, XGBOOST(2000), n_estimators=5000, max_depth=1
    ),
    "One tree of 100,000 leaves; 1,000 rows": one_large_tree,
    "XGBoost, 10 classes; 1,000 rows": lambda: classes(10, XGBClassifier(), XGBOOST()),
    "XGBoost, 100 classes; 1,000 rows": lambda: classes(
        100, XGBClassifier(n_estimators=20), XGBOOST(300)
    ),
    "Forest, 10 classes; 1,000 rows": lambda: classes(10, RandomForestClassifier(), SHAP(200)),
    "Forest, 100 classes; 1,000 rows": lambda: classes(100, RandomForestClassifier(20), SHAP(10)),
    "XGBoost, 2,000 dense columns; 5,000 rows": wide_and_dense,
    "LightGBM, 100,000 sparse columns; 4,000 rows": wide_and_sparse,
    "XGBoost, a category of 1,000 levels; 20,000 rows": many_levels,
    "Forest of 500 full-depth trees; 1 row": lambda: Work(w.forest(500), w.hie_rows(1), [SHAP()]),
    "XGBoost, depth 10, 100 background rows; 1,000 rows": partial(deep_with_background, 1000, 100),
    "XGBoost, depth 10, 10,000 background rows; 10,000 rows": partial(
        deep_with_background, 10_000, 10_000
    ),
}


def print_exports():
    """What the libraries take to hand those models over, which no reader can do without."""
    print_header("Export of 100 trees", "Milliseconds")
    for name, export in {
        "XGBoost": on_flights(XGBRegressor).get_booster().save_raw,
        "LightGBM": on_flights(LGBMRegressor, verbose=-1).booster_.model_to_string,
    }.items():
        print_row(name, number(seconds(export)[0] * 1e3))


def main():
    warnings.simplefilter("ignore")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    print_machine("scikit-learn", "lightgbm", "shap", "shapiq", "woodelf-explainer")
    print("Times are milliseconds on one core; * marks a peer that ran on fewer rows.")
    print_header("Work", "shapquad", "Peers", "Ratio")
    for title, make in SHAPES.items():
        if all(word in title for word in sys.argv[1:]):
            work = make()
            own, theirs = work.compare(1)
            ratio = f"{number(min(theirs.values()) / own)}x"
            print_row(
                title.replace("; 1 rows", "; 1 row"),
                number(own * 1e3),
                work.listing(theirs, 1e3),
                ratio,
            )
    if len(sys.argv) == 1:
        print_exports()


if __name__ == "__main__":
    main()
