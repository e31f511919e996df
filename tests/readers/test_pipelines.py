import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import feature_selection as fs
from sklearn import preprocessing as pp
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline, make_union
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import validate_data

import shapquad as sq
from shapquad.data import as_table
from shapquad.readers.sklearn import pipelines
from shapquad.releases import is_before
from tests import twins

pytestmark = pytest.mark.filterwarnings("ignore:Skipping features", "ignore:Found unknown")

rng = np.random.default_rng(0)
N = 150
X = pd.DataFrame(
    {
        "age": rng.uniform(1, 9, N),
        "job": rng.choice(["a", "b", "c", "d", "e"], N, p=[0.4, 0.3, 0.22, 0.04, 0.04]),
        "debt": np.where(rng.random(N) < 0.2, np.nan, rng.normal(size=N)),
        "kids": rng.integers(0, 4, N),
        "home": pd.Series(rng.choice(["own", "rent"], N)).where(rng.random(N) < 0.8),
        "note": [" ".join(rng.choice(["late", "paid", "new", "old"], 3)) for _ in range(N)],
    }
)
y = (
    X.age * (X.job == "a") + 3 * X.debt.fillna(2) + X.kids + 3 * X.home.isna()
    + 2 * X.note.str.contains("late") + rng.normal(size=N)
).to_numpy()  # fmt: skip
WHOLE, LABELS = ["age", "kids"], ["job", "home"]
NUMBERS = X[["age", "debt", "kids"]]


def forest():
    return RandomForestRegressor(3, max_depth=7, max_features=0.5, random_state=0)


def on(columns, *steps):
    """These steps on some columns, between two that are passed through."""
    return make_column_transformer(
        ("passthrough", ["kids"]), (make_pipeline(*steps), columns), ("passthrough", ["age"])
    )


def one_hot(**options):
    return pp.OneHotEncoder(handle_unknown="ignore", **options)


def usual(sparse_output=False):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), pp.StandardScaler())
    labels = make_pipeline(
        SimpleImputer(strategy="most_frequent"), one_hot(sparse_output=sparse_output)
    )
    return make_column_transformer(
        (numbers, ["debt", "age"]), (labels, LABELS), ("passthrough", ["kids"]), sparse_threshold=1
    )


def powers(rows):
    return np.column_stack([np.asarray(rows) ** power for power in (1, 2, 3)])


def pandas_length(frame):
    return frame["note"].str.len().to_frame()


def polars_length(frame):
    return frame.select(pl.col("note").str.len_chars())


class Centred(pp.StandardScaler):
    def transform(self, X):
        scaled = super().transform(X)
        return scaled - scaled.mean(axis=1, keepdims=True)


class Renamed(pp.StandardScaler):
    def describe(self):
        return "adds a method, and replaces none"


class LastColumn(fs.SelectorMixin, BaseEstimator):
    def fit(self, X, y=None):
        validate_data(self, X)
        return self

    def _get_support_mask(self):
        return np.arange(self.n_features_in_) == self.n_features_in_ - 1


