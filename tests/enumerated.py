"""Compares an explanation with the enumeration of a library's own predictions."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd

import shapquad as sq
from tests import twins


def assert_exact(model, predict, X, background, *, atol=1e-9, order=1, **options):
    """Values against `background`, from a model that is read and not called."""
    explainer = sq.Explainer(model, background, **options)
    worth = twins.interventional_worth(predict, X, background, options.get("background_weights"))
    result = explainer(X)
    assert not result.calls_model
    assert result.standard_errors is None
    np.testing.assert_allclose(result.values, twins.values(worth), atol=atol)
    np.testing.assert_allclose(result.base_values, worth[0], atol=atol)
    if order > 1:
        found = explainer.interactions(X, order, sq.Banzhaf(0.3))
        listed = dict(zip(found.subsets, np.moveaxis(found.values, 1, 0), strict=True))
        for subset in combinations(range(X.shape[1]), order):
            expected = twins.interaction(worth, subset, sq.Banzhaf(0.3))
            np.testing.assert_allclose(listed.get(subset, 0.0), expected, atol=atol)
    return explainer


def assert_pickles(explainer, X):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(explainer))(X).values, explainer(X).values
    )


def assert_gradient_is_banzhaf(explainer, X):
    banzhaf = explainer(X, sq.Banzhaf(0.3)).values
    np.testing.assert_allclose(explainer.gradient(X, 0.3).values, banzhaf, atol=1e-12)


def assert_exact_in_groups(model, X, background):
    """For rows of `policies`, whose first two columns form a group."""
    worth = twins.interventional_worth(model.predict, X, background, None, [0, 0, 1, 2])
    grouped = sq.explain(model, X, background, groups={"both": ["a", "b"]})
    np.testing.assert_allclose(grouped.values, twins.values(worth), atol=1e-12)


def policies(n_rows=300):
    """Three numbers and a label, and a score in which they interact."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["a", "b"])
    frame["size"], frame["job"] = rng.uniform(1, 3, n_rows), rng.choice(list("pqrs"), n_rows)
    score = frame.a * frame.b + frame["size"] * (frame.job == "q") + frame.a
    return frame, score.to_numpy() + rng.normal(size=n_rows)
