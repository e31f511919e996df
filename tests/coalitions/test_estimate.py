import copy

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.svm import SVR

import shapquad as sq
from tests import twins

INDICES = [
    sq.Shapley(),
    sq.Banzhaf(),
    sq.Banzhaf(0.2),
    sq.BetaShapley(16, 1),
    sq.BetaShapley(0.5, 0.5),
]


def numbers(n_rows, n_columns, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns))


def bumpy(X):
    return np.sin(X[:, 0] * X[:, 1]) + np.maximum(X[:, 1], X[:, 2]) * X[:, -1] + X.sum(axis=1)


def assert_honest(results, exact):
    """95% intervals cover at about that rate, and the mean over the seeds shows no bias."""
    errors = np.array([result.values - exact for result in results])
    spreads = np.array([result.standard_errors for result in results])
    assert 0.92 <= np.mean(abs(errors) <= 1.96 * spreads) <= 0.985
    bias = errors.mean(axis=0) / np.sqrt((errors**2 + 1e-20).mean(axis=0) / len(results))
    assert np.sqrt(np.mean(bias**2)) < 1.5


@pytest.mark.parametrize("model", [SVR(), GradientBoostingRegressor(n_estimators=15, max_depth=4)])
@pytest.mark.parametrize(("n_background", "n_calls"), [(1, 200), (10, 300), (10, 1000), (300, 400)])
def test_intervals_cover_exact_values(model, n_background, n_calls):
    X = numbers(310, 12)
    model.set_params(**({} if isinstance(model, SVR) else {"random_state": 0, "max_features": 3}))
    model.fit(X[:100], bumpy(X[:100]))
    rows, background = X[:3], X[-n_background:]
    weights = np.random.default_rng(1).uniform(0.2, 1, n_background)
    options = {"background_weights": weights}
    results = [
        sq.estimate(model.predict, rows, background, n_calls=n_calls, seed=seed, **options)
        for seed in range(16)
    ]
    assert_honest(results, sq.explain(model, rows, background, **options).values)


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize(("n_players", "n_calls"), [(15, 600), (120, 400)])
def test_intervals_cover_a_product_game_under_every_index(index, n_players, n_calls):
    factors = np.exp(numbers(1, n_players) / np.sqrt(n_players))

    def worth(present):
        return np.where(present, factors, 1.0).prod(axis=1)

    results = [
        sq.estimate_game(worth, n_players, index=index, n_calls=n_calls, seed=seed)
        for seed in range(24 if n_players < 100 else 12)
    ]
    assert_honest(results, sq.product_game(factors, index=index))


@pytest.mark.parametrize(("n_background", "n_calls"), [(1, 100), (10, 300)])
def test_many_seeds_show_no_bias(n_background, n_calls):
    """A fit that saw its own fold would add a bias too small for a few seeds to show."""
    X = numbers(11, 8)
    given = bumpy, X[:1], X[-n_background:]
    exact = sq.estimate(*given).values[0]
    results = [sq.estimate(*given, n_calls=n_calls, seed=seed) for seed in range(300)]
    errors = np.array([result.values[0] - exact for result in results])
    errors = np.column_stack([errors, errors @ np.sign(exact)])
    assert (abs(errors.mean(axis=0)) < 4 * errors.std(axis=0) / np.sqrt(len(errors))).all()


def test_no_quadrature_bias_in_a_steep_game_of_many_players():
    """Player 0 counts only in nearly full coalitions, which a rule of few nodes would miss."""
    n_players = 1100  # too many to fit a control variate

    def worth(present):
        return present[:, :30].all(axis=1)

    result = sq.estimate_game(worth, n_players, n_calls=6000)
    assert result.values[0, :30].sum() == pytest.approx(1, abs=0.15)
    exact = (np.arange(n_players) < 30) / 30
    assert np.mean(abs(result.values - exact) <= 1.96 * result.standard_errors) > 0.88


@given(st.integers(1, 6), st.sampled_from(INDICES), st.integers(0, 100))
def test_a_budget_for_all_coalitions_gives_the_exact_values(n_players, index, seed):
    table = numbers(2**n_players, 2, seed)
    result = sq.estimate_game(
        lambda z: table[z @ 2 ** np.arange(n_players)], n_players, index=index
    )
    np.testing.assert_allclose(result.values, twins.values(table[:, None], index), atol=1e-12)
    np.testing.assert_allclose(result.base_values, table[:1])
    assert not result.standard_errors.any()


