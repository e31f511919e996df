import numpy as np
import pytest
from sklearn.linear_model import Ridge

import shapquad as sq
from tests.others.tree_checks import X, Y, assert_called, assert_exact

ngboost = pytest.importorskip("ngboost")
distns = ngboost.distns
SMALL = {
    "n_estimators": 4,
    "learning_rate": 0.3,
    "col_sample": 0.75,
    "verbose": False,
    "random_state": 0,
}
ROWS = X.to_numpy()


@pytest.mark.parametrize(
    ("distribution", "target", "mean_is_a_sum"),
    [
        (distns.Normal, Y, True),
        (distns.Laplace, Y, True),
        (distns.TFixedDf, Y, True),
        (distns.NormalFixedVar, Y, True),
        (distns.MultivariateNormal(2), np.c_[Y, X.d], True),
        (distns.LogNormal, np.exp(Y / 2), False),
        (distns.Poisson, np.exp(Y / 2).astype(int), False),
    ],
)
def test_parameters_and_mean(distribution, target, mean_is_a_sum):
    model = ngboost.NGBRegressor(distribution, **SMALL).fit(ROWS, target)
    assert_exact(model, lambda rows: model.pred_param(rows).squeeze(), ROWS)
    assert_exact(model, model.predict, ROWS, output="response", is_sum=mean_is_a_sum)


def test_missing_values_and_names():
    rows = X.mask(X.d.to_numpy()[:, None] * [1, -1, 0, 0] > 0.1)
    model = ngboost.NGBRegressor(**SMALL).fit(rows, Y)
    result = assert_exact(model, lambda rows: model.pred_param(rows.to_numpy()), rows)
    assert list(result.output_names) == ["loc", "log scale"]


def test_survival():
    model = ngboost.NGBSurvival(**SMALL).fit(ROWS, np.exp(Y / 2), (X.d < 1).to_numpy(int))
    assert_exact(model, model.predict, ROWS, output="response", is_sum=False)


def test_two_classes():
    model = ngboost.NGBClassifier(**SMALL).fit(ROWS, np.where(Y > 0, "yes", "no"))
    result = assert_exact(model, lambda rows: model.pred_param(rows)[:, 0], ROWS)
    assert list(result.output_names) == ["yes"]
    positive = lambda rows: model.predict_proba(rows)[:, 1]  # noqa: E731
    assert_exact(model, positive, ROWS, output="response", is_sum=False)


def test_three_classes():
    model = ngboost.NGBClassifier(distns.k_categorical(3), **SMALL)
    model.fit(ROWS, np.digitize(Y, [-0.5, 0.5]))
    assert_exact(model, lambda rows: model.pred_dist(rows).logits.T, ROWS)
    assert_exact(model, model.predict_proba, ROWS, output="response", is_sum=False)


def test_further_training_leaves_an_explainer_alone():
    model = ngboost.NGBRegressor(**SMALL).fit(ROWS, Y)
    explainer, before = sq.Explainer(model), model.pred_param(ROWS)
    model.partial_fit(ROWS, -Y)
    np.testing.assert_allclose(explainer(ROWS).values.sum(axis=1) + explainer.base_value, before)


def test_other_learners_and_own_predictions_are_called():
    class Doubled(ngboost.NGBRegressor):
        def predict(self, rows):
            return 2 * super().predict(rows)

    for model in ngboost.NGBRegressor(Base=Ridge(), **SMALL), Doubled(**SMALL):
        assert_called(model.fit(ROWS, Y), model.predict, ROWS)
    with pytest.raises(ValueError, match="not fitted"):
        sq.Explainer(ngboost.NGBRegressor())
