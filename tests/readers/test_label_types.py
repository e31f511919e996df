"""Text where training had numbers or truth values, and the reverse, is refused by name."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import preprocessing
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, VotingRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq

_rng = np.random.default_rng(0)
CODES = _rng.integers(0, 2, 120)
Y = 5.0 * CODES + _rng.normal(size=120)
# The labels of training, and the same in another type.
RETYPED = {
    "integers as text": ([101, 102], ["101", "102"]),
    "floats as text": ([1.5, 2.5], ["1.5", "2.5"]),
    "truth values as text": ([False, True], ["False", "True"]),
    "text as integers": (["101", "102"], [101, 102]),
    "text as truth values": (["False", "True"], [False, True]),
}
CONTAINERS = {
    "pandas": lambda frame: frame,
    "category": lambda frame: frame.astype({"store": "category"}),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "records": lambda frame: frame.to_dict("records"),
}


def stores(labels):
    return pd.DataFrame({"size": Y.round(), "store": pd.Series(labels)[CODES].to_numpy()})


def copied(columns):
    return columns.copy()


def piped(*steps):
    prepare = make_column_transformer((make_pipeline(*steps), ["store"]))
    return make_pipeline(prepare, DecisionTreeRegressor(max_depth=2))


def one_hot():
    return preprocessing.OneHotEncoder(handle_unknown="ignore")


def histogram():
    return HistGradientBoostingRegressor(max_iter=3, categorical_features=["store"])


MODELS = {
    "histogram": histogram,
    "one-hot": lambda: piped(one_hot()),
    "ordinal": lambda: piped(
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    ),
    "target": lambda: piped(preprocessing.TargetEncoder()),
    "behind own code": lambda: piped(preprocessing.FunctionTransformer(copied), one_hot()),
    "committee": lambda: VotingRegressor([("a", piped(one_hot())), ("b", histogram())]),
}


@pytest.mark.parametrize("retyped", RETYPED)
@pytest.mark.parametrize("model", MODELS)
def test_labels_of_another_type_are_refused(model, retyped):
    right, wrong = map(stores, RETYPED[retyped])
    fitted = MODELS[model]().fit(right, Y)
    explainer = pickle.loads(pickle.dumps(sq.Explainer(fitted)))
    for contain in CONTAINERS.values():
        np.testing.assert_allclose(explainer(contain(right)).outputs, fitted.predict(right))
        for rows in (wrong, wrong[:1]):
            with pytest.raises(ValueError, match="column 'store', which now holds"):
                explainer(contain(rows))
    with pytest.raises(ValueError, match="column 'store', which now holds"):
        sq.Explainer(fitted, wrong)


@pytest.mark.parametrize(
    "explain",
    [
        lambda model, rows: sq.explain(model, rows, columns="transformed"),
        lambda model, rows: sq.TreeExplainer(model).shap_values(rows),
        lambda model, rows: sq.audit(model, rows[:1]),
    ],
)
def test_every_interface_refuses_them_even_behind_an_imputer(explain):
    model = piped(SimpleImputer(strategy="most_frequent"), one_hot()).fit(stores(["1", "2"]), Y)
    with pytest.raises(ValueError, match="column 'store', which now holds numbers"):
        explain(model, stores([1, 2]))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("fitted_on", "arriving"), [([1, 2], [1, 3]), ([1, 2], [1.0, 2.0]), (["a", "b"], ["a", "7"])]
)
def test_a_new_label_of_the_right_type_is_only_unseen(model, fitted_on, arriving):
    fitted, rows = MODELS[model]().fit(stores(fitted_on), Y), stores(arriving)
    np.testing.assert_allclose(sq.explain(fitted, rows).outputs, fitted.predict(rows))


def test_a_step_may_convert_the_type_itself():
    as_text = preprocessing.FunctionTransformer(lambda columns: columns.astype(str))
    model = piped(as_text, one_hot()).fit(stores([1, 2]), Y)
    expected = model.predict(stores([1, 2]))
    np.testing.assert_allclose(sq.explain(model, stores(["1", "2"])).outputs, expected)


def test_dates_are_labels_too():
    days = pd.to_datetime(["2020-01-01", "2021-01-01"])
    model = piped(one_hot()).fit(stores(days), Y)
    np.testing.assert_allclose(sq.explain(model, stores(days)).outputs, model.predict(stores(days)))
    with pytest.raises(ValueError, match="column 'store', which now holds text"):
        sq.explain(model, stores(days.astype(str)))
