"""Errors against exact fractions as trees deepen: `python -m benchmarks.accuracy`.

Each of `depth` sparse 0/1 columns marks one row, so a fully grown tree is one long path. The
explained row is all zeros, and follows it to the end.
"""

import warnings

import numpy as np
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import shapquad as sq
from benchmarks import peers
from benchmarks import workloads as w
from benchmarks.timing import print_header, print_machine, print_row, values_of


def errors(model, row, explainers):
    """Each one's largest error, as a share of the largest exact value."""
    exact = np.array([float(value) for value in sq.audit(model, row).values.values()])
    rows = np.repeat(row, 32, axis=0)  # fewer would be walked in float64 whatever the type
    found = [sq.explain(model, row).values, sq.explain(model, rows, dtype=np.float32).values]
    found += [values_of(explainer(model, 1)(row)) for explainer in explainers]
    return [error(values[0], exact) for values in found]


def error(values, exact):
    return f"{abs(values - exact).max() / abs(exact).max():.0e}"


def main():
    warnings.simplefilter("ignore")
    print_machine("scikit-learn", "shap", "shapiq")
    print_header(
        "Depth", "shapquad", "float32", "shap", "shapiq", "On XGBoost's tree", "float32", "XGBoost"
    )
    for depth in (10, 30, 60, 100, 200, 300):
        rng = np.random.default_rng(0)
        X, y = np.eye(depth + 1, depth), rng.normal(size=depth + 1)
        weights = rng.uniform(1, 3, depth + 1)
        tree = DecisionTreeRegressor().fit(X, y, sample_weight=weights)
        options = {"max_depth": depth, "tree_method": "exact", "reg_lambda": 0}
        booster = XGBRegressor(n_estimators=1, **options).fit(X, y, sample_weight=weights)
        assert tree.get_depth() == depth
        print_row(
            depth,
            *errors(tree, X[-1:], [peers.shap_trees, peers.shapiq_trees]),
            *errors(booster, X[-1:], [peers.xgboost]),
        )

    print_header("Trees of depth 6", "float32", "XGBoost")
    for n_trees in (30, 300, 3000):
        model, X = w.xgboost_model(n_trees), w.hie_rows(200)
        found = sq.explain(model, X, dtype=np.float32).values, values_of(peers.xgboost(model, 1)(X))
        print_row(f"{n_trees:,}", *(error(each, sq.explain(model, X).values) for each in found))


if __name__ == "__main__":
    main()
