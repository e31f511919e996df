"""A binary classifier with one score, shown for its negative class."""

from dataclasses import replace

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import shapquad as sq

X = np.random.default_rng(0).normal(size=(60, 3))
IS_BAD = X[:, 0] * X[:, 1] + X[:, 2] > 0


def fit(model, labels=("bad", "good"), **options):
    return sq.Explainer(model.fit(X, np.where(IS_BAD, *labels)), X[:10], **options)


def booster():
    return GradientBoostingClassifier(n_estimators=4, max_depth=2, random_state=0)


@pytest.mark.parametrize("output", ["raw", "response"])
@pytest.mark.parametrize(
    "model",
    [
        booster(),
        AdaBoostClassifier(n_estimators=4),
        LogisticRegression(tol=1e-12),
        LGBMClassifier(n_estimators=4, sigmoid=2, min_child_samples=5, verbose=-1),
    ],
)
def test_it_is_the_model_fitted_with_the_classes_swapped(model, output):
    explainer = fit(model, output=output)
    bad = explainer(X)[:, :2, "bad"]
    swapped = fit(model, ("bad", "able"), output=output)(X)[:, :2]
    assert bad.output_names == swapped.output_names == ["bad"]
    for field in ("values", "base_values", "outputs"):
        np.testing.assert_allclose(getattr(bad, field), getattr(swapped, field), atol=1e-9)


def test_other_results_are_mirrored_too():
    explainer, swapped = fit(booster()), fit(booster(), ("bad", "able"))
    for call, fields in {
        "interactions": ("values", "feature_values"),
        "gradient": ("values", "value"),
        "credit_curve": ("values", "areas"),
        "rank": ("values",),
    }.items():
        bad = getattr(explainer, call)(X[:5]).single_output("bad")
        expected = getattr(swapped, call)(X[:5])
        for field in fields:
            np.testing.assert_allclose(getattr(bad, field), getattr(expected, field), atol=1e-9)
    sparse = explainer(X, sparse=True).single_output("bad")
    np.testing.assert_allclose(sparse.values.toarray(), swapped(X).values, atol=1e-9)


def test_what_is_unclear_is_refused():
    explainer = fit(booster(), (1, 2))
    result = explainer(X)
    with pytest.raises(ValueError, match="a name or a position"):
        result[:, :, 1]
    with pytest.raises(ValueError, match=r"can be shown for \[1, 2\]"):
        result.single_output(3)
    with pytest.raises(ValueError, match="only one output"):
        replace(result, scale="prediction", class_total=None).single_output(1)
