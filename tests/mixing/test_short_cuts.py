"""The ways in which probing and mixed columns save work, each against the plain definition."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import shapquad as sq
from shapquad.batches import BatchExplainer
from shapquad.data import as_table
from shapquad.data.repeats import distinct_rows
from shapquad.mixing.parting import parted
from tests import twins

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(600, 3)).round(2), columns=list("abc"))
X["size"], X["floor"] = RNG.integers(3, size=(2, len(X)))
X["job"] = RNG.choice(["fixed", "freelance", "none"], len(X))
Y = X.a * X.b + X.c * (X["size"] > X.floor) + (X.job == "none") * X.a
NUMBERS = X.assign(job=X.job.astype("category").cat.codes).to_numpy()
WEIGHTS = RNG.random(40) + 0.1


def with_flag(frame):
    return frame.assign(job=frame.job == "none", flag=frame["size"] > frame.floor).astype(float)


def assert_exact(result, model, rows, background, weights=None):
    worth = twins.interventional_worth(model.predict, rows, background, weights)
    assert_allclose(result.values[: len(rows)], twins.values(worth), atol=1e-10)


FORMS = {
    "boosting": lambda: ensemble.HistGradientBoostingRegressor(
        max_iter=8, categorical_features=[3, 5]
    ).fit(NUMBERS, Y),
    "forest": lambda: ensemble.RandomForestClassifier(4, random_state=0).fit(NUMBERS, Y > 0),
    "linear": lambda: Ridge().fit(NUMBERS, np.c_[Y, X.a]),
    "sum": lambda: ensemble.VotingRegressor(
        [("trees", ensemble.ExtraTreesRegressor(2, max_depth=4)), ("line", Ridge())]
    ).fit(NUMBERS, Y),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_parts_add_up_and_read_only_their_columns(name):
    reading = sq.read_model(FORMS[name]())
    rows = reading.inputs.encode(as_table(NUMBERS[:50])).astype(float)

    def output(form, cells=rows):
        return 0.0 if form is None else sq.Explainer(form, rows).predict(cells).reshape(50, -1)

    for mixed_columns in ([], [0], [3], [2, 5], range(rows.shape[1])):
        is_mixed = np.isin(range(rows.shape[1]), mixed_columns)
        plain, mixed, read = parted(reading.form, is_mixed)
        rest = output(reading.form) - output(plain) - output(mixed)
        assert_allclose(rest - rest[0], 0, atol=1e-12)
        assert_allclose(output(plain, np.where(is_mixed, rows[::-1], rows)), output(plain))
        is_read = np.isin(range(rows.shape[1]), read)
        assert_allclose(output(mixed, np.where(is_read, rows, rows[::-1])), output(mixed))


@pytest.mark.parametrize("final", [Ridge(), ensemble.GradientBoostingRegressor(n_estimators=9)])
def test_rows_that_are_alike_for_the_mixed_terms_are_merged(final):
    model = make_pipeline(FunctionTransformer(with_flag), final).fit(X, Y)
    explainer = sq.Explainer(model, X[-40:], background_weights=WEIGHTS)
    assert_exact(explainer(X[:12]), model, X[:12], X[-40:], WEIGHTS)
    worth = twins.interventional_worth(model.predict, X[:4], X[-40:], WEIGHTS)
    for order in (2, 3):
        found = explainer.interactions(X[:4], order)
        assert_allclose(found.values, twins.values(worth, sq.Shapley(), found.subsets), atol=1e-10)


def test_a_product_of_labels_takes_no_time_in_rows_times_background():
    sizes = []
    step = FunctionTransformer(lambda frame: sizes.append(len(frame)) or with_flag(frame))
    model = make_pipeline(step, Ridge()).fit(X, Y)
    sq.explain(model, X, X, dependencies={name: name for name in X} | {"flag": ["size", "floor"]})
    assert sum(sizes) < len(X) ** 2 / 10


@pytest.mark.parametrize(
    "cells",
    [
        np.array([0.0, -0.0, np.nan, 1.0, 0.0, np.nan]),
        np.array(["a", None, np.nan, "b", None, "a"], object),
        np.array([1, 1.0, True, "1", 1, 0.0, -0.0], object),
        np.array([2**60, 2**60 + 1, 2**60]),
        np.array(["2020-01-01", "NaT", "2020-01-01", "NaT"], "datetime64[ns]"),
    ],
)
def test_rows_are_merged_only_if_nothing_tells_them_apart(cells):
    frame = pd.DataFrame({"x": pd.Series(np.tile(cells, 3), dtype=cells.dtype), "other": 0.5})
    frame["y"], frame["other"] = np.repeat(["u", "v", "u"], len(cells)), range(len(frame))
    for rows in [frame] + [pl.from_pandas(frame) for _ in range(cells.dtype != object)]:
        firsts, kinds = distinct_rows(as_table(rows), np.array([0, 2]))
        keys = list(zip(map(repr, frame.x), frame.y, strict=True))
        assert firsts[kinds].tolist() == [keys.index(key) for key in keys]


@pytest.mark.parametrize("made", ["c + c", "a * b + c"])
def test_batches_are_large_enough_to_pay_for_probing_each(made):
    step = FunctionTransformer(lambda frame: with_flag(frame).assign(flag=frame.eval(made)))
    explainer = sq.Explainer(make_pipeline(step, Ridge()).fit(X, Y), X)
    assert BatchExplainer(explainer, sq.Shapley(), (), None, 0, "both", None).batch_rows > 50_000


def behind_known_steps(rule):
    labels = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["job", "made"]), remainder=StandardScaler()
    )
    step = FunctionTransformer(lambda frame: frame.assign(made=rule(frame)))
    return make_pipeline(step, labels, Ridge()).fit(X, Y)


@pytest.mark.parametrize(
    "rule",
    [
        lambda f: np.where(f["size"] > f.floor, "wide", "tall"),
        lambda f: 10**15 + (f["size"] > f.floor),
        lambda f: pd.Series(np.where(f["size"] > f.floor, None, np.nan), f.index, object),
    ],
)
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_probing_before_known_steps_finds_what_reaches_the_model(rule, order):
    model, rows = behind_known_steps(rule), X.iloc[:, order]
    result = sq.explain(model, rows[:4], rows[-20:])
    assert_exact(result, model, rows[:4], rows[-20:])


def test_known_steps_are_left_out_of_probing(monkeypatch):
    model, sizes = behind_known_steps(lambda f: f["size"]), []
    transform = StandardScaler.transform
    monkeypatch.setattr(
        StandardScaler,
        "transform",
        lambda own, rows: sizes.append(len(rows)) or transform(own, rows),
    )
    sq.explain(model, X[:200], X[-100:])
    assert sum(sizes) < 200 * 100


def test_a_narrow_rule_in_a_branch_is_found_among_merged_rows():
    def rule(frame):
        return pd.DataFrame({"made": frame.floor + 9.0 * (frame["size"] == 7) * (frame.floor == 8)})

    branch = FunctionTransformer(rule), ["size", "floor"]
    steps = make_column_transformer(branch, ("passthrough", ["a", "b"]))
    model, rows, background = make_pipeline(steps, Ridge()).fit(X, Y), X.copy(), X[-40:].copy()
    rows.loc[0, "size"], background.loc[590, "floor"] = 7, 8
    assert_exact(sq.explain(model, rows, background), model, rows[:1], background)