class Silent(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.fitted_ = True
        return self

    def transform(self, X):
        return powers(X)


TRANSFORMERS = {
    "usual": usual(),
    "sparse": usual(sparse_output=True),
    **{
        f"{library} output": usual().set_output(transform=library)
        for library in ("pandas", "polars")
    },
    **{
        type(step).__name__: on(WHOLE, step)
        for step in (
            pp.MinMaxScaler(),
            pp.MaxAbsScaler(),
            pp.RobustScaler(),
            pp.PowerTransformer(),
            pp.QuantileTransformer(n_quantiles=9),
            pp.Binarizer(threshold=2),
            pp.SplineTransformer(n_knots=3, include_bias=False),
            pp.KBinsDiscretizer([4, 2], strategy="uniform"),
            pp.FunctionTransformer(np.log1p),
            pp.PolynomialFeatures(1),
            Renamed(),
        )
    },
    "ordinal bins": on(WHOLE, pp.KBinsDiscretizer(3, encode="ordinal", strategy="uniform")),
    "periodic splines": on(WHOLE, pp.SplineTransformer(extrapolation="periodic")),
    "indicator": on(["age", "debt", "kids"], MissingIndicator()),
    "all indicators": on(["age", "debt"], MissingIndicator(features="all")),
    "drop first": on(LABELS, pp.OneHotEncoder(drop="first", min_frequency=15)),
    "drop binary": on(LABELS, SimpleImputer(strategy="most_frequent"), one_hot(drop="if_binary")),
    "max categories": on(["job", "kids", "home"], one_hot(max_categories=3)),
    "ordinal": on(LABELS, pp.OrdinalEncoder(encoded_missing_value=-1)),
    "target": on(LABELS, pp.TargetEncoder()),
    "best": make_pipeline(usual(), fs.SelectKBest(fs.f_regression, k=5)),
    "variance": make_pipeline(usual(True), fs.VarianceThreshold(0.1)),
    "elimination": make_pipeline(usual(), "passthrough", fs.RFE(Ridge(), step=3)),
    "own selector": on(WHOLE, LastColumn()),
    "text": on("note", CountVectorizer(), TruncatedSVD(2, random_state=0), pp.Normalizer()),
    "one column, opaque": on(["age"], Silent(), PCA(2), pp.StandardScaler()),
    "one column, products": on(["job"], one_hot(), pp.PolynomialFeatures(2)),
    "union": on(
        ["debt", "age"],
        FeatureUnion(
            [
                ("no", "drop"),
                ("a", SimpleImputer()),
                ("b", MissingIndicator()),
                ("c", "passthrough"),
            ],
            transformer_weights={"a": 2},
        ),
    ),
    "union first": FeatureUnion(
        [("no", "drop"), ("a", usual()), ("b", on("note", TfidfVectorizer()))]
    ),
    "selectors": ColumnTransformer(
        [
            ("slice", pp.StandardScaler(), slice("debt", "kids")),
            ("mask", one_hot(), np.isin(X.columns, LABELS)),
            ("positions", pp.MinMaxScaler(), [-3, 0]),
            ("callable", pp.RobustScaler(), make_column_selector(dtype_include="integer")),
            ("nothing", PCA(), []),
            ("dropped", "drop", ["job"]),
        ],
        remainder=pp.OrdinalEncoder(),
        transformer_weights={"slice": -2},
    ),
    "remainder": make_column_transformer(("drop", [*LABELS, "note"]), remainder="passthrough"),
    "nested by name": make_pipeline(
        usual().set_output(transform="pandas").set_params(verbose_feature_names_out=False),
        make_column_transformer((pp.SplineTransformer(), ["age", "kids"]), remainder="passthrough"),
    ),
    "mixed and unread": make_pipeline(
        on(["age", "kids"], PCA()), make_column_transformer(("passthrough", [3, 0]))
    ),
}


def dense(matrix):
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix, float)


def assert_lineage(pipeline, data):
    """Shuffling one raw column may change only the columns that are credited to it."""
    reading = pipelines.read(pipeline)
    before = dense(reading.encode(as_table(data)))
    has_changed = np.zeros(before.shape[1], bool)
    for position, name in enumerate(data):
        after = dense(reading.encode(as_table(data.assign(**{name: np.roll(data[name], 1)}))))
        changed = ~np.isclose(before, after, equal_nan=True).all(axis=0)
        assert set(reading.sources[changed]) <= {position}
        has_changed |= changed
    assert has_changed.all()


def assert_exact(pipeline, data, predict=None, **options):
    rows, background = data[:3], data[3:8]
    worth = twins.interventional_worth(predict or pipeline.predict, rows, background)
    explanation = sq.explain(pipeline, rows, background, **options)
    assert_allclose(explanation.values, twins.values(worth), atol=1e-5)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_values_are_those_of_the_game_over_raw_columns(name):
    pipeline = make_pipeline(clone(TRANSFORMERS[name]), forest()).fit(X, y)
    assert_allclose(twins.predict(pipeline, X[:20]), pipeline.predict(X[:20]))
    assert_lineage(pipeline, X)
    assert_exact(pipeline, X)


PER_COLUMN = [
    pp.StandardScaler(),
    pp.SplineTransformer(n_knots=2, degree=1),
    pp.KBinsDiscretizer(2, encode="onehot-dense", strategy="uniform"),
    fs.SelectPercentile(fs.f_regression, percentile=80),
]
NESTED = st.recursive(
    st.sampled_from(PER_COLUMN).map(clone),
    lambda steps: st.one_of(
        st.builds(make_pipeline, steps, steps),
        st.builds(make_union, steps, steps),
        steps.map(lambda s: make_column_transformer((s, [-1]), remainder="passthrough")),
    ),
    max_leaves=4,
)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=10)
@given(NESTED)
def test_lineage_through_any_nesting(steps):
    data = NUMBERS.fillna(2)
    pipeline = make_pipeline(make_union(clone(steps), pp.MinMaxScaler()), forest())
    try:
        pipeline.fit(data, y)
    except ValueError:  # a selector left nothing for the next step
        return
    assert_lineage(pipeline, data)


