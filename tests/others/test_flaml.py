import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV

import shapquad as sq
from tests import twins
from tests.others.tree_checks import X, Y, assert_called, assert_exact

flaml = pytest.importorskip("flaml")
default = pytest.importorskip("flaml.default")
# In FLAML's own order, which is that of the explainer's features.
FRAME = pd.DataFrame(
    {
        "job": pd.Series(np.where(X.d > 0, "cook", "nurse"), dtype=object).mask(X.a > 1.5),
        "my size": X.c.mask(X.b > 1),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta((X.b * 60).round(), "D"),
    }
)
TARGET = Y + 2 * (X.d > 0).to_numpy() + 2 * (FRAME.day.dt.dayofweek > 3).to_numpy()


def searched(learners, rows=FRAME, target=TARGET, task="regression", **options):
    model = flaml.AutoML()
    settings = {
        "max_iter": len(learners),
        "n_jobs": 1,
        "verbose": 0,
        "eval_method": "holdout",
    } | options
    model.fit(rows, target, task=task, estimator_list=learners, **settings)
    return model


@pytest.mark.parametrize("learner", ["lgbm", "rf", "xgboost"])
def test_a_search(learner):
    model = searched([learner], FRAME.iloc[:, ::-1].assign(constant=1))
    if learner == "xgboost":  # which adds up in float32
        totals = sq.Explainer(model).predict(FRAME)
        np.testing.assert_allclose(totals, model.predict(FRAME), atol=1e-5)
    else:
        assert_exact(model, model.predict, FRAME)
    assert sq.Explainer(model)(FRAME[:0]).values.shape == (0, 3)
    with pytest.raises(ValueError, match="fitted with labels such as"):
        sq.explain(model, FRAME.assign(job=1))


def test_classes_keep_their_labels():
    rows = X.to_numpy()
    model = searched(["lgbm"], rows, np.where(Y > 0, "yes", "no"), "classification")
    positive = lambda rows: model.predict_proba(rows)[:, 1]  # noqa: E731
    result = assert_exact(model, positive, rows, output="response", is_sum=False)
    assert list(result.output_names) == ["yes"]


def test_an_ensemble():
    model = searched(["lgbm", "rf"], X, Y, ensemble={"n_jobs": 1}, max_iter=4)
    result = sq.explain(model, X[:2], X[-4:])
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_values, model.predict(X[:2]))


def test_a_learner_that_mixes_columns_is_called():
    model = searched(["sgd"], X, Y)
    assert_called(model, model.predict)


def test_models_with_default_settings():
    model = default.LGBMRegressor(n_estimators=4, n_jobs=1, verbose=-1)
    with pytest.raises(ValueError, match="not fitted"):
        sq.Explainer(model)
    assert_exact(model.fit(FRAME, TARGET), model.predict, FRAME)
    forest = default.RandomForestClassifier(n_estimators=3).fit(X, np.where(Y > 0, "yes", "no"))
    assert list(assert_exact(forest, forest.predict_proba).output_names) == ["no", "yes"]


def test_gaps_after_rows_without_any():
    model = default.LGBMRegressor(n_estimators=4, n_jobs=1, verbose=-1).fit(X, Y)
    explainer, rows = sq.Explainer(model), X.mask(X > 0.5)
    for own in X, X, rows:
        np.testing.assert_allclose(explainer.predict(own), model.predict(own), atol=1e-12)


def test_a_calibrator_of_scores_that_skip_the_fitted_steps():
    rows, inner = X.mask(X > 1), default.LGBMClassifier(n_estimators=4, n_jobs=1, verbose=-1)
    model = CalibratedClassifierCV(inner, cv=2).fit(rows, Y > 0)
    totals = sq.Explainer(model, rows[:4], output="response").predict(rows)
    np.testing.assert_allclose(totals, model.predict_proba(rows)[:, 1], atol=1e-9)


@pytest.mark.parametrize(
    ("order", "is_clear"),
    [
        (["day", "month_day"], True),
        (["quarter_day", "day"], True),
        (["year_day", "day"], False),  # just where FLAML would put the year
    ],
)
def test_a_column_that_is_named_like_a_part_of_a_date(order, is_clear):
    rows = pd.DataFrame({name: FRAME.day if name == "day" else X.c for name in order})
    model = default.LGBMRegressor(n_estimators=4, n_jobs=1, verbose=-1).fit(rows, Y + 3 * X.c)
    result = sq.explain(model, rows[:3], rows[3:9])
    worth = twins.interventional_worth(model.predict, rows[:3], rows[3:9])
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-12)

    expected = sq.explain(model, rows)
    np.testing.assert_allclose(expected.totals, model.predict(rows), atol=1e-12)
    bare = sq.Explainer(model)
    if not is_clear:
        with pytest.raises(ValueError, match="also what FLAML calls a part of the date"):
            bare(rows)
        bare = sq.Explainer(model, feature_names=order)
    np.testing.assert_array_equal(bare(rows).values, expected.values)


def test_a_search_that_is_called_whole():
    rows = FRAME[["job", "my size"]]
    model = searched(["kneighbor"], rows)
    assert_called(model, model.predict, rows)
