"""Linear maps fold into the linear model after them, so that no column mixes features."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import decomposition as dc
from sklearn import preprocessing as pp
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.random_projection import GaussianRandomProjection, SparseRandomProjection

import shapquad as sq
from shapquad.models.products import LinearModel
from tests import twins

pytestmark = pytest.mark.filterwarnings("ignore:FastICA did not", "ignore:The number of comp")

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.gamma(2, size=(200, 5)) * [1, 2, 3, 1, 9], columns=list("abcde"))
Y = (X.a + X.b - X.c / 2 + RNG.normal(size=200)).to_numpy()
CLASSES = np.digitize(Y, [1, 4])


class Scores(PLSRegression):
    def fit_transform(self, X, y):
        return self.fit(X, y).transform(X)


MAPS = {
    "pca": dc.PCA(3),
    "whitened": dc.PCA(3, whiten=True),
    "incremental": dc.IncrementalPCA(3, whiten=True),
    "svd": dc.TruncatedSVD(3),
    "ica": dc.FastICA(3, random_state=0),
    "factors": dc.FactorAnalysis(2),
    "pls": Scores(2),
    "lda": LinearDiscriminantAnalysis(),
    "eigen": LinearDiscriminantAnalysis(solver="eigen"),
    "gaussian": GaussianRandomProjection(3, random_state=0),
    "sparse": SparseRandomProjection(3, random_state=0),
    "chain": make_pipeline(
        pp.QuantileTransformer(n_quantiles=9),
        dc.PCA(4),
        pp.RobustScaler(),
        pp.MinMaxScaler(),
        dc.TruncatedSVD(3),
        pp.MaxAbsScaler(),
        SelectKBest(k=2),
        pp.StandardScaler(),
    ),
    "columns": make_pipeline(
        ColumnTransformer(
            [
                ("bent", pp.SplineTransformer(), ["a"]),
                ("none", dc.PCA(), []),
                ("mix", make_pipeline(pp.StandardScaler(), dc.PCA(2)), ["d", "b", "c"]),
            ],
            remainder="passthrough",
            transformer_weights={"mix": -2, "bent": 3},
        ),
        pp.StandardScaler(),
    ).set_output(transform="pandas"),
    "nested": FeatureUnion(
        [
            ("mix", dc.PCA(2)),
            ("no", "drop"),
            ("same", "passthrough"),
            ("inner", make_column_transformer((dc.PCA(1), ["a", "e"]))),
        ],
        transformer_weights={"mix": 2},
    ),
}


def assert_exact(model, predict, **options):
    expected = twins.values(twins.interventional_worth(predict, X[:2], X[-4:]))
    for convert in (pd.DataFrame.copy, pl.from_pandas, pd.DataFrame.to_numpy):
        result = sq.explain(model, convert(X[:2]), convert(X[-4:]), **options)
        assert_allclose(result.values, expected, atol=1e-10)
        assert not result.calls_model


@pytest.mark.parametrize("name", MAPS)
def test_a_map_and_a_linear_model_are_a_linear_model(name):
    model = make_pipeline(clone(MAPS[name]), Ridge()).fit(X, CLASSES)
    reading = sq.read_model(model)
    assert type(reading.form) is LinearModel
    assert not reading.inputs.combinations
    assert_exact(model, model.predict)


@pytest.mark.parametrize(
    "final",
    [
        PoissonRegressor(),
        LogisticRegression(),
        CalibratedClassifierCV(LogisticRegression(), cv=2),
        LinearDiscriminantAnalysis(),
    ],
)
def test_responses(final):
    model = make_pipeline(dc.PCA(3, whiten=True), final).fit(X, CLASSES)
    assert not sq.read_model(model).inputs.combinations
    assert_exact(model, getattr(model, "predict_proba", None) or model.predict, output="response")


def test_a_ratio_before_the_map_is_the_only_mixed_column():
    ratio = pp.FunctionTransformer(lambda rows: rows.assign(ratio=rows.a / rows.b))
    model = make_pipeline(ratio, dc.PCA(3), Ridge()).fit(X, Y)
    assert_exact(model, model.predict)
    found = sq.explain(model, X[:2], X[-4:]).dependencies
    assert found == {name: (name,) for name in X} | {"ratio": ("a", "b")}


def test_a_step_that_is_not_affine_stops_the_folding():
    model = make_pipeline(dc.PCA(2), pp.MinMaxScaler(clip=True), Ridge()).fit(X[2:40], Y[2:40])
    assert sq.read_model(model).inputs.combinations
    assert_exact(model, model.predict)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_wide_probabilities_are_exact(dtype):
    rows = sparse.random_array((200, 300), density=0.1, format="csr", rng=0, dtype=dtype)
    model = make_pipeline(dc.TruncatedSVD(9), LogisticRegression()).fit(rows, Y > 3)
    result = sq.explain(model, rows[:2], rows[-3:], output="response", relative_error=0)
    assert result.exact
    assert_allclose(result.outputs, model.predict_proba(rows[:2])[:, 1], atol=1e-6)


@pytest.mark.parametrize("target", [Y, Y[:, None], np.c_[Y, X.e]])
def test_partial_least_squares_as_the_model(target):
    model = PLSRegression(2).fit(X, target)
    assert_exact(model, model.predict)