def test_without_a_background_dummies_are_one_player():
    pipeline = make_pipeline(usual(), forest()).fit(X, y)
    players = np.array([2, 0, 2, 1, 1, 1, 1, 1, 4, 4, 3])
    worth = twins.path_dependent_worth(pipeline[-1], pipeline[0].transform(X[:4]), players)
    explanation = sq.explain(pipeline, X[:4])
    assert list(explanation.feature_names) == list(X)
    assert_allclose(explanation.values, np.c_[twins.values(worth), np.zeros(4)], atol=1e-12)


@pytest.mark.parametrize("keep", [False, True])
def test_columns_that_were_empty_in_training(keep):
    data = NUMBERS.assign(age=np.nan, more=X.age)
    imputer = SimpleImputer(add_indicator=True, keep_empty_features=keep)
    assert_lineage(make_pipeline(imputer, forest()).fit(data, y), data)


def test_multiclass_target_encoding():
    classes = np.array(["low", "mid", "top"])[np.digitize(y, np.quantile(y, [0.3, 0.6]))]
    model = DecisionTreeClassifier(max_depth=6, random_state=0)
    pipeline = make_pipeline(on(LABELS, pp.TargetEncoder()), model).fit(X, classes)
    assert_lineage(pipeline, X)
    assert_exact(pipeline, X, pipeline.predict_proba)


def last_step(name):
    if name == "xgboost":
        return pytest.importorskip(name).XGBRegressor(n_estimators=4, max_depth=4)
    if name == "lightgbm":
        return pytest.importorskip(name).LGBMRegressor(n_estimators=4, verbose=-1)
    if name == "catboost":
        return pytest.importorskip(name).CatBoostRegressor(4, verbose=0, allow_writing_files=False)
    return {"svr": SVR(), "ridge": Ridge(), "nested": make_pipeline(pp.MaxAbsScaler(), forest())}[
        name
    ]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("sparse_output", [False, True])
@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost", "svr", "ridge", "nested"])
def test_any_last_step(name, sparse_output):
    assert_exact(make_pipeline(usual(sparse_output), last_step(name)).fit(X, y), X)


def test_combinations_of_transformed_columns_become_combinations_of_raw_ones():
    both = make_union(pp.StandardScaler(), pp.MinMaxScaler())
    inner = sq.read_model(forest().fit(np.tile(X[WHOLE], 2), y))
    # Transformed columns 0 and 2 are both made from age; 4 to 6 stand for the combinations.
    inner = replace(
        inner,
        inputs=replace(
            inner.inputs, sources=np.array([3, 4, 5, 6]), combinations=((0, 2), (1, 2), (0, 3))
        ),
    )
    reading = pipelines.read(Pipeline([("both", both.fit(X[WHOLE])), ("model", inner)]))
    assert reading.sources.tolist() == [1, 0, 2, 2]
    assert reading.inputs.combinations == ((0, 1),)


def test_exact_response_is_over_raw_columns_too():
    pipeline = make_pipeline(on(["age"], pp.PolynomialFeatures()), PoissonRegressor())
    assert_exact(pipeline.fit(X, np.abs(y)), X, output="response")


def test_categories_reach_the_last_step():
    data = X.astype({"job": "category"})
    steps = make_column_transformer((SimpleImputer(), ["debt"]), ("passthrough", ["job", "age"]))
    model = HistGradientBoostingRegressor(max_iter=4, categorical_features="from_dtype")
    pipeline = make_pipeline(steps.set_output(transform="pandas"), model).fit(data, y)
    assert_exact(pipeline, data)
    for other in (X, pl.from_pandas(data), pa.table(data)):
        assert_allclose(twins.predict(pipeline, other[:9]), pipeline.predict(data[:9]))


CONTAINERS = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "pandas on arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "categories": lambda frame: frame.astype(dict.fromkeys(LABELS, "category")),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "numpy": lambda frame: frame.to_numpy(),
    "lists": lambda frame: [list(row) for row in pl.from_pandas(frame).rows()],
}


