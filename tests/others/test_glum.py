import numpy as np
import pytest

import shapquad as sq
from tests.enumerated import assert_exact, assert_pickles, policies

glum = pytest.importorskip("glum")
Model = glum.GeneralizedLinearRegressor

FRAME, SCORE = policies(200)
FRAME = FRAME.astype({"job": "category"})[["a", "job", "b", "size"]]
X, BACKGROUND = FRAME[:3], FRAME[5:11]


def assert_both_scales(model, X, background):
    assert_exact(model, model.predict, X, background, output="response")
    return assert_exact(model, model.linear_predictor, X, background)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({"drop_first": True}, SCORE),
        ({"family": "poisson"}, abs(SCORE)),
        ({"family": "tweedie (1.5)"}, abs(SCORE)),
        ({"family": "binomial"}, SCORE > 0),
        ({"family": "binomial", "link": "cloglog"}, SCORE > 0),
        ({"formula": "a + np.log(size) + C(job) + bs(b, 4)", "family": "gamma"}, abs(SCORE)),
        ({"formula": "a * b + size:job", "family": "poisson"}, abs(SCORE)),
    ],
)
def test_families_links_and_formulas(options, target):
    explainer = assert_both_scales(Model(alpha=0.01, **options).fit(FRAME, target), X, BACKGROUND)
    assert explainer.is_additive
    assert_pickles(explainer, X)


@pytest.mark.parametrize("method", ["zero", "convert"])
@pytest.mark.parametrize("drop_first", [False, True])
def test_missing_labels(method, drop_first):
    frame = FRAME.assign(job=FRAME.job.mask(np.arange(200) % 5 == 1))
    model = Model(alpha=0.01, cat_missing_method=method, drop_first=drop_first).fit(frame, SCORE)
    assert_exact(model, model.predict, frame[:3], frame[5:11])


def test_plain_numbers_and_cross_validation():
    frame = FRAME.drop(columns="job")
    model = glum.GeneralizedLinearRegressorCV(n_alphas=3, cv=2, family="poisson")
    for rows, names in [(frame, list(frame)), (frame.to_numpy(), None)]:
        explainer = assert_both_scales(model.fit(rows, abs(SCORE)), rows[:3], rows[5:9])
        assert explainer.input_names == names


def test_labels_and_refusals():
    explainer = sq.Explainer(Model(alpha=0.01).fit(FRAME, SCORE), BACKGROUND)
    np.testing.assert_array_equal(explainer(X.astype({"job": str})).values, explainer(X).values)
    for change, message in [({"job": "new"}, "'new'"), ({"job": None}, "missing values")]:
        with pytest.raises(ValueError, match=message):
            explainer(X.assign(**change))
    with pytest.raises(ValueError, match="not fitted"):
        sq.read_model(Model())


def test_a_formula_that_needs_a_context():
    model = Model(formula="twice(a) + b").fit(FRAME, SCORE, context={"twice": lambda x: 2 * x})
    with pytest.raises(ValueError, match=r"formula cannot be applied.*twice"):
        sq.Explainer(model, BACKGROUND)
