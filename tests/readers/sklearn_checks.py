"""Data and checks that the tests of scikit-learn's trees and wrappers share."""

import pickle
import warnings

import numpy as np
import pandas as pd

import shapquad as sq
from shapquad.data import as_table
from tests import twins

_rng = np.random.default_rng(0)
X = _rng.normal(size=(150, 4))
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * _rng.normal(size=len(X))
TARGETS = {
    "real": SIGNAL,
    "positive": np.exp(SIGNAL / 2),
    "two reals": np.column_stack([SIGNAL, X[:, 3] ** 2]),
    "binary": np.where(SIGNAL > 0.2, "yes", "no"),
    "bit": (SIGNAL > 0.2).astype(int),
    "three": np.array(["b", "c", "a"])[np.digitize(SIGNAL, [-0.5, 0.7])],
    "three codes": np.digitize(SIGNAL, [-0.5, 0.7]),
    "two labels": np.column_stack([np.digitize(SIGNAL, [-0.5, 0.7]), X[:, 3] > 0]),
    "tags": np.column_stack([SIGNAL > 0, X[:, 3] > 0, np.zeros(len(X))]).astype(int),
}
FRAME = pd.DataFrame(X, columns=["a", "b b", "c", "d"])


def flat(output):
    return np.column_stack(output) if isinstance(output, list) else np.asarray(output)


def check(model, rows, raw, response=None, atol=1e-11):
    """Our reading of `model` gives `raw` and `response`, and enumeration's Shapley values."""
    reading = pickle.loads(pickle.dumps(sq.read_model(model)))
    raw = flat(raw)
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*(_more_tags|force_all_finite)")  # LightGBM 4.5's own
        outputs = twins.predict(reading, rows), np.asarray(reading.own_output(as_table(rows)))
    for ours in outputs:
        assert ours.shape == raw.shape
        np.testing.assert_allclose(ours, raw, rtol=0, atol=atol)
    if response is not None:
        linked = reading.link(raw.reshape(len(raw), -1))
        np.testing.assert_allclose(linked, flat(response).reshape(linked.shape), rtol=0, atol=atol)
    explanation = sq.explain(reading, rows)
    total = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(total, raw, rtol=0, atol=atol)
    if reading.n_inputs <= 5:
        worth = twins.path_dependent_worth(reading, as_table(rows).rows(slice(2)))
        np.testing.assert_allclose(explanation.values[:2], twins.values(worth), rtol=0, atol=1e-11)
    if reading.output_names is not None:
        assert len(reading.output_names) == reading.form.n_outputs
    return reading