POLARS = pytest.param(
    "polars",
    marks=pytest.mark.skipif(
        is_before("sklearn", "1.7"), reason="scikit-learn cannot stack polars beside sparse output"
    ),
)


@pytest.mark.parametrize("fitted_on", ["pandas", POLARS, "numpy"])
@pytest.mark.parametrize("imputes", [False, True])
def test_any_container_whatever_it_was_fitted_on(fitted_on, imputes):
    labels = [SimpleImputer(strategy="constant")] * imputes + [pp.OneHotEncoder()]
    steps = make_column_transformer(
        (make_pipeline(*labels), [1, 4]), (pp.StandardScaler(), [0]), ("passthrough", [2, 3])
    )
    training = CONTAINERS[fitted_on](X)
    pipeline = make_pipeline(steps, forest()).fit(training, y)
    expected, reading = pipeline.predict(training), pipelines.read(pipeline)
    gap = int(X.home.isna().argmax())
    for name, convert in CONTAINERS.items():
        if name in ("numpy", "lists") and fitted_on == "numpy":
            convert = CONTAINERS["numpy"]  # objects are its own container, and go as they are
        table = as_table(convert(X))
        for rows in (slice(30), slice(gap, gap + 1)):
            assert_allclose(reading.own_output(table.rows(rows)), expected[rows], err_msg=name)
        assert len(reading.encode(table.rows(slice(0)))) == 0


def test_single_rows_whose_types_were_lost():
    steps = make_column_transformer(
        (SimpleImputer(strategy="constant", fill_value=0.5), ["debt"]), (one_hot(), LABELS)
    )
    pipeline = make_pipeline(steps, forest()).fit(X, y)
    row = X[X.home.isna()][:1].assign(debt=1.0)
    for single in (row.iloc[0], row.iloc[0].to_dict() | {"debt": 1}, row.iloc[0].tolist()):
        assert_allclose(twins.predict(pipeline, single), pipeline.predict(row))


def test_integers_in_dictionaries_stay_integers():
    steps = make_column_transformer((make_pipeline(as_text(), one_hot()), ["kids"]))
    model = make_pipeline(steps, forest()).fit(X[WHOLE], y)
    records, expected = X[WHOLE][:20].to_dict("records"), model.predict(X[WHOLE][:20])
    assert_allclose(twins.predict(model, records), expected)
    assert_allclose(twins.predict(model, records[0]), expected[:1])


def as_text():
    return pp.FunctionTransformer(lambda rows: rows.astype(str))


FLOAT_ROWS = {
    "series": lambda frame: frame.astype(float).iloc[0],
    "nullable series": lambda frame: frame.astype("Float64").iloc[0],
    "list": lambda frame: list(next(frame.itertuples(index=False))),
    "lists": lambda frame: list(frame.itertuples(index=False)),
    "dictionary of a series": lambda frame: frame.astype(float).iloc[0].to_dict(),
    "array": lambda frame: frame.to_numpy(float),
}


@pytest.mark.parametrize("columns", ["input", "transformed"])
@pytest.mark.parametrize("kind", [int, bool])
def test_floats_are_refused_where_the_lost_type_matters(kind, columns):
    frame = X[WHOLE].astype({"kids": kind}).assign(visits=1)
    steps = make_column_transformer(
        (pp.FunctionTransformer(lambda rows: np.log1p(rows)), ["visits"]),
        (make_pipeline(as_text(), one_hot()), ["kids"]),
    )
    model = make_pipeline(steps, forest()).fit(frame, y)
    explainer = sq.Explainer(model, columns=columns)
    for convert in FLOAT_ROWS.values():
        with pytest.raises(ValueError, match=r"\['kids'\].*X.iloc\[\[0\]\]"):
            explainer(convert(frame))
    result = explainer(frame.iloc[[0]])
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(frame[:1]))


@pytest.mark.parametrize("kind", [pl.Int64, pl.Boolean])
def test_lost_types_are_noticed_by_steps_written_for_polars(kind):
    frame = pl.from_pandas(X[WHOLE]).cast({"kids": kind})
    to_text = pp.FunctionTransformer(lambda rows: rows.cast(pl.String))
    steps = make_column_transformer(
        (make_pipeline(to_text, one_hot(sparse_output=False)), ["kids"])
    )
    with pytest.raises(ValueError, match="only floats"):
        sq.explain(make_pipeline(steps, forest()).fit(frame, y), frame.row(0))


