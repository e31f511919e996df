from functools import partial

import numpy as np
import pytest

import shapquad as sq
from tests import twins
from tests.enumerated import assert_exact, assert_pickles, policies

pytest.importorskip("statsmodels")
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf

pytestmark = pytest.mark.filterwarnings("ignore")
FRAME, SCORE = policies(200)
DATA = FRAME.assign(y=SCORE, bit=(SCORE > 0) * 1, n=np.round(SCORE**2), pay=1 + abs(SCORE))
DESIGN = sm.add_constant(FRAME.drop(columns="job"))
X, BACKGROUND = FRAME[:3], FRAME[5:11]
families, links = sm.families, sm.families.links


@pytest.mark.parametrize(
    ("make", "target"),
    [
        (sm.OLS, "y"),
        (partial(sm.WLS, weights=FRAME["size"]), "y"),
        (sm.RLM, "y"),
        (sm.QuantReg, "y"),
        (partial(sm.MixedLM, groups=FRAME.job), "y"),
        (sm.Logit, "bit"),
        (sm.Probit, "bit"),
        (sm.Poisson, "n"),
        (sm.NegativeBinomial, "n"),
        (partial(sm.NegativeBinomial, loglike_method="geometric"), "n"),
        (sm.NegativeBinomialP, "n"),
        (sm.GeneralizedPoisson, "n"),
        (partial(sm.GLM, family=families.Gamma(links.Log())), "pay"),
        (partial(sm.GLM, family=families.Gamma()), "pay"),
        (partial(sm.GLM, family=families.Binomial(links.CLogLog())), "bit"),
        (partial(sm.GEE, groups=FRAME.job, family=families.Poisson()), "n"),
    ],
)
def test_models_of_columns(make, target):
    results = make(DATA[target], DESIGN).fit()
    explainer = assert_exact(results, results.predict, DESIGN[:3], DESIGN[5:11], output="response")
    assert explainer.input_names == list(DESIGN)


def test_arrays_penalties_and_removed_data():
    rows = DESIGN.to_numpy()
    results = sm.OLS(DATA.y, rows).fit_regularized(alpha=0.1)
    assert assert_exact(results, results.predict, rows[:3], rows[5:11]).input_names is None
    results = sm.Logit(DATA.bit, DESIGN).fit()
    assert list(results.params.index) == list(DESIGN)
    results.remove_data()
    explainer = assert_exact(
        results, partial(results.predict, which="linear"), DESIGN[:3], DESIGN[5:9]
    )
    assert explainer.input_names == list(DESIGN)


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
@pytest.mark.parametrize(
    "terms",
    [
        "a + I(b**2) + np.log(size) + C(job)",
        "a * b + job:size + center(a) - 1",
        "bs(size, df=4) + I(a * b / size) + C(job):a:b",
        "bs(size, df=3):C(job, Sum) + C(a > b):job",
    ],
)
def test_formulas(terms, engine, monkeypatch):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", engine)
    results = smf.ols(f"y ~ {terms}", DATA).fit()
    explainer = assert_exact(results, results.predict, X, BACKGROUND, order=2)
    assert explainer.is_additive
    assert_pickles(explainer, DATA[:3])
    results = smf.logit(f"bit ~ {terms}", DATA).fit(method="bfgs")
    assert_exact(results, results.predict, X, BACKGROUND, output="response")


@pytest.mark.parametrize("terms", ["a + b + size + job", "a * b + size * job"])
@pytest.mark.parametrize("make", [smf.poisson, partial(smf.glm, family=families.Poisson())])
def test_exposure(make, terms):
    results = make(f"n ~ {terms}", DATA, exposure=DATA.pay).fit()
    result = sq.explain(results, X, BACKGROUND, output="response", offset=np.log([2.0] * 3))
    worth = twins.interventional_worth(partial(results.predict, exposure=2.0), X, BACKGROUND)
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-10)


def test_several_classes_and_quoted_names():
    data = DATA.rename(columns={"b": "b c"}).assign(y=np.digitize(SCORE, [-1, 1]))
    results = smf.mnlogit("y ~ a * Q('b c') + job", data).fit()
    rows = data[["a", "b c", "job"]]
    assert_exact(results, results.predict, rows[:3], rows[5:9], output="response")


@pytest.mark.parametrize(
    "make",
    [
        partial(smf.mixedlm, groups="job"),
        partial(smf.gee, groups="job", family=families.Poisson()),
        smf.negativebinomial,
        smf.quantreg,
    ],
)
def test_formulas_of_other_models(make):
    data = DATA.astype({"job": "category"}).assign(big=DATA["size"] > 2)
    results, rows = make("n ~ a * big + b:job", data=data).fit(), data[["a", "b", "job", "big"]]
    explainer = assert_exact(results, results.predict, rows[:3], rows[5:9], output="response")
    as_text = rows[:3].astype({"job": str})
    np.testing.assert_allclose(explainer(as_text).values, explainer(rows[:3]).values)


def test_other_frames():
    import polars as pl

    explainer = sq.Explainer(smf.ols("y ~ a * b + size * job", DATA).fit(), BACKGROUND)
    other = pl.DataFrame({name: X[name].tolist() for name in X})
    np.testing.assert_allclose(explainer(other).values, explainer(X).values)


def test_what_is_called_or_refused():
    explainer = sq.Explainer(smf.ols("y ~ a + b + np.log(size) + job", DATA).fit(), BACKGROUND)
    for change, message in [
        ({"a": np.nan}, "missing values in column 'a'"),
        ({"job": None}, "missing values in column 'job'"),
        ({"size": 0.0}, "NaN or infinite"),
        ({"job": "unseen"}, "unseen"),
    ]:
        with pytest.raises(ValueError, match=message):
            explainer(X.assign(**change))
    with pytest.raises(sq.UnsupportedModelError, match="depends on the other rows"):
        sq.explain(smf.ols("y ~ I(a - a.mean()) + b", DATA).fit(), X, BACKGROUND)
    skewed = DATA[:4].assign(a=[1.0, 2, 3, 50])
    with pytest.raises(sq.UnsupportedModelError, match="depends on the other rows"):
        sq.Explainer(smf.ols("y ~ I(a / a.max())", DATA).fit(), skewed)
    with pytest.raises(ValueError, match="results that its fit"):
        sq.read_model(sm.OLS(DATA.y, DESIGN))
    truncated = sm.TruncatedLFPoisson(DATA.n + 1, DESIGN).fit()
    assert sq.explain(truncated, DESIGN[:2], DESIGN[5:9]).calls_model


def test_columns_with_two_levels_of_names():
    rows = DATA[["a", "b"]].set_axis([["x", "x"], ["a", "b"]], axis=1)
    results = sm.OLS(DATA.y, rows).fit()
    assert_exact(results, results.predict, rows[:3], rows[3:9])
