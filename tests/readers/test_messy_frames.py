"""A frame with gaps in every type is explained alike in whichever container it arrives."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import shapquad as sq
from shapquad.data import as_table
from shapquad.results.feature_data import has_order

CUSTOMERS = pd.DataFrame(
    {
        "plan": [np.nan, "basic", "pro", "basic", np.nan, "pro"],
        "age": pd.array([45, None, 30, 61, None, 22], "Int64"),
        "auto_pay": pd.array([None, True, False, None, True, False], "boolean"),
        "spend": [10.0, 25.0, np.nan, 7.0, 40.0, 18.0],
        "calls": [0, 3, 1, 2, 5, 1],
    }
)
CONTAINERS = {
    "series": lambda row: row.iloc[0],
    "dictionary": lambda row: row.iloc[0].to_dict(),
    "records": lambda row: row.to_dict("records"),
    "polars": pl.from_pandas,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_row_with_gaps_passes_through_the_users_own_step(container):
    model = make_pipeline(
        FunctionTransformer(lambda X: X.assign(per_call=X["spend"] / (1 + X["calls"]))),
        make_column_transformer((OneHotEncoder(), ["plan"]), remainder=SimpleImputer()),
        Ridge(),
    ).fit(CUSTOMERS, np.arange(6.0))
    explainer = sq.Explainer(model, CUSTOMERS)
    for at, expected in enumerate(explainer(CUSTOMERS[:3]).values):
        row = CONTAINERS[container](CUSTOMERS.iloc[[at]])
        assert_allclose(explainer(row).values[0], expected, atol=1e-12)


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_intervals_that_the_rows_library_cannot_hold_are_refused_by_name(library):
    background = pd.DataFrame({"calls": [0, 3], "band": pd.cut([1, 7], [0, 5, 10])})
    rows = pl.DataFrame({"calls": [1], "band": ["(0, 5]"]})
    rows = rows if library == "polars" else rows.to_arrow()
    with pytest.raises(ValueError, match="column 'band' has types in them that cannot be joined"):
        sq.explain(lambda X: np.asarray(X["calls"]) ** 2, rows, background)


def test_dates_have_an_order_in_any_type():
    days = pd.to_datetime([None, "2024-03-01"])
    table = as_table(pd.DataFrame({"zoned": days.tz_localize("UTC"), "objects": days.date}))
    assert has_order(table, 0)
    assert has_order(table, 1)
