"""A user's own step and function, in a module from which a pickle can load them."""

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "debt": _rng.uniform(1, 9, 60).round(2),
        "income": _rng.integers(1, 9, 60),
        "job": _rng.choice(["chef", "nurse"], 60),
    }
)


class Ratio(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.is_fitted_ = True
        return self

    def transform(self, X):
        return pd.DataFrame({"ratio": X["debt"] / X["income"], "chef": X["job"].isin(["chef"]) * 1})


def risk(rows):
    return rows["debt"] / rows["income"] + rows["job"].str.len()


def model_of(kind):
    """A model with mixed columns or one that is called, and its function."""
    from sklearn.compose import make_column_transformer
    from sklearn.neighbors import KNeighborsRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeRegressor

    if kind == "function":
        return risk, risk
    if kind == "own step":
        model = make_pipeline(Ratio(), DecisionTreeRegressor(max_depth=4, random_state=0))
    else:
        encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
        model = make_pipeline(encoder, KNeighborsRegressor())
    return model.fit(ROWS, risk(ROWS)), model.predict


KINDS = ["function", "own step", "neighbours"]
