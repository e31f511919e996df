"""After `python -m shapquad.precompile`, the requests that users make compile nothing."""

import subprocess
import sys

SCRIPT = """
import pkgutil, runpy, sys
from importlib import import_module
import numpy as np
from numba.core.dispatcher import Dispatcher
import shapquad as sq

runpy.run_module("shapquad.precompile", run_name="__main__")
assert not {"sklearn", "pandas", "xgboost"} & set(sys.modules)

loops = {}
for module in pkgutil.walk_packages(sq.__path__, "shapquad."):
    path = module.module_finder.find_spec(module.name).origin
    if "\\n@compiled" in open(path, encoding="utf-8").read():
        for name, loop in vars(import_module(module.name)).items():
            if isinstance(loop, Dispatcher) and loop.targetoptions.get("nogil"):
                loops[module.name, name] = loop
before = {name: len(loop.signatures) for name, loop in loops.items()}
assert len(before) > 30
assert all(before.values()), [name for name, count in before.items() if not count]

import lightgbm, pandas, xgboost
from sklearn import ensemble, linear_model, neighbors, svm

X = pandas.DataFrame(np.random.default_rng(0).normal(size=(3000, 24))).add_prefix("x")
y = (X.x0 * X.x1 + X.x2 > 0) * 1 + (X.x3 > 1)
for model in [
    xgboost.XGBClassifier(n_estimators=5, max_depth=4).fit(X, y),
    lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(X, y > 0),
    ensemble.RandomForestClassifier(2).fit(X, y > 0),
    svm.SVC().fit(X[:40], y[:40] > 0),
]:
    for n_rows in (1, 3000):
        sq.explain(model, X[:n_rows])
        sq.explain(model, X[:n_rows], X[:5], dtype=np.float32)
    sq.Explainer(model, X[:20]).interactions(X[:2])
for model in [
    xgboost.XGBClassifier(n_estimators=20).fit(X, y),
    linear_model.LogisticRegression().fit(X, y > 0),
    neighbors.KNeighborsClassifier().fit(X[:50], y[:50]),
]:
    sq.explain(model, X[:2], X[-5:], output="response", relative_error=0.1)
added = [name for name, loop in loops.items() if len(loop.signatures) > before[name]]
assert not added, added
"""


def test_every_loop_is_compiled_for_the_types_that_real_models_give_it():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
