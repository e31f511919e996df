"""The main table: `python -m benchmarks.speed [ROW ...]`. All rows take about 6 minutes."""

import argparse
import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import shapquad as sq
from benchmarks import peers
from benchmarks import workloads as w
from benchmarks.timing import Peer, Work, number, print_header, print_machine, print_row

XGBOOST = partial(Peer, "XGBoost", peers.xgboost)
SHAPIQ = partial(Peer, "shapiq", peers.shapiq_trees)
# shapiq 1.8 disagrees with XGBoost 3.5 about XGBoost's own trees, so only its time counts there.
UNCHECKED = float("inf")


def with_background(model, n_rows, n_background, name, build, *limits):
    background = w.hie()[0][-n_background:]
    peer = Peer(name, partial(build, background=background), *limits)
    return Work(model, w.hie_rows(n_rows), [peer], background)


def pairs():
    both = [
        Peer("woodelf", partial(peers.woodelf, pairs=True)),
        Peer("XGBoost", partial(peers.xgboost, pairs=True)),
    ]
    return Work(w.xgboost_model(), w.hie_rows(5000), both, order=2)


def triples():
    peer = Peer("shapiq", partial(peers.shapiq_trees, order=3), agreement=UNCHECKED)
    return Work(w.xgboost_model(), w.hie_rows(1000), [peer], order=3)


def svr(n_rows, peer, background=None):
    return Work(w.hie_svr(), w.standardised_hie()[0][-n_rows:], [peer], background)


def svr_with_background():
    background = w.standardised_hie()[0][:20]
    sampler = Peer("KernelSHAP", partial(peers.shap_kernel, background=background), 4, 0.2)
    return svr(100, sampler, background)


def exact_probabilities():
    X = w.hie()[0][:, :13]
    peer = Peer("shap's Exact", partial(peers.shap_exact, background=X[-100:]), 10, compiles=True)
    return Work(w.xgboost_classifier(13), X[:1000], [peer], X[-100:], output="response")


def sampled_probabilities(n_background):
    X = w.hie()[0]
    rescaled = partial(peers.shap_trees, background=X[-100:], output="probability")
    peer = Peer("shap, rescaled", rescaled, 300, 0.5)
    return Work(w.xgboost_classifier(), X[:1000], [peer], X[-n_background:], output="response")


def logistic_probabilities():
    X = w.standardised_hie()[0]
    peer = Peer("KernelSHAP", partial(peers.shap_kernel, background=X[-100:]), 20, 0.05)
    return Work(w.logistic_regression(), X[:1000], [peer], X[-100:], output="response")


@dataclass
class Dependence(Work):
    """From a fitted model and its background `X` to each column's centred curve at `points`."""

    points: object = None

    def ours(self, model, threads):
        def explain(X):
            explainer = sq.Explainer(model, X, n_jobs=threads, progress=False)
            grid = dict(zip(explainer.feature_names, self.points.T, strict=True))
            curves = explainer.partial_dependences(grid=grid).values()
            return np.column_stack([curve.values - curve.base_value for curve in curves])

        return explain


def partial_dependence():
    X = w.hie_rows(10_000)
    # The default grid of woodelf and of scikit-learn, rounded as XGBoost rounds it.
    points = np.linspace(*np.quantile(X, [0.05, 0.95], axis=0), 100, dtype=np.float32).astype(float)
    peer = Peer("woodelf", partial(peers.woodelf_dependence, points=points))
    return Dependence(w.xgboost_model(), X, [peer], points=points)


def engineered():
    model, X = w.engineered_classifier()
    peer = Peer(
        "shap's Exact", partial(peers.shap_exact_margin, background=X[-100:]), 10, compiles=True
    )
    return Work(model, X[:1000], [peer], X[-100:])


