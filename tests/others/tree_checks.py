"""What every reader of another library's trees must do."""

import pickle

import numpy as np
import pandas as pd

import shapquad as sq
from tests import twins

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(240, 4)), columns=list("abcd"))
Y = (X.a * X.b + X.c + 0.2 * RNG.normal(size=len(X))).to_numpy()
TREATED = RNG.integers(0, 2, len(X))


def assert_exact(model, function, data=X, *, output="raw", is_sum=True):
    """Compare with enumeration of the library's `function`, after a trip through pickle.

    A sum is also compared without a background.
    """
    rows, background = data[:3], data[-6:]
    explainer = sq.Explainer(model, background, output=output, relative_error=0)
    explainer(rows)  # for the guard, which some models lose with a pickle
    result = pickle.loads(pickle.dumps(explainer))(rows)
    expected = twins.values(twins.interventional_worth(function, rows, background))
    assert abs(expected).max() > 1e-3
    np.testing.assert_allclose(result.values, expected, atol=1e-9)
    assert result.exact
    assert not result.calls_model
    assert explainer.is_additive == is_sum
    if is_sum:
        alone = sq.Explainer(model, output=output)(data)
        totals = alone.values.sum(axis=1) + alone.base_values
        np.testing.assert_allclose(totals, function(data), atol=1e-9)
    return result


def assert_called(model, function, data=X):
    rows, background = data[:2], data[-4:]
    result = sq.explain(model, rows, background)
    expected = twins.values(twins.interventional_worth(function, rows, background))
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    assert result.calls_model
