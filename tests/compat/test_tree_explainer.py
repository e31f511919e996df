import pickle
from dataclasses import replace
from functools import cache

import catboost
import lightgbm
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import shap
import xgboost
from matplotlib import pyplot
from sklearn import ensemble, svm, tree

import shapquad as sq
from tests import twins

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("ignore")

# Eighths are the same in float32, in which shap's own loops read some models.
X = pd.DataFrame(np.random.default_rng(0).integers(-20, 20, (300, 4)) / 8, columns=list("abcd"))
SCORE = (X["a"] * X["b"] + X["c"] + X["d"] / 2).to_numpy()
TARGETS = {"number": SCORE, "binary": (SCORE > 0) * 1, "classes": np.digitize(SCORE, [-1, 1])}
ROWS, BACKGROUND = X[:12], X[200:260]
SMALL = {"n_estimators": 4, "max_depth": 3, "random_state": 0}
QUIET = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
FAMILIES = {
    "tree": (tree.DecisionTreeRegressor, tree.DecisionTreeClassifier, {"max_depth": 3}),
    "forest": (ensemble.RandomForestRegressor, ensemble.RandomForestClassifier, SMALL),
    "boosting": (ensemble.GradientBoostingRegressor, ensemble.GradientBoostingClassifier, SMALL),
    "histogram": (
        ensemble.HistGradientBoostingRegressor,
        ensemble.HistGradientBoostingClassifier,
        {"max_iter": 4, "max_depth": 3},
    ),
    "xgboost": (xgboost.XGBRegressor, xgboost.XGBClassifier, SMALL),
    "lightgbm": (lightgbm.LGBMRegressor, lightgbm.LGBMClassifier, SMALL | {"verbose": -1}),
    "catboost": (catboost.CatBoostRegressor, catboost.CatBoostClassifier, SMALL | QUIET),
}
CASES = [(f, t) for f in FAMILIES for t in TARGETS if (f, t) != ("boosting", "classes")]


@cache
def fitted(family, target):
    regressor, classifier, options = FAMILIES[family]
    return (regressor if target == "number" else classifier)(**options).fit(X, TARGETS[target])


def both(*arguments, **options):
    return sq.TreeExplainer(*arguments, **options), shap.TreeExplainer(*arguments, **options)