# Each row's description, and a function that makes its work.
ROWS = {
    1: (
        "XGBoost, 300 trees, depth 6; 20,000 rows",
        lambda: Work(w.xgboost_model(), w.hie_rows(20_000), [XGBOOST(), SHAPIQ(4000, UNCHECKED)]),
    ),
    2: (
        "Model 1; 100,000 rows",
        lambda: Work(w.xgboost_model(), w.hie_rows(100_000), [Peer("woodelf", peers.woodelf)]),
    ),
    3: (
        "XGBoost, 100 trees, depth 12; 5,000 rows",
        lambda: Work(w.xgboost_model(100, 12), w.hie_rows(5000), [XGBOOST()]),
    ),
    4: (
        "Random forest, 20 full-depth trees; 2,000 rows",
        lambda: Work(
            w.forest(), w.hie_rows(2000), [SHAPIQ(300), Peer("shap", peers.shap_trees, 30)]
        ),
    ),
    5: (
        "LightGBM, 300 trees, 63 leaves; 20,000 rows",
        lambda: Work(
            w.lightgbm_model(), w.hie_rows(20_000), [Peer("LightGBM", peers.lightgbm, 2000)]
        ),
    ),
    6: (
        "CatBoost, 300 trees, depth 6; 20,000 rows",
        lambda: Work(w.catboost_model(), w.hie_rows(20_000), [Peer("CatBoost", peers.catboost)]),
    ),
    7: (
        "Model 1, one row a call, explainer built",
        lambda: Work(
            w.xgboost_model(),
            w.hie_rows(1000),
            [XGBOOST(), SHAPIQ(agreement=UNCHECKED)],
            one_row_a_call=True,
        ),
    ),
    8: (
        "Model 1, 100 background rows; 10,000 rows",
        lambda: with_background(w.xgboost_model(), 10_000, 100, "woodelf", peers.woodelf),
    ),
    9: (
        "Model 1, 10,000 background rows; 10,000 rows",
        lambda: with_background(w.xgboost_model(), 10_000, 10_000, "woodelf", peers.woodelf),
    ),
    10: (
        "Model 4, 100 background rows; 1,000 rows",
        lambda: with_background(w.forest(), 1000, 100, "shap", peers.shap_trees, 300, 0.01),
    ),
    11: ("Model 1, all pairs; 5,000 rows", pairs),
    12: ("Model 1, all triples; 1,000 rows", triples),
    13: (
        "RBF SVR, 36 columns; 200 rows",
        lambda: svr(200, Peer("shapiq", peers.shapiq_kernel, 60)),
    ),
    14: (
        "RBF SVR, 751 columns; 200 rows",
        lambda: Work(
            w.speech_svr(), w.speech()[0][:200], [Peer("exact rule", peers.exact_rule_in_numpy, 12)]
        ),
    ),
    15: ("Model 13, 20 background rows; 100 rows", svr_with_background),
    16: (
        "RBF SVC on TF-IDF, 20,000 sparse columns; 200 rows",
        lambda: Work(w.text_svc(), w.documents()[0][:200], sparse=True),
    ),
    18: ("Model 1; 1,000 rows", lambda: Work(w.xgboost_model(), w.hie_rows(1000), [XGBOOST()])),
    19: (
        "Exact probabilities of XGBoost, 200 trees, depth 5, 13 columns; 1,000 rows",
        exact_probabilities,
    ),
    20: ("Sampled probabilities of the same on 36 columns", lambda: sampled_probabilities(100)),
    21: ("Row 20 with 10,000 background rows", lambda: sampled_probabilities(10_000)),
    22: ("Exact probabilities of logistic regression; 1,000 rows", logistic_probabilities),
    23: (
        "Partial dependence of model 1, all features, 100 points; 10,000 background rows",
        partial_dependence,
    ),
    24: ("Model 19 behind five ratios and a target encoder, raw scale", engineered),
}
for row in (1, 3, 11, 18):  # row 1.5 follows row 1, and so on
    ROWS[row + 0.5] = (
        "The same in float32",
        lambda row=row: replace(ROWS[row][1](), dtype=np.float32),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=float, default=sorted(ROWS))
    warnings.simplefilter("ignore")
    print_machine("scikit-learn", "lightgbm", "catboost", "shap", "shapiq", "woodelf-explainer")
    print("xgboost", __import__("xgboost").__version__)
    print("Times are microseconds a row on one thread; * marks a peer that ran on fewer rows.")
    print_header("#", "Work", "shapquad", "Peers", "Ratio, 1 thread", "2 threads")
    for row in parser.parse_args().rows:
        title, make = ROWS[row]
        work = make()
        (own, theirs), (own_on_two, theirs_on_two) = work.compare(1), work.compare(2)
        micro = 1e6 / work.X.shape[0]
        ratios = [
            f"{number(min(times.values()) / ours)}x" if times else ""
            for ours, times in ((own, theirs), (own_on_two, theirs_on_two))
        ]
        print_row(
            "" if row % 1 else int(row),
            title,
            number(own * micro),
            work.listing(theirs, micro),
            *ratios,
        )


if __name__ == "__main__":
    main()
