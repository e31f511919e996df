"""A single row is encoded as the pipeline's own steps would, mostly without running them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import preprocessing as steps
from sklearn.compose import make_column_transformer as by_columns
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.data import as_table
from shapquad.data.convert import as_dense
from shapquad.readers.sklearn.pipelines.transform import Transform

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "job": RNG.choice(["a", "b", "c"], 30),
        "town": pd.Categorical(RNG.choice(["x", "y", None], 30)),
        "age": RNG.integers(90, size=30),
        "debt": np.where(RNG.random(30) < 0.2, np.nan, RNG.normal(size=30)),
    }
)
FRAME.loc[0, ["age", "debt"]] = 0  # which a wrong factor would leave as it is
Y, LABELS, NUMBERS = RNG.normal(size=30), ["job", "town"], ["age", "debt"]


def beside_labels(*of_numbers, **options):
    numbers = make_pipeline(SimpleImputer(), *of_numbers)
    return by_columns((steps.OneHotEncoder(), LABELS), (numbers, NUMBERS)).set_params(**options)


QUICK = {
    "imputed": [by_columns((steps.OrdinalEncoder(), LABELS), remainder=SimpleImputer())],
    "passed on": [by_columns((steps.OrdinalEncoder(), LABELS), remainder="passthrough")],
    "scaled twice": [beside_labels(steps.RobustScaler()), steps.MinMaxScaler()],
    "selected": [beside_labels(steps.StandardScaler()), SelectKBest(f_regression, k=5)],
    "sparse": [beside_labels(steps.MaxAbsScaler(), sparse_threshold=1)],
}
OTHERS = {
    "weighted": [beside_labels(transformer_weights={"pipeline": 3})],
    "clipped": [beside_labels(steps.MinMaxScaler(clip=True))],
    "scaled when sparse": [beside_labels(sparse_threshold=1), steps.MaxAbsScaler()],
    "curved": [beside_labels(steps.FunctionTransformer(np.sin))],
    "copied": [by_columns((steps.MaxAbsScaler(), NUMBERS), ("passthrough", ["age"]))],
    "united": [beside_labels(make_union(steps.MaxAbsScaler(), steps.StandardScaler()))],
    "flagged": [by_columns((SimpleImputer(add_indicator=True), NUMBERS))],
    "frame": [by_columns((steps.StandardScaler(), NUMBERS)).set_output(transform="pandas")],
}
CONTAINERS = {
    "pandas": lambda row: row,
    "float32": lambda row: row.astype(dict.fromkeys(NUMBERS, np.float32)),
    "records": lambda row: row.to_dict("records"),
    "polars": pl.from_pandas,
}


def fitted(name):
    return make_pipeline(*(QUICK | OTHERS)[name], DecisionTreeRegressor()).fit(FRAME, Y)


@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_lone_rows_get_the_very_numbers_that_the_steps_make(name):
    transform = sq.read_model(fitted(name)).inputs.encode.transform
    for at in range(16):
        for contain in CONTAINERS.values():
            row = as_table(contain(FRAME[at : at + 1]))
            ours, theirs = transform.of_callers_rows(row), transform.of_inputs(row)
            assert (type(ours), ours.signature) == (type(theirs), theirs.signature)
            np.testing.assert_array_equal(as_dense(ours.native), as_dense(theirs.native))


@pytest.mark.parametrize("name", QUICK)
def test_new_numbers_with_known_labels_do_not_run_the_steps(name, monkeypatch):
    explainer = pickle.loads(pickle.dumps(sq.Explainer(fitted(name), check_additivity=False)))
    row = FRAME[:1].assign(age=33, debt=0.7)
    expected = explainer(pd.concat([row, row])).values[:1]
    explainer(FRAME[:1])
    monkeypatch.setattr(Transform, "_run", None)
    np.testing.assert_allclose(explainer(row).values, expected, atol=1e-12)


@pytest.mark.parametrize("cell", [{"job": "new"}, {"debt": np.inf}])
def test_what_the_steps_refuse_is_still_refused(cell):
    explainer = sq.Explainer(fitted("imputed"), check_additivity=False)
    explainer(FRAME[:1])
    with pytest.raises(ValueError, match=r"unknown|infinity"):
        explainer(FRAME[:1].assign(**cell))
