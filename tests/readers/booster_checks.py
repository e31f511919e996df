"""Data and checks that the tests of XGBoost, LightGBM and their files share."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import shapquad as sq
from shapquad.tables import as_table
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
