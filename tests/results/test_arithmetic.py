"""Sums, differences and multiples of explanations, their names, and relativities."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import GammaRegressor, LinearRegression, PoissonRegressor

import shapquad as sq
from shapquad.data.convert import as_dense
from tests.results import examples
from tests.results.examples import VALUES, applicants, as_sparse, explanation, with_classes

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(40, 4)), columns=list("abcd"), index=np.arange(40) * 2)
Y = np.exp(X["a"] / 2 + X["b"] * X["c"] / 4)
NUMBERS = st.floats(-1e3, 1e3).filter(lambda number: number == 0 or abs(number) > 1e-6)
BINARY = {"output_names": ["bad"], "is_classifier": True, "classes": ("good", "bad")}


@st.composite
def terms(draw, outputs):
    """An explanation of some of X's columns, in any order."""
    names = draw(st.lists(st.sampled_from("abcd"), min_size=1, unique=True))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    shape, store = (3, len(names), *outputs), draw(st.sampled_from([np.asarray, as_sparse]))
    values = rng.normal(size=shape) * (rng.random(shape) < 0.7)
    errors = store(rng.random(shape)) if draw(st.booleans()) else None
    bound = draw(st.floats(0, 1)) if errors is None else None
    fields = {"feature_names": names, "standard_errors": errors, "error_bound": bound}
    return explanation(store(values), X[:3][names], **fields)


def column(result, field, name):
    if name not in result.feature_names or getattr(result, field) is None:
        return np.zeros(result.base_values.shape)
    return as_dense(getattr(result, field))[:, result.feature_names.index(name)]


@given(st.data(), st.sampled_from([(), (2,)]), NUMBERS, NUMBERS, NUMBERS)
def test_a_combination_is_that_of_each_feature(data, outputs, p, q, shift):
    a, b = data.draw(terms(outputs)), data.draw(terms(outputs))
    result = pickle.loads(pickle.dumps(np.float64(p) * a - b * q + shift))
    assert result.feature_names == list(dict.fromkeys(a.feature_names + b.feature_names))
    pd.testing.assert_frame_equal(result.data, X[:3][result.feature_names])
    for name in "abcd":
        for field, (u, v) in {"values": (p, -q), "standard_errors": (abs(p), abs(q))}.items():
            expected = u * column(a, field, name) + v * column(b, field, name)
            assert_allclose(column(result, field, name), expected, atol=1e-9)
    assert_allclose(result.outputs, p * a.outputs - q * b.outputs + shift, atol=1e-8)
    assert_allclose(result.base_values, 10 * (p - q) + shift, atol=1e-8)
    if a.standard_errors is None and b.standard_errors is None:
        assert result.standard_errors is None
        assert_allclose(result.error_bound, abs(p) * a.error_bound + abs(q) * b.error_bound)
    else:
        assert result.error_bound is None


@given(NUMBERS, NUMBERS, st.sampled_from([0.0, 1.0]))
def test_choosing_the_other_class_commutes_with_arithmetic(factor, shift, total):
    a = applicants(**BINARY, class_total=total)
    b = applicants(values=VALUES**2, **BINARY, class_total=total)
    after = (shift - a * factor + b / 2).single_output("good")
    before = shift - a.single_output("good") * factor + b.single_output("good") / 2
    assert_allclose(after.values, before.values, atol=1e-9)
    assert_allclose(after.base_values, before.base_values, atol=1e-9)


def test_a_sum_of_models_of_different_columns_is_their_summed_model():
    first, second = (LinearRegression().fit(X[list(own)], Y) for own in ("cab", "db"))
    total = sum(sq.explain(model, X, X[:9]) for model in (first, second))
    weights = sum(
        pd.Series(model.coef_, model.feature_names_in_).reindex(list(X), fill_value=0)
        for model in (first, second)
    )
    assert_allclose(total.to_frame()[list(X)], (X - X[:9].mean()) * weights, atol=1e-12)


@pytest.mark.parametrize("container", examples.CONTAINERS)
def test_the_data_of_both_is_kept(container):
    whole = applicants(container)
    left, right = (
        sq.Explanation(**vars(whole[:, own]) | {"other_values": None}) for own in ([0, 1], [2, 1])
    )
    expected = applicants(container, values=VALUES * [1, 2, 1]).reasons()
    assert list((left + right).reasons()["reason_2"]) == list(expected["reason_2"])


def test_sparse_data_is_compared_and_joined():
    data = as_sparse(np.where(VALUES == 3, np.nan, VALUES))
    narrow, wide = explanation(VALUES[:, :2], data[:, :2]), explanation(VALUES, data)
    assert_array_equal((narrow + wide).data.toarray(), data.toarray())
    with pytest.raises(ValueError, match="different data"):
        narrow + wide[::-1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (applicants()[:2], "4 rows and the other 2"),
        (applicants()[::-1], "row indexes differ"),
        (applicants("polars")[::-1], "'Income' has different data in the row at position 0"),
        (applicants(index=sq.Banzhaf()), "Shapley and Banzhaf"),
        (applicants(game="interventional"), "same background"),
        (with_classes("ab"), "different outputs"),
        (applicants()[:, :2], r"sliced by feature.*Age"),
        (applicants(log_rate=0.0), "only one is a logarithm"),
        (applicants(log_rate=2.0), "different units"),
        (applicants("objects", feature_names=["x0", "x1", "x2"]), "Explain a data frame"),
        (
            applicants(
                values=VALUES[:, :2], feature_names=["Work", "Age"], feature_columns=[(0, 1), (2,)]
            ),
            "'Work' are grouped differently",
        ),
        (np.nan, "not finite"),
    ],
)
def test_what_would_be_wrong_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        applicants(log_rate=1.0) + other