def test_lost_types_are_noticed_beside_a_missing_text():
    frame = X[WHOLE].assign(note=np.resize(np.array(["late", np.nan], object), len(X)))
    steps = make_column_transformer(
        (make_pipeline(as_text(), one_hot()), ["kids"]),
        (make_pipeline(pp.FunctionTransformer(lambda rows: rows), one_hot()), ["note"]),
    )
    model = make_pipeline(steps, forest()).fit(frame, y)
    with pytest.raises(ValueError, match="only floats"):
        sq.Explainer(model)(frame.iloc[1].astype(float))


def test_lost_types_are_noticed_in_text_for_the_model_and_in_steps_fitted_on_objects():
    steps = make_column_transformer((as_text(), ["kids"]), remainder="passthrough")
    boosting = HistGradientBoostingRegressor(max_iter=3, categorical_features=[0])
    labelled = make_pipeline(steps.set_output(transform="pandas"), boosting).fit(X[WHOLE], y)
    steps = make_column_transformer((make_pipeline(as_text(), one_hot()), [1]))
    unnamed = make_pipeline(steps, forest()).fit(X[WHOLE].to_numpy(object), y)
    for model in (labelled, unnamed):
        with pytest.raises(ValueError, match="only floats"):
            sq.explain(model, [1.5, 2])


@pytest.mark.parametrize("function", [np.log1p, np.square, lambda rows: (rows + 1) ** -1.0])
def test_floats_pass_where_the_lost_type_does_not_matter(function):
    own = pp.FunctionTransformer(lambda rows: function(rows))
    model = make_pipeline(on(["kids"], own), forest()).fit(X[WHOLE], y)
    rows = X[WHOLE][X.kids == 1][:1]
    for convert in FLOAT_ROWS.values():
        assert_allclose(twins.predict(model, convert(rows)), model.predict(rows))


def test_integers_and_truth_values_without_floats_keep_their_types():
    frame = pd.DataFrame({"kids": X.kids, "is_old": X.age > 5})
    for rows in (frame, frame.astype(int)):
        steps = make_column_transformer(
            *((make_pipeline(as_text(), one_hot()), [name]) for name in rows)
        )
        model = make_pipeline(steps, forest()).fit(rows, y)
        assert_allclose(twins.predict(model, FLOAT_ROWS["lists"](rows)), model.predict(rows))
        assert_allclose(twins.predict(model, rows.iloc[0]), model.predict(rows[:1]))


@pytest.mark.parametrize("function", [np.arcsinh, lambda rows: np.arcsinh(rows)])
def test_nulls_in_dictionaries_reach_functions_of_numbers(function):
    model = make_pipeline(on(["debt"], pp.FunctionTransformer(function)), forest()).fit(NUMBERS, y)
    rows = NUMBERS.sort_values("debt", na_position="first")[::10]
    records = pl.from_pandas(rows).to_dicts()
    assert records[0]["debt"] is None
    assert_allclose(twins.predict(model, records), model.predict(rows))
    assert_allclose(twins.predict(model, records[0]), model.predict(rows[:1]))


def test_named_numbers_of_several_types_reach_steps_fitted_on_an_array():
    model = make_pipeline(pp.FunctionTransformer(np.log1p), forest()).fit(X[WHOLE].to_numpy(), y)
    rows = X[WHOLE][:20]
    for data in (rows.to_dict("records"), rows.to_dict("list"), rows.to_records(index=False)):
        assert_allclose(twins.predict(model, data), model.predict(rows.to_numpy()))


@pytest.mark.parametrize("library", ["pandas", POLARS])
def test_own_functions_get_the_library_that_they_were_written_for(library):
    length = pp.FunctionTransformer(pandas_length if library == "pandas" else polars_length)
    steps = make_column_transformer(
        (length, ["note"]), (make_pipeline(SimpleImputer(strategy="constant"), one_hot()), LABELS)
    )
    training = CONTAINERS[library](X)
    pipeline = make_pipeline(steps, forest()).fit(training, y)
    for name in ("pandas", "polars", "arrow", "lists"):
        predicted = twins.predict(pipeline, CONTAINERS[name](X[:30]))
        assert_allclose(predicted, pipeline.predict(training[:30]), err_msg=name)


