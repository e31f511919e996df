import numpy as np
import pandas as pd
import pytest

import shapquad as sq
from tests.others.tree_checks import X, Y, assert_exact

gpboost = pytest.importorskip("gpboost")
SMALL = {"verbose": -1, "num_threads": 1, "num_leaves": 5, "min_data_per_group": 5}
FRAME = X.assign(a=X.a.mask(X.d > 1), d=pd.Categorical(np.where(Y > 0.5, "high", "low")))


def train(rows=X, target=Y, gp_model=None, **options):
    return gpboost.train(SMALL | options, gpboost.Dataset(rows, target), 5, gp_model=gp_model)


def latent(model):
    return lambda rows: model.predict(rows.copy(), pred_latent=True, ignore_gp_model=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "tobit"},
        {"use_nesterov_acc": True},
        {"use_nesterov_acc": True, "momentum_offset": 3},
        {"use_nesterov_acc": True, "momentum_schedule_version": 0, "nesterov_acc_rate": 1 / 3},
    ],
    ids=str,
)
def test_trees(options):
    model = train(FRAME, **options)
    assert_exact(model, latent(model), FRAME)


def test_a_frame_with_truth_values_is_rounded():
    rows = X.assign(d=X.d > 0)
    model = train(rows)
    assert_exact(model, latent(model), rows)
    split = model.dump_model()["tree_info"][0]["tree_structure"]
    edge = np.nextafter(split["threshold"], [-np.inf, np.inf])
    rows = rows[:2].assign(**{rows.columns[split["split_feature"]]: edge})
    np.testing.assert_allclose(sq.Explainer(model).predict(rows), latent(model)(rows))


def test_mean_and_scale():
    model = train(objective="mean_scale_regression")

    def parameters(rows):
        predicted = model.predict(rows)
        return np.c_[predicted["pred_mean"], np.log(predicted["pred_var"])]

    assert_exact(model, parameters)


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli_probit"])
def test_random_effects_are_left_out(likelihood):
    groups = np.arange(len(X)) % 7
    effects = gpboost.GPModel(group_data=groups, likelihood=likelihood)
    model = train(X, Y if likelihood == "gaussian" else Y > 0, effects)

    def fixed_effect(rows):
        anywhere = np.zeros(len(rows), int)
        return model.predict(rows, group_data_pred=anywhere, pred_latent=True)["fixed_effect"]

    assert assert_exact(model, fixed_effect).scale == "fixed effect"
    with pytest.raises(ValueError, match="random effects"):
        sq.Explainer(model, X, output="response")


def test_a_classifier():
    model = gpboost.GPBoostClassifier(n_estimators=3, n_jobs=1)
    with pytest.raises(ValueError, match="not fitted"):
        sq.Explainer(model)
    model.fit(X, np.array(["low", "middle", "top"])[np.digitize(Y, [-0.5, 0.5])])
    result = assert_exact(model, model.predict_proba, output="response", is_sum=False)
    assert list(result.output_names) == ["low", "middle", "top"]