def assert_same(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def assert_same_values(explainers, *arguments, **options):
    assert_same(*(explainer.shap_values(*arguments, **options) for explainer in explainers))


@pytest.mark.parametrize(("family", "target"), CASES)
def test_path_dependent_results_match_shap(family, target):
    ours, theirs = both(fitted(family, target))
    assert_same_values((ours, theirs), ROWS)
    assert_same(ours.expected_value, theirs.expected_value)  # which shap has by now corrected
    mine, reference = ours(ROWS), theirs(ROWS)
    assert type(mine) is shap.Explanation
    assert mine.feature_names == reference.feature_names
    for field in ("values", "base_values", "data"):
        assert_same(getattr(mine, field), getattr(reference, field))
    pairs = ours.shap_interaction_values(ROWS)
    assert_same(ours(ROWS, interactions=True).values, pairs)
    assert_same(pairs.sum(axis=2), mine.values)
    their_pairs = theirs.shap_interaction_values(ROWS)
    assert_same(pairs, np.stack(their_pairs, -1) if isinstance(their_pairs, list) else their_pairs)


@pytest.mark.parametrize(("family", "target"), CASES[:-1])  # shap crashes on the last
@pytest.mark.parametrize("perturbation", ["auto", "interventional", "tree_path_dependent"])
def test_results_with_data_match_shap(family, target, perturbation):
    # XGBoost's thresholds are values of the data, on which shap's loops take the wrong branch.
    data = X + 1 / 64 if family == "xgboost" else X
    if perturbation != "tree_path_dependent":
        data = data[200:260]
    elif family == "catboost":
        pytest.skip("shap refuses CatBoost's empty leaves")
    model, masker = fitted(family, target), shap.maskers.Independent(data, max_samples=len(data))
    ours, theirs = both(model, masker, feature_perturbation=perturbation)
    assert ours.feature_perturbation == theirs.feature_perturbation
    assert_same_values((ours, theirs), ROWS + 1 / 64)
    assert np.shape(ours.expected_value) == np.shape(theirs.expected_value)
    # shap's own drops CatBoost's bias and, in older releases, XGBoost's base score for each class.
    assert_same(ours.expected_value, twins.predict(model, data).mean(axis=0))


def test_data_can_recount_the_covers():
    model = ensemble.RandomForestRegressor(3, max_depth=2, random_state=0).fit(X, SCORE)
    explainers = both(model, X[:90], feature_perturbation="tree_path_dependent")
    assert_same_values(explainers, ROWS)
    assert not np.allclose(explainers[0].shap_values(ROWS), sq.explain(model, ROWS).values)


@pytest.mark.parametrize(
    ("family", "target", "model_output"),
    [
        ("xgboost", "binary", "probability"),
        ("xgboost", "binary", "predict_proba"),
        ("histogram", "binary", "predict_proba"),
        ("lightgbm", "binary", "probability"),
        ("forest", "classes", "probability"),
        ("histogram", "number", "predict"),
        ("xgboost", "binary", "log_loss"),
        ("xgboost", "number", "log_loss"),
    ],
)
def test_model_outputs_match_shap(family, target, model_output):
    ours, theirs = both(fitted(family, target), BACKGROUND + 1 / 64, model_output=model_output)
    y = TARGETS[target][: len(ROWS)]
    assert_same_values((ours, theirs), ROWS + 1 / 64, y)
    if model_output == "log_loss":
        assert_same(ours.expected_value(1), theirs.expected_value(1))
        assert_same(ours.expected_value(y), ours(ROWS, y).base_values)
    else:
        assert_same(ours.expected_value, theirs.expected_value)
        assert_same(ours(ROWS).base_values, theirs(ROWS).base_values)


@pytest.mark.parametrize(
    ("model", "target", "method"),
    [
        (fitted("xgboost", "classes"), None, "predict_proba"),
        (fitted("catboost", "binary"), None, "predict_proba"),
        (fitted("boosting", "binary"), None, "decision_function"),
        (ensemble.IsolationForest(n_estimators=3), SCORE, "decision_function"),
        (xgboost.XGBRegressor(objective="count:poisson", **SMALL), abs(SCORE), "predict"),
    ],
)
def test_a_named_method_is_what_values_add_up_to(model, target, method):
    model = model if target is None else model.fit(X, target)
    explainer = sq.TreeExplainer(model, X, model_output=method)
    totals = explainer.shap_values(ROWS).sum(axis=1) + explainer.expected_value
    assert_same(totals, getattr(model, method)(ROWS))


@pytest.mark.parametrize("family", ["forest", "histogram", "xgboost", "lightgbm"])
@pytest.mark.parametrize("target", ["number", "classes"])
@pytest.mark.parametrize("data", [None, BACKGROUND + 1 / 64])
def test_tree_limit_counts_as_in_shap(family, target, data):
    explainers = both(fitted(family, target), data)
    before = np.copy(explainers[0].expected_value)
    for limit in (3, 7, -1)[: 1 if (family, target) == ("xgboost", "number") else 3]:
        assert_same_values(explainers, ROWS + 1 / 64, tree_limit=limit, check_additivity=False)
    assert_same(explainers[0].expected_value, before)


def test_early_stopped_xgboost_stops_at_its_best_round():
    model = xgboost.XGBRegressor(n_estimators=30, learning_rate=1, early_stopping_rounds=3)
    model.fit(X[:100], SCORE[:100], eval_set=[(X[100:], SCORE[100:] / 2)], verbose=False)
    for each in (model, model.get_booster()):
        ours, theirs = both(each)
        for limit in (None, -1, model.best_iteration + 2):
            assert_same_values((ours, theirs), ROWS, tree_limit=limit)
            assert_same(ours.expected_value_at(limit), theirs.expected_value)
    assert model.get_booster().attr("best_iteration") is not None


@pytest.mark.parametrize("target", ["number", "classes"])
@pytest.mark.parametrize("row", [X.iloc[0], X.to_numpy()[0]])
def test_one_dimensional_row(target, row):
    ours, theirs = both(fitted("forest", target))
    assert_same_values((ours, theirs), row)
    assert_same(ours.shap_interaction_values(row), theirs.shap_interaction_values(row))
    assert_same(ours(row).values, theirs.shap_values(row))


@pytest.mark.parametrize("target", ["number", "classes"])
@pytest.mark.parametrize("has_names", [False, True])
def test_dmatrix_with_gaps_and_margins(target, has_names):
    table = X.mask(X > 2) if has_names else X.mask(X > 2).to_numpy()
    options = {"objective": "multi:softprob", "num_class": 3} if target == "classes" else {}
    booster = xgboost.train(options, xgboost.DMatrix(table, TARGETS[target]), 3)
    matrix = xgboost.DMatrix(table, base_margin=X.iloc[:, : options.get("num_class", 1)])
    ours, theirs = both(booster)
    assert_same_values((ours, theirs), matrix, check_additivity=False)  # shap's trips on margins
    result = ours(matrix)
    totals = result.values.sum(axis=1) + result.base_values
    assert_same(totals, booster.predict(matrix, output_margin=True))


def test_dmatrix_with_categories_in_another_order():
    frame = X.assign(a=pd.Categorical(np.array(list("xyz"))[TARGETS["classes"]]))
    booster = xgboost.train({}, xgboost.DMatrix(frame, SCORE, enable_categorical=True), 3)
    reordered = frame.assign(a=frame["a"].cat.reorder_categories(list("zxy")))
    matrix = xgboost.DMatrix(reordered, enable_categorical=True)
    expected = booster.predict(matrix, pred_contribs=True)[:, :-1]
    assert_same(sq.TreeExplainer(booster).shap_values(matrix), expected)


@pytest.mark.parametrize("rows", [ROWS, ROWS.to_numpy()])
def test_pool_with_a_baseline(rows):
    model, pool = fitted("catboost", "number"), catboost.Pool(rows, baseline=SCORE[:12])
    assert_same_values(both(model), pool)
    result = sq.TreeExplainer(model)(pool)
    assert_same(result.values.sum(axis=1) + result.base_values, model.predict(pool))
    with pytest.raises(TypeError, match="made from"):
        sq.TreeExplainer(model).shap_values(catboost.Pool([["a", 1, 1, 1]], cat_features=[0]))


def test_lightgbm_gives_sparse_values_for_sparse_rows():
    rows = scipy.sparse.csr_matrix(ROWS)
    ours, theirs = (each.shap_values(rows) for each in both(fitted("lightgbm", "number")))
    assert type(ours) is type(theirs)
    assert_same(ours.toarray(), theirs.toarray())


def test_differences_on_purpose():
    model = fitted("forest", "number")
    explainer = pickle.loads(pickle.dumps(sq.TreeExplainer(model, X)))
    assert explainer.expected_value == pytest.approx(model.predict(X).mean())
    assert_same(explainer.shap_values(ROWS, approximate=True), sq.explain(model, ROWS, X).values)
    assert explainer.shap_interaction_values(ROWS)[:, 0, 1].any()
    summary = shap.kmeans(X, 5)
    mean = np.average(model.predict(summary.data), weights=summary.weights)
    for perturbation in ("auto", "tree_path_dependent"):
        explainer = sq.TreeExplainer(model, summary, feature_perturbation=perturbation)
        assert explainer.expected_value == pytest.approx(mean)


@pytest.mark.parametrize("row", [X.iloc[0, ::-1], X.iloc[0, ::-1].to_dict()])
def test_feature_names_do_not_relabel_rows_that_have_names(row):
    explainer = sq.TreeExplainer(fitted("forest", "number"), feature_names=list("abcd"))
    result = explainer(row)
    by_name = dict(zip(result.feature_names, np.ravel(result.values), strict=True))
    assert by_name == dict(zip("abcd", explainer.shap_values(X[:1])[0], strict=True))


def test_names_and_a_single_feature():
    column = X[["a"]].to_numpy()
    model = tree.DecisionTreeRegressor(max_depth=2).fit(column, SCORE)
    ours, theirs = both(model, feature_names=["age"])
    assert ours(column).feature_names == theirs(column).feature_names == ["age"]
    assert_same(ours.shap_interaction_values(column), theirs.shap_interaction_values(column))


@pytest.mark.parametrize("data", [None, BACKGROUND])
def test_check_additivity(data):
    misread = replace(
        sq.read_model(fitted("forest", "number")), own_output=lambda t: [9] * t.n_rows
    )
    explainer = sq.TreeExplainer(misread, data)
    assert explainer.shap_values(ROWS, check_additivity=False).shape == ROWS.shape
    for limit in (None, 2):
        with pytest.raises(sq.AdditivityError):
            explainer.shap_values(ROWS, tree_limit=limit)


def test_without_shap(monkeypatch):
    monkeypatch.setattr("shapquad.compat.tree_explainer.find_spec", lambda name: None)
    explainer = sq.TreeExplainer(fitted("forest", "number"))
    assert isinstance(explainer(ROWS), sq.Explanation)
    with pytest.raises(ImportError, match="shap_interaction_values"):
        explainer(ROWS, interactions=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": svm.SVR().fit(X, SCORE)}, "sq.Explainer"),
        ({"model_output": "probability", "data": X}, "model_output must be"),
        ({"model_output": "log_loss"}, "needs data"),
        ({"feature_perturbation": "independent"}, "feature_perturbation"),
        ({"data": shap.maskers.Partition(BACKGROUND)}, "Independent"),
        ({"feature_names": ["a"]}, "4 names"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sq.TreeExplainer(**{"model": fitted("forest", "number")} | options)


def test_interventional_without_data_warns():
    with pytest.warns(FutureWarning, match="needs data"):
        explainer = sq.TreeExplainer(fitted("tree", "number"), None, "raw", "interventional")
    assert explainer.feature_perturbation == "tree_path_dependent"


PLOTS = {
    "bar": lambda e: shap.plots.bar(e, show=False),
    "cohorts": lambda e: shap.plots.bar(e.cohorts(2).abs.mean(0), show=False),
    "beeswarm": lambda e: shap.plots.beeswarm(e, show=False),
    "waterfall": lambda e: shap.plots.waterfall(e[0], show=False),
    "scatter": lambda e: shap.plots.scatter(e[:, "a"], color=e, show=False),
    "heatmap": lambda e: shap.plots.heatmap(e, show=False),
    "violin": lambda e: shap.plots.violin(e, show=False),
    "force": lambda e: shap.plots.force(e[0], matplotlib=True, show=False),
    "decision": lambda e: shap.plots.decision(e.base_values[0], e.values, e.data, show=False),
    "embedding": lambda e: shap.plots.embedding(0, e.values, show=False),
    "group_difference": lambda e: shap.plots.group_difference(e.values, SCORE[:40] > 0, show=False),
    "summary": lambda e: shap.summary_plot(e, show=False),
    "dependence": lambda e: shap.dependence_plot(0, e.values, e.data, show=False),
}


@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize("target", ["number", "classes"])
def test_results_go_into_shaps_plots(plot, target):
    explanation = sq.TreeExplainer(fitted("xgboost", target))(X[:40])
    PLOTS[plot](explanation[:, :, 1] if target == "classes" else explanation)
    assert any(axes.has_data() for axes in pyplot.gcf().axes)
    pyplot.close("all")


def test_legacy_and_interaction_plots():
    explainer = sq.TreeExplainer(fitted("forest", "number"))
    values, pairs = explainer.shap_values(ROWS), explainer.shap_interaction_values(ROWS)
    assert "<script>" in shap.force_plot(explainer.expected_value, values, ROWS).html()
    assert "<script>" in shap.plots.force(explainer(ROWS)).html()
    shap.summary_plot(pairs, ROWS, show=False)
    shap.dependence_plot(("a", "b"), pairs, ROWS, show=False)
    shap.decision_plot(explainer.expected_value, pairs, ROWS, show=False)
    shap.plots.scatter(explainer(ROWS, interactions=True)[:, 0, 1], show=False)
    assert pyplot.gcf().axes
    pyplot.close("all")


@pytest.mark.parametrize("container", [pd.DataFrame.copy, np.array, scipy.sparse.csr_matrix])
def test_later_changes_to_the_model_and_the_background_are_not_seen(container):
    model, background = xgboost.XGBRegressor(**SMALL).fit(X, SCORE), container(BACKGROUND)
    explainer = sq.TreeExplainer(model, background)
    expected = sq.TreeExplainer(model, background).shap_values(ROWS, tree_limit=2)
    model.fit(X, -SCORE)
    background *= -1
    np.testing.assert_array_equal(explainer.shap_values(ROWS, tree_limit=2), expected)


@pytest.mark.parametrize("interactions", [False, True])
def test_one_flat_row_of_several_classes_has_shaps_shapes(interactions):
    model = ensemble.RandomForestClassifier(**SMALL).fit(X.to_numpy(), TARGETS["classes"])
    ours, theirs = (
        library.TreeExplainer(model)(X.to_numpy()[0], interactions=interactions)
        for library in (sq, shap)
    )
    for field in ("values", "base_values"):
        assert getattr(ours, field).shape == getattr(theirs, field).shape
        np.testing.assert_allclose(getattr(ours, field), getattr(theirs, field), atol=1e-12)


@pytest.mark.parametrize(
    ("target", "model_output"),
    [("classes", "raw"), ("binary", "raw"), ("binary", "probability"), ("binary", "log_loss")],
)
def test_the_models_predict_is_shaps(target, model_output):
    model = lightgbm.LGBMClassifier(**SMALL, verbose=-1).fit(X, TARGETS[target])
    ours, theirs = (
        library.TreeExplainer(model, BACKGROUND, model_output).model for library in (sq, shap)
    )
    assert ours.original_model is model
    rows, y = ROWS.to_numpy(), TARGETS[target][:12].astype(float)
    for given, options in [((rows, y), {}), ((rows[0], y[:1]), {}), ((rows, y), {"tree_limit": 3})]:
        expected = theirs.predict(*given, **options)
        assert np.shape(ours.predict(*given, **options)) == np.shape(expected)
        np.testing.assert_allclose(ours.predict(*given, **options), expected, atol=1e-9)
