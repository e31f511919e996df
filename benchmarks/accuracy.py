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
from benchmarks.timing import print_header, print_machine, print_row, values_of


def errors(model, row, explainers):
    """Each one's largest error, as a share of the largest exact value."""
    exact = np.array([float(value) for value in sq.audit(model, row).values.values()])
    found = [sq.explain(model, row).values, *(values_of(e(model, 1)(row)) for e in explainers)]
    return [f"{abs(values[0] - exact).max() / abs(exact).max():.0e}" for values in found]


def main():
    warnings.simplefilter("ignore")
    print_machine("scikit-learn", "shap", "shapiq")
    print_header("Depth", "shapquad", "shap", "shapiq", "shapquad on XGBoost's tree", "XGBoost")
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


if __name__ == "__main__":
    main()