def pandas_hour(frame):
    return frame["when"].dt.hour.to_frame()


@pytest.mark.parametrize("step", [pp.FunctionTransformer(pandas_hour), pp.StandardScaler()])
def test_dates_keep_their_time_zone(step):
    data = X.assign(when=pd.date_range("2020", periods=N, freq="7h", tz="Asia/Tokyo"))
    pipeline = make_pipeline(on(["when"], step), forest()).fit(data, data.when.dt.hour)
    for name in ("pandas", "polars", "arrow", "numpy"):
        assert_allclose(twins.predict(pipeline, CONTAINERS[name](data)), pipeline.predict(data))


def test_wide_sparse_input():
    data = sparse.random_array((60, 100_000), density=0.001, format="csr", rng=0)
    steps = pp.MaxAbsScaler(), fs.VarianceThreshold(), DecisionTreeRegressor(max_depth=4)
    pipeline = make_pipeline(*steps).fit(data, y[:60])
    splits = pipeline[-1].tree_.feature
    read = pipeline[1].get_support(indices=True)[splits[splits >= 0]]
    assert set(pipelines.read(pipeline).sources) == set(read)
    assert_allclose(twins.predict(pipeline, data), pipeline.predict(data))


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, lambda frame: frame.to_numpy(copy=True)])
def test_steps_that_work_in_place_leave_the_input_alone(convert):
    data = convert(NUMBERS.astype(float))
    pipeline = make_pipeline(SimpleImputer(copy=False), pp.StandardScaler(copy=False), forest())
    reading = pipelines.read(pipeline.fit(data.copy(), y))
    for run in (reading.encode, reading.own_output, pipelines.split(pipeline)[0]):
        run(as_table(data))
        assert_array_equal(data, NUMBERS)


def test_a_reading_survives_a_refit_a_pickle_and_another_thread():
    with sklearn.config_context(transform_output="pandas"):
        by_name = make_column_transformer((pp.StandardScaler(), ["debt", "age"]))
        pipeline = make_pipeline(SimpleImputer(), by_name, forest()).fit(NUMBERS, y)
        reading, expected = pipelines.read(pipeline), pipeline.predict(NUMBERS)
        pipeline.fit(NUMBERS + 5, -y)
    with ThreadPoolExecutor(1) as pool:
        own_output = pickle.loads(pickle.dumps(reading)).own_output
        assert_allclose(pool.submit(own_output, as_table(NUMBERS)).result(), expected)


