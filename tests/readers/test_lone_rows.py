"""A single row is encoded as the pipeline's own steps would, mostly without running them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import preprocessing as steps
from sklearn.compose import make_column_transformer as by_columns
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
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


def assert_encoded_as_by_the_steps(step, training, rows):
    """Each of the rows on its own, after those before it."""
    model = make_pipeline(step, DecisionTreeRegressor()).fit(training, Y)
    transform = sq.read_model(model).inputs.encode.transform
    for at in range(len(rows)):
        row = rows[at : at + 1]
        made = transform.of_callers_rows(as_table(row)).native
        np.testing.assert_array_equal(made, step.transform(row))


def test_a_frozen_scaler_in_two_places():
    frozen = FrozenEstimator(steps.MaxAbsScaler().fit([[4.0]]))
    training = RNG.normal(size=(30, 2))
    both = by_columns((frozen, [0]), (frozen, [1]))
    assert_encoded_as_by_the_steps(both, training, np.array([[0.0, 0.0], [1.0, 2.0]]))


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_function_that_tells_the_two_zeros_apart():
    curve = make_pipeline(*map(steps.FunctionTransformer, (np.reciprocal, np.arctan)))
    assert_encoded_as_by_the_steps(curve, RNG.normal(size=(30, 1)), np.array([[0.0], [-0.0]]))


def test_a_missing_label_that_changes_the_width_in_which_a_number_is_scaled():
    """With one, a polars row reaches the steps in pandas, and then they stay in float32."""
    step = by_columns((steps.OneHotEncoder(), ["town"]), (steps.MaxAbsScaler(), ["age"]))
    model = make_pipeline(step, DecisionTreeRegressor()).fit(FRAME[["town", "age"]], Y)
    transform = sq.read_model(model).inputs.encode.transform
    rows = pl.DataFrame({"town": ["x", None, None], "age": np.float32([1, 2, 1])})
    for row in map(as_table, rows.iter_slices(1)):
        ours, theirs = transform.of_callers_rows(row), transform.of_inputs(row)
        np.testing.assert_array_equal(ours.native, theirs.native)


def test_a_gap_is_refused_in_a_column_that_only_a_selector_reads():
    rows = np.column_stack([Y, RNG.normal(size=30)])
    model = make_pipeline(SelectKBest(f_regression, k=1), DecisionTreeRegressor()).fit(rows, Y)
    explainer = sq.Explainer(model, check_additivity=False)
    explainer(rows[:1])
    with pytest.raises(ValueError, match="NaN"):
        explainer(np.array([[1.0, np.nan]]))


@pytest.mark.parametrize("cell", [{"job": "new"}, {"debt": np.inf}])
def test_what_the_steps_refuse_is_still_refused(cell):
    explainer = sq.Explainer(fitted("imputed"), check_additivity=False)
    explainer(FRAME[:1])
    with pytest.raises(ValueError, match=r"unknown|infinity"):
        explainer(FRAME[:1].assign(**cell))
