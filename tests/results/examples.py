"""Small results built by hand, so that the right answers can be read off."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse

import shapquad as sq

APPLICANTS = {
    "Income": [129.0, None, 1234567.8, 0.25],
    "Job": ["freelance", "fixed", None, "fixed"],
    "Age": [30, 58, 46, 24],
}
VALUES = np.array([[0.5, -2.0, 1.0], [3.0, 0.0, 0.0], [-1.0, 0.25, -0.5], [0.0, 0.0, 0.0]])

CONTAINERS = {
    "pandas": lambda: pd.DataFrame(APPLICANTS, index=pd.Index([40, 30, 20, 10], name="id")),
    "categories": lambda: pd.DataFrame(APPLICANTS).astype({"Job": "category"}),
    "nullable": lambda: pd.DataFrame(APPLICANTS).convert_dtypes(),
    "pandas-arrow": lambda: pd.DataFrame(APPLICANTS).convert_dtypes(dtype_backend="pyarrow"),
    "polars": lambda: pl.DataFrame(APPLICANTS),
    "pyarrow": lambda: pa.table(APPLICANTS),
    "objects": lambda: np.array(list(APPLICANTS.values()), dtype=object).T,
}


def explanation(values, data=None, **fields):
    defaults = {
        "base_values": np.full((values.shape[0], *values.shape[2:]), 10.0),
        "feature_names": [f"x{j}" for j in range(values.shape[1])],
        "row_index": data.index if isinstance(data, pd.DataFrame) else None,
        "game": "path-dependent",
        "index": sq.Shapley(),
    }
    return sq.Explanation(values=values, data=data, **(defaults | fields))


def applicants(container="pandas", values=VALUES, **fields):
    fields = {"feature_names": list(APPLICANTS)} | fields
    return explanation(values, CONTAINERS[container](), **fields)


def with_classes(labels, container="pandas", **fields):
    """Class c has the applicants' values times c + 1."""
    values = VALUES[:, :, None] * np.arange(1, len(labels) + 1)
    fields = {"output_names": list(labels), "is_classifier": True} | fields
    return applicants(container, values, **fields)


def as_sparse(values):
    return sparse.csr_array(values) if values.ndim == 2 else sparse.coo_array(values)


def crowd(n_rows=300, **fields):
    """Random rows with gaps, text, a flag and a group of two columns."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "Income": np.where(rng.random(n_rows) < 0.1, np.nan, rng.gamma(3, 50, n_rows)),
            "Job": rng.choice(np.array(["fixed", "freelance", "part time", None]), n_rows),
            "Owner": rng.random(n_rows) < 0.5,
            "lat": rng.normal(size=n_rows),
            "lon": rng.normal(size=n_rows),
        }
    )
    defaults = {
        "feature_names": ["Income", "Job", "Owner", "Place"],
        "feature_columns": [(0,), (1,), (2,), (3, 4)],
    }
    values = rng.normal(size=(n_rows, 4)) * [4, 3, 2, 1]
    return explanation(values, data, **(defaults | fields))


def pairs(outputs=(), aggregated=False, **fields):
    """Interactions of the applicants, without the pair (0, 2)."""
    rng = np.random.default_rng(0)
    subsets = [(0,), (1,), (2,)] * aggregated + [(0, 1), (1, 2)]
    data = CONTAINERS["pandas"]()
    defaults = {
        "order": 2,
        "subsets": subsets,
        "values": rng.normal(size=(4, len(subsets), *outputs)),
        "feature_values": None if aggregated else rng.normal(size=(4, 3, *outputs)),
        "base_values": np.zeros((4, *outputs)),
        "data": data,
        "row_index": data.index,
        "feature_names": list(APPLICANTS),
        "game": "path-dependent",
        "index": sq.Shapley(),
    }
    return sq.Interactions(aggregated=aggregated, **(defaults | fields))


def triples():
    subsets = list(itertools.combinations(range(3), 3))
    return pairs(order=3, subsets=subsets, values=np.ones((4, 1)), feature_values=None)


def curve(**fields):
    """Feature j's credit is VALUES[:, j] * 3 t^2, so its area is VALUES[:, j]."""
    t = np.linspace(0, 1, 21)
    nodes, weights = 0.5 + np.array([-1, 1]) / 12**0.5, np.array([0.5, 0.5])
    defaults = {"feature_names": list(APPLICANTS), "game": "path-dependent", "index": sq.Shapley()}
    return sq.CreditCurve(
        t=t,
        values=VALUES[:, :, None] * 3 * t**2,
        nodes=nodes,
        weights=weights,
        node_values=VALUES[:, :, None] * 3 * nodes**2,
        base_values=np.zeros(4),
        data=CONTAINERS["polars"](),
        **(defaults | fields),
    )
