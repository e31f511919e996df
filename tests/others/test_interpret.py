import numpy as np
import pandas as pd
import pytest

import shapquad as sq
from tests import twins
from tests.enumerated import (
    assert_exact,
    assert_exact_in_groups,
    assert_gradient_is_banzhaf,
    assert_pickles,
    policies,
)

glassbox = pytest.importorskip("interpret.glassbox")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FRAME, SCORE = policies(150)
FRAME.loc[1::7, "a"], FRAME.loc[2::9, "job"] = np.nan, None
X, BACKGROUND = FRAME[:4].copy(), FRAME[6:14]
X.loc[3, "job"] = "unseen"
SMALL = {"max_rounds": 8, "outer_bags": 1, "n_jobs": 1, "max_bins": 32, "max_interaction_bins": 6}
SMALL |= {"smoothing_rounds": 0, "interaction_smoothing_rounds": 0, "learning_rate": 0.3}


@pytest.fixture(scope="module")
def model():
    terms = [(1, 0), (2, 3), (0, 1, 3)]
    return glassbox.ExplainableBoostingRegressor(interactions=terms, **SMALL).fit(FRAME, SCORE)


def test_terms_of_two_and_three_inputs(model):
    weights = np.arange(1.0, 9)
    explainer = assert_exact(
        model, model.predict, X, BACKGROUND, order=2, background_weights=weights
    )
    assert explainer.is_additive
    assert_pickles(explainer, X)
    assert_gradient_is_banzhaf(explainer, X)
    assert_exact_in_groups(model, X, BACKGROUND)


def test_the_training_rows_are_the_default_background(model):
    worth = twins.interventional_worth(model.predict, X, FRAME)
    np.testing.assert_allclose(sq.explain(model, X).values, twins.values(worth), atol=1e-12)


def test_numbers_on_the_cuts(model):
    assert_exact(model, model.predict, X[:3].assign(b=model.bins_[1][-1][:3]), BACKGROUND)


@pytest.mark.parametrize(("cuts", "pairs"), [([0], 0), ([0], 2), ([-1, 1], [(0, 1)])])
def test_classifiers(cuts, pairs):
    labels = np.array(["low", "mid", "top"])[np.digitize(SCORE, cuts)]
    model = glassbox.ExplainableBoostingClassifier(interactions=pairs, **SMALL).fit(FRAME, labels)
    kept = 1 if len(cuts) == 1 else slice(None)
    explainer = assert_exact(model, model.decision_function, X, BACKGROUND)
    assert explainer.output_names[-1] == model.classes_[-1]
    assert_exact(model, lambda z: model.predict_proba(z)[:, kept], X, BACKGROUND, output="response")


def test_a_wide_probability_is_sampled_near_the_truth():
    rows = np.random.default_rng(0).normal(size=(200, 24))
    model = glassbox.ExplainableBoostingClassifier(interactions=[(0, 1), (2, 3)], **SMALL)
    model.fit(rows, rows.sum(axis=1) > 0)
    exact = sq.explain(model, rows[:1], rows[1:3], output="response", relative_error=0).values
    sampled = sq.explain(model, rows[:1], rows[1:3], output="response")
    assert sampled.method == "sampling"
    np.testing.assert_allclose(sampled.values, exact, atol=0.05 * abs(exact).max())


def test_a_log_link_on_an_array_with_numbers_for_labels():
    rows = np.column_stack([FRAME.b, FRAME["size"].round(), FRAME.b > 0])
    types = ["continuous", "nominal", "nominal"]
    model = glassbox.ExplainableBoostingRegressor(
        feature_types=types, objective="poisson_deviance", interactions=1, **SMALL
    ).fit(rows, abs(SCORE))
    assert_exact(model, model.predict, rows[:3], rows[3:9], output="response")
    typed = pd.DataFrame(rows[:9]).astype({1: int, 2: bool})
    assert_exact(model, lambda z: np.log(model.predict(z)), typed[:3], typed[3:])


def test_other_models():
    with pytest.raises(ValueError, match="not fitted"):
        sq.read_model(glassbox.ExplainableBoostingRegressor())
    rows = FRAME[["b", "size"]]
    assert sq.explain(glassbox.RegressionTree().fit(rows, SCORE), rows[:2], rows[2:6]).calls_model


def test_text_in_a_column_of_numbers(model):
    rows = FRAME[:9].astype({"a": str, "b": str}).astype({"a": object})
    rows.loc[0, "b"], rows.loc[1, "a"], rows.loc[4, "b"] = " ", None, "n/a"
    assert_exact(model, model.predict, rows[:3], rows[3:])


def test_feature_names_that_only_relabel_the_columns():
    model = glassbox.ExplainableBoostingRegressor(list("ABCD"), interactions=0, **SMALL)
    assert_exact(model.fit(FRAME, SCORE), model.predict, X, BACKGROUND)
    assert sq.explain(model, X.to_numpy()).feature_names == list("ABCD")


def test_noisy_or_estimated_counts_are_no_background():
    from interpret.privacy import DPExplainableBoostingRegressor

    rows = FRAME[["b", "size"]]
    private = DPExplainableBoostingRegressor(max_rounds=3, n_jobs=1, random_state=0)
    options = {"objective": "poisson_deviance", "interactions": 0, **SMALL}
    halves = [
        glassbox.ExplainableBoostingRegressor(**options).fit(rows[at::2], abs(SCORE[at::2]))
        for at in range(2)
    ]
    for model in private.fit(rows, SCORE), glassbox.merge_ebms(halves):
        assert_exact(model, model.predict, rows[:3], rows[3:9], output="response")
        with pytest.raises(ValueError, match="needs a background"):
            sq.Explainer(model)