@pytest.mark.parametrize(
    "step",
    [
        PCA(),
        pp.Normalizer(),
        KNNImputer(),
        pp.PolynomialFeatures(),
        pp.FunctionTransformer(powers),
        Centred(),
        Silent(),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_step_that_mixes_columns_is_exact_against_a_background(step):
    inner = Pipeline([("mix", clone(step)), ("scale", pp.MinMaxScaler())])
    steps = ColumnTransformer([("numbers", inner, WHOLE)])
    pipeline = Pipeline([("prepare", steps), ("model", forest())]).fit(X, y)
    assert_exact(pipeline, X)
    if isinstance(step, PCA | pp.Normalizer | pp.PolynomialFeatures):  # known without any rows
        with pytest.raises(sq.UnsupportedModelError, match=r"'numbers__.*'age', 'kids'.*backgr"):
            sq.Explainer(pipeline)
    elif isinstance(step, Centred):
        with pytest.raises(sq.UnsupportedModelError, match=r"'numbers__.*'age', 'kids'.*backgr"):
            sq.explain(pipeline, X[:1])
    else:
        players = np.tile([0, 1], pipeline[-1].n_features_in_ // 2)
        worth = twins.path_dependent_worth(pipeline[-1], steps.transform(X[:1]), players)
        assert_allclose(sq.explain(pipeline, X[:1]).values[:, [0, 3]], twins.values(worth))
    expected = sq.explain(pipeline[-1], steps.transform(X[:5])).values
    assert_allclose(sq.explain(pipeline, X[:5], columns="transformed").values, expected)


@pytest.mark.parametrize("mixer", [PCA(1), Silent()])
def test_mixed_columns_of_a_union_that_the_model_does_not_read(mixer):
    union = FeatureUnion(
        [("mix", mixer), ("own", pp.MinMaxScaler())], transformer_weights={"mix": 0}
    )
    assert_lineage(make_pipeline(union, forest()).fit(X[WHOLE], y), X[WHOLE])


def test_frozen_steps_and_searches_are_seen_through():
    pipeline = make_pipeline(FrozenEstimator(usual().fit(X)), forest())
    search = GridSearchCV(pipeline, {"randomforestregressor__max_depth": [3]}, cv=2).fit(X, y)
    assert_exact(search, X)
    transform, final, names = pipelines.split(search)
    assert final is search.best_estimator_[-1]
    assert names == tuple(pipeline[0].get_feature_names_out())
    shuffled = pl.from_pandas(X[X.columns[::-1]].assign(extra=1))
    made = pickle.loads(pickle.dumps(transform))(shuffled)
    assert_allclose(made.native, pipeline[0].transform(X))
    with pytest.raises(ValueError, match=r"missing.*'debt'"):
        transform(X.drop(columns="debt"))


def test_texts_are_explained_by_their_words():
    pipeline = make_pipeline(TfidfVectorizer(), forest()).fit(X.note, y)
    with pytest.raises(sq.UnsupportedModelError, match=r'TfidfVectorizer.*"transformed"'):
        pipelines.read(pipeline)
    transform, _, names = pipelines.split(pipeline)
    assert names == ("late", "new", "old", "paid")
    expected = pipeline[0].transform(X.note).toarray()
    for texts in (X.note, X.note.tolist(), pl.Series(X.note), pa.array(X.note), X.note.to_numpy()):
        assert_allclose(transform(texts).native.toarray(), expected)
    assert_allclose(transform(X.note[0]).native.toarray(), expected[:1])
    assert transform([]).native.shape == (0, 4)
    explanation = sq.explain(pipeline, X.note.tolist(), X.note[:5], columns="transformed")
    assert tuple(explanation.feature_names) == names
    assert_allclose(explanation.values, sq.explain(pipeline[-1], expected, expected[:5]).values)


def test_samplers_do_nothing_at_prediction():
    if sys.version_info >= (3, 12):  # where the test extra leaves it out
        pytest.importorskip("imblearn")
    import imblearn

    sampler = imblearn.over_sampling.SMOTE(random_state=0)
    model = DecisionTreeClassifier(max_depth=4, random_state=0)
    pipeline = imblearn.pipeline.make_pipeline(usual(), sampler, model).fit(X, y > 7)
    assert_lineage(pipeline, X)
    assert_exact(pipeline, X, pipeline.predict_proba)


def test_other_refusals():
    pipeline = make_pipeline(usual(), forest())
    for read in (sq.read_model, pipelines.split):
        with pytest.raises(ValueError, match="not fitted"):
            read(pipeline)
    with pytest.raises(ValueError, match="RandomForestRegressor is none"):
        pipelines.split(forest().fit(NUMBERS, y))
    with pytest.raises(ValueError, match="ends without a model"):
        sq.read_model(make_pipeline(usual(), "passthrough").fit(X))
    with pytest.raises(ValueError, match="column 'age' as numbers"):
        twins.predict(pipeline.fit(X, y), X.assign(age="old"))
    pipeline[-1].fit(NUMBERS, y)
    with pytest.raises(sq.UnsupportedModelError, match="makes 11 columns"):
        sq.read_model(pipeline)


def test_arrow_dates_for_a_scaler_are_refused_by_name():
    data = X.assign(when=pd.date_range("2020", periods=N, freq="7h"))
    pipeline = make_pipeline(on(["when"], pp.StandardScaler()), forest()).fit(data, y)
    with pytest.raises(ValueError, match="column 'when' as numbers"):
        sq.explain(pipeline, data.convert_dtypes(dtype_backend="pyarrow"))


class Demeaned(Silent):
    def transform(self, X):
        return X - X.mean()


BATCH_STEPS = {
    "centred": pp.FunctionTransformer(lambda x: x - x.mean()),
    "standardised": pp.FunctionTransformer(lambda x: (x - x.mean()) / x.std()),
    "ranked": pp.FunctionTransformer(lambda x: x.rank(ascending=False)),
    "share": pp.FunctionTransformer(lambda x: x / x.sum()),
    "own class": Demeaned(),
    "nested": make_union(pp.StandardScaler(), Demeaned()),
}


@pytest.mark.parametrize("n_rows", [1, 2, 20, N])
@pytest.mark.parametrize("name", BATCH_STEPS)
def test_own_code_that_reads_other_rows_is_refused(name, n_rows):
    steps = make_column_transformer((clone(BATCH_STEPS[name]), ["age"]), ("passthrough", ["kids"]))
    pipeline = make_pipeline(steps, forest()).fit(X, y)
    message = r"step 'columntransformer__.*\) makes of column 'age' depends on the other rows"
    with pytest.raises(sq.UnsupportedModelError, match=message):
        sq.explain(pipeline, X[:n_rows])
    result = sq.explain(pipeline, X[:n_rows], columns="transformed")
    assert_allclose(result.base_values + result.values.sum(axis=1), pipeline.predict(X[:n_rows]))


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_lone_row_in_any_container_shows_a_batch_step(container):
    pipeline = make_pipeline(on(["age"], Demeaned()), forest()).fit(X, y)
    with pytest.raises(sq.UnsupportedModelError, match="other rows"):
        sq.explain(pipeline, CONTAINERS[container](X[:1]))


def test_a_batch_step_is_found_in_the_background_in_gaps_and_in_sparse_output():
    filled = pp.FunctionTransformer(lambda x: x.fillna(x.median()))
    steps = make_column_transformer((filled, ["debt"]), (one_hot(), LABELS), sparse_threshold=1)
    with pytest.raises(sq.UnsupportedModelError, match="column 'debt'"):
        sq.Explainer(make_pipeline(steps, Ridge()).fit(X, y), X)


def test_own_code_that_works_row_by_row_is_not_refused():
    squeezed = make_pipeline(pp.FunctionTransformer(np.squeeze), CountVectorizer())
    assert_exact(make_pipeline(on(["note"], squeezed), forest()).fit(X, y), X)
    edge = pp.FunctionTransformer(lambda x: np.log(4 - x))  # not defined for a higher number
    pipeline = make_pipeline(on(["kids"], edge), forest()).fit(X, y)
    row = X[X.kids == 3][:1]
    assert_allclose(sq.Explainer(pipeline).predict(row), pipeline.predict(row))


WIDTH_CONTAINERS = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "pyarrow": pa.Table.from_pandas,
}


@pytest.mark.parametrize("container", WIDTH_CONTAINERS)
@pytest.mark.parametrize(
    "first", [pp.FunctionTransformer(np.log1p), SimpleImputer(strategy="most_frequent"), None]
)
@pytest.mark.parametrize("second_type", ["float32", "int8"])
def test_steps_compute_in_the_float_width_that_predict_gives_them(container, first, second_type):
    """XGBoost's thresholds are training values, so the last bit of a scaled number routes rows."""
    counts = np.random.default_rng(1).integers(0, 30, (2, N))
    frame = pd.DataFrame(
        {"a": (counts[0] * 0.37 + 0.011).astype("float32"), "b": counts[1].astype(second_type)}
    )
    rows = WIDTH_CONTAINERS[container](frame)
    final = xgboost.XGBRegressor(n_estimators=8, max_depth=5, n_jobs=1)
    pipeline = clone(make_pipeline(first, pp.StandardScaler(), final)).fit(rows, y)
    assert_allclose(sq.Explainer(pipeline).predict(rows), pipeline.predict(rows), atol=1e-4)


class Ratio(TransformerMixin, BaseEstimator):
    """Written for pandas, and records no names."""

    def fit(self, X, y=None):
        self.n_features_in_ = X.shape[1]
        return self

    def transform(self, X):
        return X.assign(ratio=X["amount"] / X["price"])


def test_transformed_columns_take_what_the_pipeline_and_the_raw_columns_take():
    loans = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (60, 2)), None, ["amount", "price"])
    target = loans["amount"] / loans["price"]
    own = make_pipeline(Ratio(), DecisionTreeRegressor(max_depth=3)).fit(loans, target)
    result = sq.explain(own, loans, loans[:5], columns="transformed")
    assert result.feature_names == ["amount", "price", "ratio"]
    np.testing.assert_allclose(result.outputs, own.predict(loans))

    scaled = make_pipeline(pp.StandardScaler(), DecisionTreeRegressor(max_depth=3)).fit(
        loans, target
    )
    for rows in (pd.DataFrame(loans.to_numpy()), loans.assign(id=1)[["id", "price", "amount"]]):
        for columns in ("input", "transformed"):
            outputs = sq.explain(scaled, rows, columns=columns).outputs
            np.testing.assert_allclose(outputs, scaled.predict(loans))