def test_pairwise_models_are_recovered():
    X, pairs = numbers(8, 20), numbers(20, 20, 1)

    def predict(rows):
        return ((rows @ pairs) * rows).sum(axis=1)

    x, background = X[:1], X[1:5]
    exact = ((x - background) * ((x + background) @ (pairs + pairs.T))).mean(axis=0) / 2
    result = sq.estimate(predict, x, background, n_calls=400)
    np.testing.assert_allclose(result.values[0], exact, atol=1e-3)


def test_result_adds_up_within_its_budget_and_batches():
    X, sizes = numbers(30, 10), []
    model = RandomForestClassifier(5, random_state=0).fit(X, np.arange(30) % 3)

    def predict(rows):
        sizes.append(len(rows))
        return model.predict_proba(rows)

    result = sq.estimate(predict, X[:2], X[10:], n_calls=501, batch_size=300)
    assert max(sizes) <= 300
    assert 900 < sum(sizes) <= 2 * 500 + 2 + 20
    assert result.values.shape == result.standard_errors.shape == (2, 10, 3)
    assert not result.exact
    assert "Not exact" in repr(result)
    np.testing.assert_allclose(result.totals, model.predict_proba(X[:2]), atol=1e-9)
    np.testing.assert_allclose(result.values.sum(axis=2), 0, atol=1e-9)


def test_predict_proba_names_its_classes():
    X = numbers(30, 3)
    model = RandomForestClassifier(2, random_state=0).fit(X, np.where(X[:, 0] > 0, "yes", "no"))
    result = sq.estimate(model.predict_proba, X[:2], X).single_output()
    assert result.output_names == ["yes"]
    np.testing.assert_allclose(
        result.values, sq.explain(model, X[:2], X).values[..., 1], atol=1e-12
    )


def test_only_the_seed_changes_a_rows_values():
    X = numbers(20, 10)

    def values(rows=X[:3], **options):
        return sq.estimate(bumpy, rows, X[5:], n_calls=300, **options).values

    np.testing.assert_array_equal(values(), values(batch_size=77))
    np.testing.assert_allclose(values()[2], values(X[2])[0], atol=1e-9)
    assert not np.allclose(values(), values(seed=1))
    assert not np.allclose(values(seed=None), values(seed=None))


@pytest.mark.parametrize("unit", [1e-200, 1e-100, 1e100, 1e200])
def test_standard_errors_are_the_same_in_any_unit(unit):
    X = numbers(6, 10)
    plain = sq.estimate(bumpy, X[:1], X[1:], n_calls=300)
    scaled = sq.estimate(lambda rows: unit * bumpy(rows), X[:1], X[1:], n_calls=300)
    np.testing.assert_allclose(scaled.values / unit, plain.values, atol=1e-6)
    np.testing.assert_allclose(scaled.standard_errors / unit, plain.standard_errors, rtol=1e-5)


def test_narrow_integers_serve_as_options():
    X, options = numbers(50, 10), {"n_calls": 5000, "seed": 3, "batch_size": 1000}
    narrow = {name: np.int16(number) for name, number in options.items()}
    found, expected = (sq.estimate(bumpy, X[:1], X, **own).values for own in (narrow, options))
    np.testing.assert_array_equal(found, expected)


def test_results_tell_their_model_and_background():
    X = numbers(20, 3)
    model, other = (SVR(C=C).fit(X, bumpy(X)) for C in (1, 2))
    first, again, refitted = (
        sq.estimate(own.predict, X[:2], X) for own in (model, copy.deepcopy(model), other)
    )
    assert (first.model_name, first.origins[0].background_size) == ("SVR.predict", 20)
    assert first.model_fingerprint == again.model_fingerprint != refitted.model_fingerprint
    assert first.background_fingerprint == sq.explain(model, X[:2], X).background_fingerprint
    game = sq.estimate_game(bumpy, 4)
    assert (game.model_name, game.background_fingerprint) == ("bumpy", None)


def mixed_frame():
    return pd.DataFrame(
        {
            "age": pd.array([30, None, 50, 20, 41], "Int64"),
            "job": pd.Categorical(list("bacab"), list("cbaz"), ordered=True),
            "town": pd.Series(["x", "y", "x", None, "y"], dtype=object),
            "debt": np.float32([1, 2, np.nan, 4, 5]),
        }
    ).set_axis(list("vwxyz"))


def score(frame):
    age, debt = (frame[name].astype(float).fillna(7).to_numpy() for name in ("age", "debt"))
    return age * (frame["job"] == "a").to_numpy() + debt * (frame["town"] == "x").to_numpy() * age