def test_only_numbers_are_operands():
    a = applicants()
    for wrong in (
        lambda: a * a,
        lambda: np.ones(4) + a,
        lambda: pd.Series([1.0]) * a,
        lambda: a - "1",
    ):
        with pytest.raises(TypeError, match="An explanation can be"):
            wrong()
    with pytest.raises(ZeroDivisionError):
        a / 0
    for number in (np.float32(2), np.int64(2), np.array(2.0)):
        assert_array_equal((number - number * a).outputs, 2 - 2 * a.outputs)
    assert_array_equal(np.abs(a), np.abs(VALUES))


def test_classes_are_matched_by_name_and_reasons_stay_for_the_likeliest():
    result = with_classes("abc")
    assert_array_equal((result + result[:, :, ::-1]).values, 2 * result.values)
    assert list((-result).reasons()["reasons_for"]) == list(result.reasons()["reasons_for"])
    with pytest.raises(ValueError, match="output_name="):
        (result - result * 2).reasons()
    contrast = result[:, :, "a"] - result[:, :, "b"]
    assert (contrast.output_names, contrast.scale) == (
        None,
        "prediction, class a - prediction, class b",
    )


def test_a_sum_does_not_claim_the_accuracy_of_its_terms():
    sampled = applicants(standard_errors=VALUES**2, error_bound=None, inexact_reason="sampled")
    total = sampled - applicants() + sampled
    assert total.inexact_reason == "in a term of this sum, sampled"


def test_points():
    risk = applicants(scale="log-odds", log_rate=1.0)
    points = 600 - risk * 28.85
    assert points.scale == "-28.85 * log-odds + 600"
    assert "scale" not in points.to_frame()
    points = points.with_scale("points")[:3]
    assert "points" in repr(points)
    for table in (
        points.to_frame(),
        points.to_frame(long=True),
        points.reasons(),
        points.importance(),
    ):
        assert set(table["scale"]) == {"points"}
    lost, risky = points.reasons(direction="down"), risk[:3].reasons(direction="up")
    assert list(lost["reason_1"]) == list(risky["reason_1"])
    with pytest.raises(ValueError, match="does not look like a log scale"):
        points.to_frame(relativities=True)
    with pytest.raises(TypeError, match="text"):
        points.with_scale(None)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_relativities_of_a_pure_premium_multiply_to_it(sparse):
    frequency, severity = PoissonRegressor().fit(X, Y), GammaRegressor().fit(X[["b", "a"]], 900 * Y)
    premium = sum(sq.explain(model, X, X[:1], sparse=sparse) for model in (frequency, severity))
    table = premium.to_frame(relativities=True).to_numpy()
    expected = frequency.predict(X) * severity.predict(X[["b", "a"]])
    assert_allclose(table[:, :-1].prod(axis=1), expected)
    assert_allclose(table[:, -1], expected)
    lines = premium.to_frame(long=True, relativities=True)
    assert_allclose(lines["value"], np.exp(premium.to_frame(long=True)["value"]))
    factors = premium.reasons(relativities=True)["reason_1_value"]
    assert_allclose(factors, np.exp(premium.reasons()["reason_1_value"]))


def test_relativities_go_by_the_link_and_not_by_the_label():
    model = GradientBoostingClassifier(loss="exponential", n_estimators=3).fit(X, Y > 1)
    no, yes = model.predict_proba(X).T
    half_log_odds = sq.explain(model, X).with_scale("probability")
    for result in (half_log_odds, half_log_odds * 2):
        assert_allclose(result.to_frame(relativities=True)["output"], yes / no)
    forest = RandomForestClassifier(2, random_state=0).fit(X, Y > 1)
    for result in (sq.explain(forest, X), sq.explain(model, X[:2], X[:4], output="response")):
        with pytest.raises(ValueError, match="need a log scale"):
            (result * 2).with_scale("log-odds").to_frame(relativities=True)


@pytest.mark.parametrize("store", [np.asarray, as_sparse])
def test_standard_errors_follow_their_values_everywhere(store):
    values = with_classes("abc").values
    fields = {"output_names": list("abc"), "is_classifier": True, "error_bound": None}
    whole = applicants(values=store(values), standard_errors=store(abs(values) / 8), **fields)
    for result in (whole, pickle.loads(pickle.dumps(whole))[1:, ["Age", "Income"], "b"]):
        lines, reasons, wide = result.to_frame(long=True), result.reasons(2), result.to_frame()
        assert_array_equal(lines["standard_error"], abs(lines["value"]) / 8)
        assert_array_equal(reasons["reason_2_standard_error"], abs(reasons["reason_2_value"]) / 8)
        name = "Age_b" if result is whole else "Age"
        assert_array_equal(wide[f"{name}_standard_error"], abs(wide[name].to_numpy()) / 8)
    lines = result.to_frame(long=True, relativities=True)
    assert_allclose(lines["standard_error"], lines["value"] * abs(np.log(lines["value"])) / 8)
    assert_array_equal(whole.to_shap().error_std, abs(values) / 8)
    assert "Output" in repr(result[0])


def test_standard_errors_of_interactions_are_exported():
    errors = np.abs(examples.pairs((2,)).values) / 8
    pairs = examples.pairs((2,), standard_errors=errors)[1:, :, 1]
    lines, wide = pairs.to_frame(long=True), pairs.to_frame()
    assert_array_equal(lines["standard_error"], abs(lines["value"]) / 8)
    assert_array_equal(wide["Job & Age_standard_error"], abs(wide["Job & Age"]) / 8)
    exported = pairs.to_shap()
    assert_array_equal(exported.error_std[:, 2, 1], abs(exported.values[:, 2, 1]) / 8)
    assert np.isnan(exported.error_std[:, 0, 0]).all()
