"""Print the error of sq.estimate beside KernelExplainer's and OddSHAP's, at equal model calls.

Run it with `python benchmarks/estimator_error.py`. The exact values come from sq.explain.
"""

import logging
import warnings

import numpy as np
import shap
from lightgbm import LGBMRegressor
from shapiq import OddSHAP
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.preprocessing import scale
from sklearn.svm import SVR

import shapquad as sq

N_ROWS, N_BACKGROUND, N_SEEDS = 5, 50, 3
COALITIONS = (40, 100, 400)  # KernelExplainer predicts each of them with every background row
# Background rows, calls for each row, and seeds, for three rows beside OddSHAP.
BUDGETS = ((50, 10_000, 3), (50, 100_000, 1), (1, 500, 8), (1, 5000, 2))


class Counted:
    """A predict function that counts the rows it gets."""

    def __init__(self, predict):
        self.predict, self.n_rows = predict, 0

    def __call__(self, rows):
        self.n_rows += len(rows)
        return self.predict(rows)


def kernel_shap(predict, rows, background, n_coalitions, seed):
    np.random.seed(seed)  # noqa: NPY002 (shap draws from the global generator)
    explainer = shap.KernelExplainer(predict, background)
    # By default it would set all but ten features' values to 0.
    return explainer.shap_values(rows, nsamples=n_coalitions, l1_reg=False, silent=True)


def odd_shap(predict, rows, background, n_coalitions, seed):
    def values(row):
        def game(present):
            hybrids = np.where(present[:, None], row, background).reshape(-1, len(row))
            return predict(hybrids).reshape(len(present), -1).mean(axis=1)

        found = OddSHAP(len(row), random_state=seed).approximate(n_coalitions, game)
        return [found[(player,)] for player in range(len(row))]

    return np.array([values(row) for row in rows])


def compare(peer, model, rows, background, n_calls, n_seeds):
    """The last cells of a line: both errors, and how often our 95% interval holds the truth."""
    exact = sq.explain(model, rows, background).values
    theirs, ours, standard_errors = [], [], []
    for seed in range(n_seeds):
        theirs.append(
            peer(model.predict, rows, background, n_calls // len(background), seed) - exact
        )
        counted = Counted(model.predict)
        result = sq.estimate(counted, rows, background, n_calls=n_calls, seed=seed)
        assert counted.n_rows <= (n_calls + 1) * len(rows) + len(background)
        ours.append(result.values - exact)
        standard_errors.append(result.standard_errors)
    their_error, our_error = (
        np.sqrt(np.mean(np.square(e)) / np.mean(exact**2)) for e in (theirs, ours)
    )
    coverage = np.mean(np.abs(ours) <= 1.96 * np.array(standard_errors) + 1e-12)
    return (
        f"| {n_calls:,} | {their_error:.2%} | {our_error:.2%} "
        f"| {their_error / our_error:.1f} | {coverage:.0%} |"
    )


def beside_odd_shap():
    print("| Background rows | Calls a row | OddSHAP | sq.estimate | Ratio | Coverage |")
    print("|--:|--:|--:|--:|--:|--:|")
    X, y = load_breast_cancer(return_X_y=True)
    model = LGBMRegressor(n_jobs=1, verbose=-1, random_state=0).fit(X, y)
    X = np.random.default_rng(0).permutation(X)
    for n_background, n_calls, n_seeds in BUDGETS:
        cells = compare(odd_shap, model, X[:3], X[-n_background:], n_calls, n_seeds)
        print(f"| {n_background} {cells}", flush=True)


def beside_kernel_shap():
    print("| Model | Data | Calls a row | KernelExplainer | sq.estimate | Ratio | Coverage |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for data_name, load in (("diabetes", load_diabetes), ("breast cancer", load_breast_cancer)):
        X, y = map(scale, load(return_X_y=True))
        order = np.random.default_rng(0).permutation(len(X))
        rows, background = X[order[:N_ROWS]], X[order[-N_BACKGROUND:]]
        models = {
            "RBF SVR": SVR(),
            "Boosted trees": GradientBoostingRegressor(max_depth=5, random_state=0),
        }
        for name, model in models.items():
            model.fit(X, y)
            for n_coalitions in COALITIONS:
                n_calls = n_coalitions * N_BACKGROUND
                cells = compare(kernel_shap, model, rows, background, n_calls, N_SEEDS)
                print(f"| {name} | {data_name}, {X.shape[1]} columns {cells}", flush=True)


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("shap").setLevel(logging.ERROR)
    beside_kernel_shap()
    print()
    beside_odd_shap()


if __name__ == "__main__":
    main()
