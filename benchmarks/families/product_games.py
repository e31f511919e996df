"""Polynomial kernels, kernel maps before a linear model, and naive Bayes, beside KernelSHAP."""

from functools import partial

import numpy as np
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVR

from benchmarks.timing import Peer, Work

N_COLUMNS, N_TRAINING, N_BACKGROUND, N_COMPONENTS = 20, 300, 10, 100
SAMPLED_AGREEMENT = 0.1  # KernelSHAP samples about 2,000 of the million coalitions


def kernel_shap(output_of, background, model, threads):
    import shap

    explainer = shap.KernelExplainer(partial(output_of, model), background)
    return lambda X: explainer.shap_values(X, l1_reg=False, silent=True)


def prediction(model, X):
    return model.predict(X)


def log_odds(model, X):
    return model.predict_joint_log_proba(X) @ [-1, 1]


def probability(model, X):
    return model.predict_proba(X)[:, 1]


def work(model, output_of, n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_TRAINING + n_rows, N_COLUMNS))
    train, background = X[:N_TRAINING], X[:N_BACKGROUND]
    y = train[:, :8].sum(axis=1) + train[:, 0] * train[:, 1]
    model.fit(train, y if output_of is prediction else y > 0)
    build = partial(kernel_shap, output_of, background)
    peer = Peer("KernelSHAP", build, rows=4, agreement=SAMPLED_AGREEMENT)
    output = "response" if output_of is probability else "raw"
    return Work(model, X[N_TRAINING:], [peer], background, output=output)


def before_ridge(kernel_map):
    step = kernel_map(gamma=0.5 / N_COLUMNS, n_components=N_COMPONENTS, random_state=0)
    return make_pipeline(step, Ridge())


CASES = {
    "SVR, cubic kernel": partial(work, SVR(kernel="poly", coef0=1.0), prediction),
    "Nystroem and Ridge": partial(work, before_ridge(Nystroem), prediction),
    "RBFSampler and Ridge": partial(work, before_ridge(RBFSampler), prediction),
    "GaussianNB, log-odds": partial(work, GaussianNB(), log_odds),
    "GaussianNB, probability": partial(work, GaussianNB(), probability),
}