@pytest.mark.parametrize(
    ("convert", "types"),
    [
        (lambda frame: frame, lambda frame: list(frame.dtypes.items())),
        (pl.from_pandas, lambda frame: frame.schema),
        (lambda frame: pa.table(frame.reset_index(drop=True)), lambda table: table.schema),
    ],
)
def test_frames_keep_their_types_and_match_by_name(convert, types):
    frame = mixed_frame()
    rows, background = convert(frame[:2]), convert(frame.iloc[2:, ::-1].assign(extra=1))

    def predict(hybrids):
        assert type(hybrids) is type(rows)
        assert types(hybrids) == types(rows)
        return score(hybrids if isinstance(hybrids, pd.DataFrame) else hybrids.to_pandas())

    result = sq.estimate(predict, rows, background, groups={"place": ["town", "job"]})
    worth = twins.interventional_worth(score, frame[:2], frame[2:], None, [0, 1, 1, 2])
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-12)
    assert result.feature_names == ["age", "place", "debt"]
    pd.testing.assert_frame_equal(frame, mixed_frame())


@pytest.mark.parametrize("as_row", [lambda row: row, dict, list])
def test_a_single_row_takes_the_backgrounds_container(as_row):
    frame = mixed_frame()

    def predict(hybrids):
        assert hybrids["job"].dtype == frame["job"].dtype
        return score(hybrids)

    result = sq.estimate(predict, as_row(frame.iloc[0]), frame[2:])
    np.testing.assert_allclose(result.values, sq.estimate(score, frame[:1], frame[2:]).values)
    assert result.feature_names == list(frame)


def test_labels_that_only_the_background_has_are_kept():
    rows, background = (pd.DataFrame({0: pd.Categorical([k]), 1: [n]}) for k, n in ("a2", "b3"))
    result = sq.estimate(lambda f: (f[0] == "b") * f[1].astype(int), rows, background[[1, 0]])
    np.testing.assert_allclose(result.values, [[-2.5, -0.5]])


def test_wide_sparse_rows_cost_only_their_entries():
    X = scipy.sparse.csr_matrix(([2.0, 3, 5, 7], ([0, 0, 1, 2], [4, 90_000, 4, 8])), (3, 100_000))

    def predict(rows):
        assert type(rows) is scipy.sparse.csr_matrix
        return rows[:, [4, 90_000]].toarray().prod(axis=1) + rows[:, 8].toarray()[:, 0]

    result = sq.estimate(predict, X[:2], X[2])
    np.testing.assert_allclose(
        result.values[:, [4, 8, 90_000]], [[3, -7, 3], [0, -7, 0]], atol=1e-12
    )
    assert np.count_nonzero(abs(result.values) > 1e-12) == 4


def test_features_equal_to_the_whole_background_get_exactly_zero():
    X = numbers(12, 12)
    X[:, 3], X[:, 4], X[0, 4] = np.nan, 1.0, 2.0
    result = sq.estimate(lambda rows: bumpy(np.nan_to_num(rows)), X[:3], X[2:3], n_calls=100)
    assert not result.values[:, 3].any()
    assert (result.values[:, 4] != 0).tolist() == [True, False, False]
    assert not result.values[2].any()
    assert sq.estimate(bumpy, numbers(0, 4), numbers(3, 4)).shape == (0, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"predict": SVR()}, "model.predict"),
        ({"predict": lambda rows: ["yes"] * len(rows)}, "predict_proba"),
        ({"predict": lambda rows: 1.0}, "shape"),
        ({"predict": lambda rows: rows[:, 0] * np.nan}, "NaN"),
        ({"background": None}, "background"),
        ({"background": numbers(0, 4)}, "no rows"),
        ({"background": numbers(3, 5)}, "5 columns"),
        ({"background_weights": [1, -1, 1]}, "negative"),
        ({"n_calls": 10}, "at least 64"),
        ({"n_calls": 1e4}, "whole number"),
        ({"batch_size": 0}, "batch_size"),
        ({"index": "shapley"}, "index"),
        (
            {"X": numbers(1, 60), "background": numbers(2, 60, 1), "n_calls": 10**13},
            "Lower n_calls",
        ),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"predict": bumpy, "X": numbers(1, 4, 1), "background": numbers(3, 4)}
    with pytest.raises((ValueError, TypeError), match=message):
        sq.estimate(**arguments | change)


