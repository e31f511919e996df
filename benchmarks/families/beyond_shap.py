"""Models that shap does not read, beside its explainers for any function."""

import warnings
from functools import cache

import numpy as np
import pandas as pd

import shapquad as sq
from benchmarks.timing import Peer, Work

N_FEATURES, N_TRAINING, N_BACKGROUND = 12, 1000, 50
NAMES = [f"x{column}" for column in range(N_FEATURES)]
SAMPLED = 0.25  # the gap allowed to a peer that samples


@cache
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_TRAINING + 10_000, N_FEATURES)).astype(np.float32).astype(float)
    y = X @ rng.normal(size=N_FEATURES) / 3 + X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2])
    return X[:N_TRAINING], (y + rng.normal(size=len(y)))[:N_TRAINING], X[N_TRAINING:]


def named(rows):
    return pd.DataFrame(rows, columns=NAMES)


def case(fit, output="raw", as_rows=np.asarray):
    """`fit(X, y)` gives the model, and its function of an array that the peer explains."""
    fitted = cache(lambda: fit(as_rows(data()[0]), data()[1]))

    def make(n_rows):
        import shap

        warnings.simplefilter("ignore")
        (model, predict), background = fitted(), data()[0][:N_BACKGROUND]

        def kernel(model, threads):
            explainer = shap.KernelExplainer(lambda z: np.asarray(predict(as_rows(z))), background)
            return lambda X: explainer.shap_values(
                np.asarray(X), nsamples=256, l1_reg=0, silent=True
            )

        others = [Peer("KernelSHAP", kernel, rows=3, agreement=SAMPLED)]
        return Work(model, as_rows(data()[2][:n_rows]), others, as_rows(background), output=output)

    return make


def survival_times(y):
    from sksurv.util import Surv

    return Surv.from_arrays(np.arange(len(y)) % 4 > 0, np.ceil(20 * np.exp(-y / 3)))


def survival_forest(X, y):
    from sksurv.ensemble import RandomSurvivalForest

    model = RandomSurvivalForest(50, min_samples_leaf=15, random_state=0).fit(X, survival_times(y))
    return model, model.predict


def survival_curve(X, y):
    model, times = survival_forest(X, y)[0], [10, 20, 40]
    steps = np.searchsorted(model.unique_times_, times, side="right") - 1

    def predict(rows):
        return model.predict_survival_function(rows, return_array=True)[:, steps]

    return sq.SurvivalCurve(model, times), predict


def survival_boosting(X, y):
    from sksurv.ensemble import GradientBoostingSurvivalAnalysis

    model = GradientBoostingSurvivalAnalysis(random_state=0).fit(X, survival_times(y))
    return model, model.predict


def boosting_machine(X, y):
    from interpret.glassbox import ExplainableBoostingRegressor

    quick = {"outer_bags": 1, "max_rounds": 50, "n_jobs": 1}
    model = ExplainableBoostingRegressor(interactions=20, **quick).fit(X, y)
    return model, model.predict


def formula(X, y):
    from statsmodels.formula.api import ols

    results = ols(f"y ~ {' + '.join(NAMES)} + x0:x1 + np.sin(2 * x2)", X.assign(y=y)).fit()
    return results, results.predict


def poisson(X, y):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family="poisson").fit(X, np.exp(y / 3))
    return model, model.predict


def linear_leaves(X, y):
    from lightgbm import LGBMRegressor

    model = LGBMRegressor(linear_tree=True, verbose=-1, n_jobs=1).fit(X, y)
    return model, model.predict


def onnx_trees(X, y):
    import onnxruntime
    from skl2onnx import to_onnx
    from sklearn.ensemble import GradientBoostingRegressor

    trees = GradientBoostingRegressor(max_depth=5, random_state=0).fit(X, y)
    model, options = to_onnx(trees, X[:1].astype(np.float32)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return model, lambda rows: session.run(None, {"X": rows.astype(np.float32)})[0][:, 0]


CASES = {
    "Survival forest, risk": case(survival_forest),
    "Survival forest, curve at 3 times": case(survival_curve),
    "Survival boosting, risk": case(survival_boosting),
    "EBM with 20 pairs": case(boosting_machine),
    "statsmodels formula with a product": case(formula, as_rows=named),
    "glum Poisson, mean": case(poisson, output="response"),
    "LightGBM with linear leaves": case(linear_leaves),
    "ONNX boosted trees": case(onnx_trees),
}
