import lightgbm as lgb
import numpy as np
import pytest

import shapquad as sq
from shapquad import budgets
from shapquad.explainer import run_of
from tests.enumerated import (
    assert_exact,
    assert_exact_in_groups,
    assert_gradient_is_banzhaf,
    assert_pickles,
    policies,
)

FRAME, SCORE = policies(600)
FRAME = FRAME.astype({"job": "category"})
FRAME.loc[1::7, "a"], FRAME.loc[2::9, "b"], FRAME.loc[::5, "size"] = np.nan, 0.0, 0.0
X, BACKGROUND = FRAME[:4].copy(), FRAME[6:14]
X.loc[3, "b"] = np.nan  # which training never saw there
SMALL = {"linear_tree": True, "n_estimators": 5, "num_leaves": 8, "verbose": -1, "n_jobs": 1}


@pytest.mark.parametrize(
    "options",
    [{}, {"use_missing": False}, {"boosting_type": "dart"}, {"min_child_samples": 400}],
)
def test_regression(options):
    model = lgb.LGBMRegressor(**SMALL, **options).fit(FRAME, SCORE)
    weights = np.arange(1.0, 9)
    explainer = assert_exact(
        model, model.predict, X, BACKGROUND, order=2, background_weights=weights
    )
    assert explainer.is_additive


def test_deep_trees_with_gaps_in_every_column_and_leaves_too_small_for_slopes():
    gaps = np.random.default_rng(0).random(FRAME.shape) < 0.2
    frame = FRAME.mask(gaps)
    model = lgb.LGBMRegressor(**SMALL | {"num_leaves": 60, "min_child_samples": 2})
    assert_exact(model.fit(frame, SCORE), model.predict, frame[:6], frame[6:30])


def test_the_parts_keep_their_tables_within_one_budget(monkeypatch):
    model = lgb.LGBMRegressor(**SMALL | {"n_estimators": 30}).fit(FRAME, SCORE)

    def values_and_kept_bytes():
        explainer = sq.Explainer(model, FRAME)
        [solver] = run_of(explainer, FRAME).solvers([1]).by_order
        return [explainer(FRAME).values for _ in range(2)], solver.count_kept_bytes()

    expected, n_bytes = values_and_kept_bytes()
    monkeypatch.setattr(budgets, "WORKING_BYTES", n_bytes)
    values, fewer_bytes = values_and_kept_bytes()
    assert 0 < fewer_bytes <= n_bytes / 2
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("cuts", [[0], [-1, 1]])
def test_classes(cuts):
    model = lgb.LGBMClassifier(**SMALL).fit(FRAME, np.digitize(SCORE, cuts))
    kept = 1 if len(cuts) == 1 else slice(None)
    assert_exact(model, lambda rows: model.predict(rows, raw_score=True), X, BACKGROUND)
    assert_exact(model, lambda z: model.predict_proba(z)[:, kept], X, BACKGROUND, output="response")


def test_file_groups_and_gradient(tmp_path):
    model = lgb.LGBMRegressor(**SMALL).fit(FRAME, SCORE)
    model.booster_.save_model(path := tmp_path / "model.txt")
    explainer = assert_exact(path, model.predict, X, BACKGROUND)
    assert_pickles(explainer, X)
    assert_gradient_is_banzhaf(explainer, X)
    assert_exact_in_groups(model, X, BACKGROUND)


def test_refusals(tmp_path):
    model = lgb.LGBMRegressor(**SMALL).fit(FRAME, SCORE)
    with pytest.raises(ValueError, match="needs a background"):
        sq.Explainer(model)
    with pytest.raises(ValueError, match="infinity"):
        sq.explain(model, X.assign(a=np.inf), BACKGROUND)
    text = model.booster_.model_to_string().replace("\nnum_features=0", "\nnum_features=9", 1)
    (path := tmp_path / "model.txt").write_text(text)
    with pytest.raises(ValueError, match="corrupt"):
        sq.read_model(path)