def test_games_are_named_and_limited():
    result = sq.estimate_game(lambda z: z @ [3, 2, 2] >= 4, 3, player_names="abc")
    np.testing.assert_allclose(result["a"].values, 1 / 3)
    assert "cooperative" in repr(result)
    with pytest.raises(sq.TooLargeError, match="10,000 players"):
        sq.estimate_game(np.sum, 10**9)


@pytest.mark.parametrize("cells", [[1, "1"], [2**70 + 1, 2**70]])
def test_cells_that_print_or_round_alike_still_differ(cells):
    frame = pd.DataFrame({"code": pd.Series(cells, dtype=object), "other": [1, 2]})
    result = sq.estimate(lambda rows: rows["code"] == cells[0], frame[:1], frame[1:])
    np.testing.assert_allclose(result.values, [[1, 0]], atol=1e-15)


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("as_row", [pd.Series, list, np.array])
def test_a_row_of_floats_takes_the_backgrounds_integers(library, as_row):
    background = library.DataFrame({"a": [0.5, 1.5], "k": [1, 7]})

    def predict(rows):
        return np.array(rows["a"]) + [10 * (str(k) == "7") for k in rows["k"].to_list()]

    row = pd.Series({"a": 2.0, "k": 7}) if as_row is pd.Series else as_row([2.0, 7.0])
    np.testing.assert_allclose(sq.estimate(predict, row, background).values, [[1.0, 5.0]])


@pytest.mark.parametrize(
    "background",
    [
        pd.DataFrame({"a": [0.5, 1.5, 2.5], "k": pd.array([1, 7, None], "Int64")}),
        pd.DataFrame({"a": [0.5, 1.5, 2.5], "k": pd.array([1, 7, None], "Int8")}),
        pd.DataFrame({"a": [0.5, 1.5, 2.5], "k": pd.array([1, 7, None], "int64[pyarrow]")}),
        pl.DataFrame({"a": [0.5, 1.5, 2.5], "k": [1, 7, None]}),
        pa.table({"a": [0.5, 1.5, 2.5], "k": [1, 7, None]}),
    ],
)
@pytest.mark.parametrize("labels", [[7.0], [np.nan], [7.0, np.nan]])
def test_integers_with_gaps_stay_integers(background, labels):
    def predict(rows):
        frame = nw.from_native(rows)
        assert frame.schema["k"].is_integer()
        return frame["a"].to_numpy() + [10 * (str(k) == "7") for k in frame["k"].to_list()]

    result = sq.estimate(predict, np.array([[2.0, k] for k in labels]), background)
    np.testing.assert_allclose(result.values, [[0.5, 10 * (k == 7) - 10 / 3] for k in labels])


@pytest.mark.parametrize("library", [pd, pl])
def test_a_row_of_floats_does_not_overflow_the_backgrounds_narrow_integers(library):
    background = library.DataFrame({"a": np.uint8([1, 2, 3]), "k": np.uint8([3, 2, 1])})
    result = sq.estimate(lambda rows: rows["a"] * rows["k"], np.array([[20.0, 20.0]]), background)
    np.testing.assert_allclose(result.totals, [400])


@pytest.mark.parametrize("kind", ["boolean", "bool[pyarrow]"])
def test_truth_values_with_gaps_stay_truth_values(kind):
    background = pd.DataFrame({"a": [0.5, 1.5], "flag": pd.array([False, None], kind)})
    rows = np.array([[1.0, 1.0], [1.0, np.nan], [1.0, 0.0]])
    result = sq.estimate(lambda r: (~r["flag"]).fillna(False).astype(float), rows, background)
    np.testing.assert_allclose(result.values, [[0, -0.5], [0, -0.5], [0, 0.5]], atol=1e-15)


def test_an_outlier_in_a_large_background_gets_enough_calls():
    """By its weight alone it would get 8 of them, although it makes up most of the values."""
    rng = np.random.default_rng(0)
    X, background = rng.normal(size=(30, 7)), rng.normal(size=(500, 7))
    background[-1] = 3.0

    def mean(rows):
        return np.exp(rows.sum(axis=1) / 2.5)

    exact = sq.estimate(mean, X, background, n_calls=10**5)
    assert not exact.standard_errors.any()
    sampled = sq.estimate(mean, X, background, n_calls=4000)
    errors = sampled.values - exact.values
    assert np.linalg.norm(errors) < 0.2 * np.linalg.norm(exact.values)
    assert (abs(errors) <= 1.96 * sampled.standard_errors).mean() > 0.91
    np.testing.assert_allclose(sampled.totals, mean(X), atol=1e-11)
