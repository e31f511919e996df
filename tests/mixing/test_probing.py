"""Rules that show only when certain rows meet certain background rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import shapquad as sq
from shapquad.core import probing
from tests import twins

ROW, DONORS = 41, [17, 500, 998]


def table(n_rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 4)).round(3), columns=list("abcd"))
    return frame.assign(job=rng.choice(["fixed", "none"], n_rows))


def model_with(rule):
    def step(frame):
        return frame.assign(job=frame.job == "fixed", made=rule(frame)).astype(float)

    model = make_pipeline(FunctionTransformer(step), Ridge()).fit(table(50, 0), np.arange(50))
    model[-1].coef_[-1] = 100.0
    return model


def is_near(numbers, number):
    return abs(numbers - number) < 1e-9


def assert_exact_for_the_row(model, rows, background, players):
    result = sq.explain(model, rows, background)
    worth = twins.interventional_worth(model.predict, rows[ROW : ROW + 1], background)
    assert result.dependencies["made"] == players
    np.testing.assert_allclose(result.values[ROW : ROW + 1], twins.values(worth), atol=1e-10)


@pytest.mark.parametrize("follows", [0, 1])
@pytest.mark.parametrize("seed", range(2))
def test_every_pair_is_tried_for_a_narrow_band_between_ordinary_numbers(seed, follows):
    rows, background = table(100, seed + 1), table(1000, seed + 10)
    rows.loc[ROW, "a"], background.loc[DONORS[-seed], "b"] = 0.12345, 0.02345
    model = model_with(lambda f: follows * f.a + is_near(f.a - f.b, 0.1) * is_near(f.a, 0.12345))
    assert_exact_for_the_row(model, rows, background, ("a", "b"))


@pytest.mark.parametrize(
    ("column", "value"), [("job", "rare"), ("b", 77.0), ("b", -77.0), ("job", None)]
)
def test_with_too_many_pairs_each_row_still_meets_each_kind_of_value(column, value, monkeypatch):
    monkeypatch.setattr(probing, "_PAIRS_WITH_THE_BACKGROUND", 4000)
    rows, background = table(100, 1), table(1000, 2)
    rows.loc[ROW, "a"], background.loc[DONORS, column] = 0.12345, value
    model = model_with(
        lambda f: is_near(f.a, 0.12345) & (f[column] == value if value else f[column].isna())
    )
    assert_exact_for_the_row(model, rows, background, ("a", column))


def test_a_rare_row_meets_an_ordinary_background_row_among_very_many_rows(monkeypatch):
    monkeypatch.setattr(probing, "_PAIRS_WITH_THE_BACKGROUND", 8000)
    rows, background = table(3000, 1), table(100, 2)
    rows.loc[ROW, "job"], background.loc[DONORS[0], "b"] = "rare", 0.02345
    model = model_with(lambda f: (f.job == "rare") & is_near(f.b, 0.02345))
    assert_exact_for_the_row(model, rows, background, ("b", "job"))


@pytest.mark.parametrize("n_players", [1, 2, 3, 4, 7, 11, 36, 100])
def test_each_player_is_once_present_while_each_other_is_absent(n_players):
    prober = probing.Prober(None, np.arange(n_players), 1, None)
    coalitions = prober._coalitions([], 9)
    are_parted = (coalitions[..., :, None] & ~coalitions[..., None, :]).any(axis=0)
    assert (are_parted ^ np.eye(n_players, dtype=bool)).all()


def test_the_game_tests_a_declaration_on_the_hybrids_that_it_makes():
    rows, background = table(100, 1), table(1000, 2)
    rows.loc[ROW, "a"], background.loc[DONORS[0], "c"] = 0.12345, 0.02345
    model = model_with(lambda f: f.a + is_near(f.a, 0.12345) * is_near(f.c, 0.02345))
    declared = {name: name for name in rows} | {"made": "a", "d": ["a", "d"]}
    with pytest.raises(sq.AdditivityError, match=r"dependencies=\{'made': \['a', 'c'\]\}"):
        sq.explain(model, rows, background, dependencies=declared)


def test_bad_options_are_refused_before_any_probing():
    calls = []
    explainer = sq.Explainer(model_with(lambda f: calls.append(1) or f.a), table(5, 1))
    calls.clear()
    with pytest.raises(ValueError, match="log_loss"):
        explainer(table(3, 2), y=[0, 1, 0])
    assert not calls
