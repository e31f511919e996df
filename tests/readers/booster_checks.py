"""Data and checks that the tests of XGBoost, LightGBM and their files share."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shapquad as sq
from shapquad.data import as_table
from shapquad.models.recoding import Categories
from tests import twins


def numeric_data(n_rows=200, gaps=True):
    """Four columns, with zeros and (in the first two) NaN, and a target that depends on both."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 4))
    X[rng.random(X.shape) < 0.2] = 0
    y = X[:, 0] * X[:, 1] + X[:, 2] + 2 * (X[:, 3] == 0) + 0.3 * rng.normal(size=n_rows)
    if gaps:
        X[:, :2][rng.random((n_rows, 2)) < 0.15] = np.nan
        y += 2 * np.isnan(X[:, 0])
    return X, y


def target(kind, y):
    thirds = np.digitize(y, np.quantile(y, [0.25, 0.6]))
    return {
        "real": y,
        "positive": np.exp(y / 3),
        "share": 1 / (1 + np.exp(-y)),
        "binary": (thirds == 2).astype(int),
        "classes": thirds,
        "two targets": np.c_[y, -2 * np.abs(y)],
        "two labels": np.c_[thirds == 2, thirds == 1].astype(int),
    }[kind]


def labelled_data(sizes=(10, 20, 40), towns=("ash", "elm", "oak", "yew")):
    """A number, text labels with gaps, and whole-number labels; levels are not in sorted order."""
    rng = np.random.default_rng(1)
    town, size = rng.integers(-1, len(towns), 300), rng.integers(0, len(sizes), 300)
    X = pd.DataFrame(
        {
            "floor area": rng.normal(size=300),
            "town": pd.Categorical.from_codes(town, towns[::-1]),
            "size": pd.Categorical.from_codes(size, sizes),
        }
    )
    effect = rng.normal(size=len(towns) + 1)
    return X, X["floor area"].to_numpy() + 3 * effect[town] + 2 * (size == 1)


def _as_text(X):
    return X.astype({"town": object, "size": int})


def _as_polars(X):
    columns = _as_text(X).replace({np.nan: None}).to_dict("list")
    return pl.DataFrame(columns)


LABEL_CONTAINERS = {
    "as fitted": lambda X: X,
    "other level order": lambda X: X.assign(
        **{c: X[c].cat.reorder_categories(X[c].cat.categories[::-1]) for c in ("town", "size")}
    ),
    "an unused new level": lambda X: X.assign(town=X["town"].cat.add_categories("fir")),
    "narrow integer levels": lambda X: X.assign(size=X["size"].astype("int8").astype("category")),
    "text": lambda X: X.astype({"town": "string"}),
    "text and integers": _as_text,
    "records": lambda X: _as_text(X).to_dict("records"),
    "numbers as objects": lambda X: _as_text(X).astype(object),
    "polars text": _as_polars,
    "polars categories": lambda X: _as_polars(X).cast({"town": pl.Categorical}),
    "arrow": lambda X: pa.Table.from_pandas(X, preserve_index=False),
}


def _categories(frame):
    return frame.astype({"label": "category"})


# The ways to hold a frame whose column "label" has plain values.
CONTAINERS = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype({"label": object}),
    "category": _categories,
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "arrow dictionary": lambda frame: pa.table(_categories(frame)),
    "records": lambda frame: frame.to_dict("records"),
}


def data_with(labels):
    """A number and a column "label" of these values in turn, and a target that needs both."""
    x, position = np.random.default_rng(2).normal(size=120), np.arange(120) % len(labels)
    frame = pd.DataFrame({"x": x, "label": [labels[i] for i in position]})
    return frame, x + 5 * (position == 1) - 3 * (position == 0)


def assert_label_refused(model, rows, column="label"):
    """With or without the guard, which sees only a few rows."""
    for check in (True, False):
        with pytest.raises(ValueError, match=f"column '{column}'") as refusal:
            sq.explain(model, rows, check_additivity=check)
        assert not isinstance(refusal.value, sq.AdditivityError)


def assert_kept_through(change, model, rows):
    """Explainers answer as before `change`, whether or not they were used before it."""
    unused, used = sq.Explainer(model), sq.Explainer(model)
    before = used(rows)
    change()
    assert not np.allclose(sq.Explainer(model).predict(rows), before.outputs)
    for explainer in (unused, used):
        for _ in range(3):  # the guard checks every call of 32 rows or more
            after = explainer(rows)
            np.testing.assert_array_equal(after.values, before.values)
            np.testing.assert_array_equal(after.base_values, before.base_values)


def assert_wrong_codes_show(model, rows, monkeypatch):
    """The guard notices if we give each label the code of another."""
    recode = Categories.__call__

    def shifted(self, table, column):
        return (recode(self, table, column) + 1) % len(self.codes)

    monkeypatch.setattr(Categories, "__call__", shifted)
    with pytest.raises(sq.AdditivityError):
        sq.explain(model, rows)


def codes(X):
    coded = X.assign(**{c: X[c].cat.codes.replace(-1, np.nan) for c in X.select_dtypes("category")})
    return coded.to_numpy(float)


def rows_at_thresholds(model, X):
    """Rows on each threshold, and one float32 and one float64 step to either side."""
    reading = sq.read_model(model)
    form, rows = reading.form, []
    splits = np.flatnonzero((form.left >= 0) & (np.abs(form.threshold) < 1e30))
    for position, node in enumerate(splits[:25]):
        for width in (np.float32, np.float64):
            at = width(form.threshold[node])
            for x in (np.nextafter(at, width(-np.inf)), at, np.nextafter(at, width(np.inf))):
                rows.append(X[position].copy())
                rows[-1][reading.sources[form.feature[node]]] = x
    return np.array(rows)


def assert_read(model, X, expected):
    """The form, the guard's reference, their pickles and an explanation all give `expected`."""
    reading = sq.read_model(model)
    tolerance = 2e-5 if reading.precision == np.float32 else 1e-12
    for copy in (reading, pickle.loads(pickle.dumps(reading))):
        for output in (twins.predict(copy, X), copy.own_output(as_table(X))):
            assert output.shape == expected.shape
            np.testing.assert_allclose(output, expected, rtol=tolerance, atol=tolerance)
    explanation = sq.explain(reading, X)
    total = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(total, expected, rtol=tolerance, atol=tolerance)


def assert_explained(model, X, values):
    """`sq.explain`, with its guard, gives `values`."""
    np.testing.assert_allclose(sq.explain(model, X).values, values, rtol=0, atol=1e-11)


def response(model, X):
    raw = twins.predict(model, X)
    return sq.read_model(model).link(raw.reshape(len(raw), -1)).reshape(raw.shape)
