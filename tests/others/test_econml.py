import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import shapquad as sq
from tests.others.tree_checks import TREATED, X, Y, assert_called, assert_exact

grf, dml, policy, linear_models = (
    pytest.importorskip(f"econml.{name}")
    for name in ("grf", "dml", "policy", "sklearn_extensions.linear_model")
)
ROWS = X.to_numpy()
SMALL = {"n_estimators": 4, "max_depth": 3, "n_jobs": 1, "random_state": 0}
DOSES = np.random.default_rng(1).normal(size=(len(X), 2))


def test_sums():
    forest = grf.RegressionForest(**SMALL).fit(ROWS, np.c_[Y, X.d])
    tree = grf.CausalForest(**SMALL).fit(ROWS, TREATED, Y * TREATED).estimators_[0]
    for model in forest, tree:
        assert_exact(model, model.predict, ROWS)


@pytest.mark.parametrize("has_intercept", [True, False])
@pytest.mark.parametrize("treatment", [TREATED, DOSES[:, 0] * 1000, DOSES], ids=range(3))
def test_a_causal_forest_is_a_ratio_of_sums(treatment, has_intercept):
    outcome = Y * treatment.reshape(len(X), -1)[:, 0]
    model = grf.CausalForest(fit_intercept=has_intercept, **SMALL).fit(ROWS, treatment, outcome)
    assert_exact(model, model.predict, ROWS, is_sum=False)
    with pytest.raises(ValueError, match="needs a background"):
        sq.Explainer(model)


def test_where_all_rows_had_the_same_treatment():
    model = grf.CausalForest(
        1, criterion="het", inference=False, min_samples_leaf=1, random_state=0
    )
    model.fit(ROWS, TREATED, Y * TREATED + X.d.to_numpy())
    is_singular = np.linalg.matrix_rank(model.predict_alpha_and_jac(ROWS)[1]) < 2
    assert is_singular.any()
    assert_exact(model, model.predict, ROWS[np.argsort(~is_singular)], is_sum=False)


def test_instruments():
    dose = DOSES[:, 0] + 0.3 * DOSES[:, 1]
    model = grf.CausalIVForest(**SMALL).fit(ROWS, dose, Y * dose, Z=DOSES[:, 0])
    assert_exact(model, model.predict, ROWS, is_sum=False)


@pytest.mark.parametrize("n_outcomes", [1, 2])
def test_double_machine_learning(n_outcomes):
    outcomes = (np.c_[Y, X.d] * DOSES[:, :1])[:, :n_outcomes].squeeze()
    model = dml.CausalForestDML(model_y=LinearRegression(), model_t=LinearRegression(), **SMALL)
    with pytest.raises(ValueError, match="not fitted"):
        sq.Explainer(model)
    model.fit(outcomes, DOSES[:, 0], X=X)
    assert_exact(model, model.const_marginal_effect, is_sum=False)
    assert sq.Explainer(model, X).input_names == list(X)


def test_other_classes_are_read_as_their_ancestors_or_called():
    lasso = linear_models.WeightedLasso(alpha=0.01).fit(ROWS, Y)
    assert sq.Explainer(lasso, ROWS).is_additive
    forest = policy.PolicyForest(**SMALL).fit(ROWS, np.c_[Y, -Y, X.d])
    assert_called(forest, forest.predict_proba, ROWS)


def test_rows_are_compared_with_the_thresholds_in_float64():
    model = grf.RegressionForest(**SMALL).fit(ROWS, Y)
    nodes, rows = model.estimators_[0].tree_, ROWS[:9].copy()
    rows[:3, nodes.feature[0]] = nodes.threshold[0] + np.array([-1e-12, 0, 1e-12])
    assert_exact(model, model.predict, rows)
