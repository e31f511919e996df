"""Print the error of sq.estimate beside shap.KernelExplainer's, at equal numbers of model calls.

Run it with `python benchmarks/estimator_error.py`. The exact values come from sq.explain.
"""

import logging
import warnings

import numpy as np
import shap
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.preprocessing import scale
from sklearn.svm import SVR

import shapquad as sq

N_ROWS, N_BACKGROUND, N_SEEDS = 5, 50, 3
COALITIONS = (40, 100, 400)  # KernelExplainer predicts each of them with every background row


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


def compare(model, rows, background, n_coalitions):
    """The two relative errors, and how often our 95% interval holds the exact value."""
    exact = sq.explain(model, rows, background).values
    theirs, ours, standard_errors = [], [], []
    for seed in range(N_SEEDS):
        their_calls, our_calls = Counted(model.predict), Counted(model.predict)
        theirs.append(kernel_shap(their_calls, rows, background, n_coalitions, seed) - exact)
        n_calls = n_coalitions * len(background)
        result = sq.estimate(our_calls, rows, background, n_calls=n_calls, seed=seed)
        assert our_calls.n_rows <= their_calls.n_rows
        ours.append(result.values - exact)
        standard_errors.append(result.standard_errors)
    their_error, our_error = (
        np.sqrt(np.mean(np.square(e)) / np.mean(exact**2)) for e in (theirs, ours)
    )
    return their_error, our_error, np.mean(np.abs(ours) <= 1.96 * np.array(standard_errors))


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("shap").setLevel(logging.ERROR)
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
                theirs, ours, coverage = compare(model, rows, background, n_coalitions)
                print(
                    f"| {name} | {data_name}, {X.shape[1]} columns "
                    f"| {n_coalitions * N_BACKGROUND:,} | {theirs:.2%} | {ours:.2%} "
                    f"| {theirs / ours:.1f} | {coverage:.0%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
