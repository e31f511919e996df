"""Each way out that a refusal names is followed here, and must give the right numbers.

Where the advice is code, it is cut out of the message and run as it stands.
"""

import re
from contextlib import contextmanager

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn import ensemble, linear_model, multiclass, multioutput, neighbors, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import shapquad as sq
from shapquad import budgets, memory
from tests import twins

pytestmark = pytest.mark.filterwarnings("ignore")

TRAIN = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 3)), columns=["a", "b", "c"])
REAL = (TRAIN["a"] * TRAIN["b"] + TRAIN["c"]).to_numpy()
BIT, THREE = (REAL > 0) * 1, np.digitize(REAL, [-0.5, 0.5])
WORDS, TAGS = np.array(["no", "yes"])[BIT], np.column_stack([BIT, TRAIN["a"] > 0])
X, BACKGROUND = TRAIN[:5], TRAIN[-12:]
LIGHT = {"verbose": -1, "min_child_samples": 5, "n_estimators": 3}


def tree():
    return DecisionTreeClassifier(max_depth=3, random_state=0)


def regression_tree():
    return DecisionTreeRegressor(max_depth=3, random_state=0)


def refusal(call, *arguments, **options):
    with pytest.raises((ValueError, TypeError)) as caught:
        call(*arguments, **options)
    return str(caught.value)


def code_in(message, start):
    """The call in `message` that begins with `start`."""
    first, depth = message.index(start), 0
    for bracket in re.finditer(r"[()]", message[first:]):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return message[first : first + bracket.end()]
    raise AssertionError(message)


def option_in(message, name):
    """The option `name` with the value that `message` gives it."""
    return {name: eval(re.search(rf"""\b{name}=("[^"]*"|'[^']*'|\w+)""", message)[1])}


def run(code, **names):
    return eval(code, {"sq": sq, "xgboost": xgboost, "X": X, "background": BACKGROUND, **names})


def assert_values(values, function, rows=X, background=BACKGROUND):
    expected = twins.values(twins.interventional_worth(function, rows, background))
    assert abs(expected).max() > 0
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-5)


def probabilities(model):
    return model.predict_proba


def scores(model):
    return model.decision_function


def predictions(model):
    return model.predict


def wins(model):
    return lambda rows: 1.0 * (model.predict(rows)[:, None] == model.classes_)


class Floored(ensemble.RandomForestRegressor):
    def predict(self, X):
        return np.maximum(super().predict(X), 0)


class OutlierDetector:
    def fit(self, X, y):
        return self

    def decision_function(self, X):
        return np.hypot(X["a"], X["b"]).to_numpy()

    def predict(self, X):
        return self.decision_function(X) > 1


# A refused model, its target, and the function that its user wants explained.
CALLED = [
    (CalibratedClassifierCV(neighbors.KNeighborsClassifier(), cv=2), WORDS, probabilities),
    (ensemble.StackingClassifier([("a", svm.SVC(kernel="sigmoid"))], cv=2), THREE, scores),
    (ensemble.VotingClassifier([("a", tree()), ("b", svm.SVC(kernel="sigmoid"))]), WORDS, wins),
    (
        TransformedTargetRegressor(
            svm.SVR(kernel="sigmoid"), func=np.arcsinh, inverse_func=np.sinh
        ),
        REAL,
        lambda model: model.regressor_.predict,  # its raw scale, as for a regressor that is read
    ),
    (multiclass.OneVsOneClassifier(tree()), THREE, scores),
    (multiclass.OutputCodeClassifier(tree(), code_size=4, random_state=0), THREE, wins),
    (multioutput.ClassifierChain(tree()), TAGS, probabilities),
    (
        multioutput.MultiOutputClassifier(neighbors.KNeighborsClassifier()),
        TAGS,
        lambda model: lambda rows: np.column_stack(model.predict_proba(rows)),
    ),
    (svm.SVC(kernel="sigmoid"), WORDS, scores),
    (svm.OneClassSVM(kernel="sigmoid"), None, scores),
    (neighbors.KernelDensity(), None, lambda model: model.score_samples),
    (make_pipeline(StandardScaler(), neighbors.KNeighborsClassifier()), WORDS, probabilities),
    (GridSearchCV(neighbors.KNeighborsClassifier(), {"p": [1]}, cv=2), BIT, probabilities),
    # The member that is refused has other methods than the whole.
    (ensemble.VotingRegressor([("a", svm.SVR(kernel="sigmoid"))]), REAL, predictions),
    (ensemble.BaggingClassifier(svm.SVC(kernel="sigmoid"), 3, random_state=0), BIT, probabilities),
    (Floored(3), REAL, predictions),
    (OutlierDetector(), None, scores),
    (xgboost.XGBClassifier(booster="gblinear", n_estimators=3), BIT, probabilities),
    (lightgbm.LGBMClassifier(pred_early_stop=True, **LIGHT), WORDS, probabilities),
]


def explained_part(outputs, result):
    """Of each target's two classes, a called model is explained for the second."""
    if outputs.shape[1:] == result.values.shape[2:]:
        return outputs
    return outputs[:, 1] if result.values.ndim == 2 else outputs[:, 1::2]


@pytest.mark.parametrize(("model", "target", "wanted"), CALLED)
@pytest.mark.parametrize("interface", [sq.Explainer, sq.TreeExplainer, lambda m: sq.audit(m, X)])
def test_calling(model, target, wanted, interface):
    message = refusal(interface, model.fit(TRAIN, target))
    result = run(code_in(message, "sq.explain("), model=model)
    assert result.calls_model
    assert_values(result.values, lambda rows: explained_part(wanted(model)(rows), result))


def test_calling_a_booster():
    settings = {"booster": "gblinear", "objective": "multi:softmax", "num_class": 3}
    linear = xgboost.train(settings, xgboost.DMatrix(TRAIN, THREE), 3)
    settings, rows = {"objective": "binary", **LIGHT}, lambda: lightgbm.Dataset(TRAIN, BIT)
    folds = lightgbm.cv(settings, rows(), nfold=2, return_cvbooster=True)["cvbooster"]
    for model, function in [
        (linear, lambda rows: linear.predict(xgboost.DMatrix(rows), output_margin=True)),
        (folds, lambda rows: np.mean(folds.predict(rows), axis=0)),
    ]:
        code = code_in(refusal(sq.Explainer, model), "sq.explain(")
        assert_values(run(code, model=model).values, function)


def test_calling_a_model_of_texts():
    frame = TRAIN.assign(c=np.where(BIT, "good old risk", "bad old risk"))
    options = {"text_features": ["c"], "verbose": 0, "allow_writing_files": False}
    options["grow_policy"] = "Depthwise"  # symmetric trees are read
    model = catboost.CatBoostClassifier(3, depth=2, **options).fit(frame, WORDS)
    code = code_in(refusal(sq.Explainer, model), "sq.explain(")
    result = run(code, model=model, X=frame[:2], background=frame[-4:])
    assert_values(result.values, lambda z: model.predict_proba(z)[:, 1], frame[:2], frame[-4:])


def test_no_method_is_called_where_none_is_sure_to_give_scores():
    clusters = KMeans(2, random_state=0).fit(TRAIN)
    code = code_in(refusal(sq.Explainer, clusters), "sq.explain(")
    assert "model" not in code
    assert_values(run(code, function=clusters.transform).values, clusters.transform)


def test_loading_a_file_that_cannot_be_read(tmp_path):
    linear = xgboost.XGBRegressor(booster="gblinear", n_estimators=3).fit(TRAIN, REAL)
    linear.get_booster().save_model(path := tmp_path / "model.json")
    message = refusal(sq.Explainer, path, BACKGROUND)
    assert "load the file with its own library" in message
    result = run(code_in(message, "sq.explain("), model=xgboost.Booster(model_file=path))
    assert_values(result.values, linear.predict)


def replaced(**parameters):
    return lambda model, message: clone(model).set_params(**parameters)


def with_option(name):
    return lambda model, message: clone(model).set_params(**option_in(message, name))


# A refused model, its target, the advice, how to follow it, and the method that is then explained.
REFITTED = [
    (
        ensemble.GradientBoostingRegressor(n_estimators=3, init=svm.SVR()),
        REAL,
        "or with init",
        with_option("init"),
        "predict",
    ),
    (
        GridSearchCV(regression_tree(), {"max_depth": [2]}, cv=2, refit=False),
        REAL,
        "Search with refit",
        with_option("refit"),
        "predict",
    ),
    (
        xgboost.XGBRegressor(booster="gblinear", n_estimators=3),
        REAL,
        "Fit it with booster",
        with_option("booster"),
        "predict",
    ),
    (svm.SVR(kernel="sigmoid"), REAL, '"rbf" or', replaced(kernel="rbf"), "predict"),
    (svm.SVR(kernel="sigmoid"), REAL, 'or "linear"', replaced(kernel="linear"), "predict"),
    (KernelRidge(kernel="sigmoid"), REAL, '"laplacian"', replaced(kernel="laplacian"), "predict"),
    (
        GaussianProcessRegressor(kernels.Matern(), alpha=0.1),
        REAL,
        "Fit it with RBF, ConstantKernel and WhiteKernel",
        replaced(kernel=kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()),
        "predict",
    ),
    (
        ensemble.AdaBoostClassifier(linear_model.LogisticRegression(), n_estimators=2),
        BIT,
        "Boost a DecisionTreeClassifier",
        replaced(estimator=tree()),
        "decision_function",
    ),
    (
        multiclass.OneVsRestClassifier(
            xgboost.XGBClassifier(objective="multi:softprob", num_class=2, n_estimators=2)
        ),
        THREE,
        "Give them a binary objective",
        replaced(estimator__objective="binary:logistic", estimator__num_class=None),
        lambda model, rows: np.column_stack(
            [member.predict(rows, output_margin=True) for member in model.estimators_]
        ),
    ),
    (
        GaussianProcessClassifier(),
        THREE,
        "Fit a OneVsRestClassifier of GaussianProcessClassifier",
        lambda model, message: multiclass.OneVsRestClassifier(clone(model)),
        lambda model, rows: np.column_stack(
            [
                (gp.y_train_ - gp.pi_) @ gp.kernel_(gp.X_train_, np.asarray(rows))
                for gp in (member.base_estimator_ for member in model.estimators_)
            ]
        ),
    ),
]


@pytest.mark.parametrize(("model", "target", "advice", "follow", "method"), REFITTED)
def test_fitting_again(model, target, advice, follow, method):
    message = refusal(sq.Explainer, model.fit(TRAIN, target))
    assert advice in message
    model = follow(model, message).fit(TRAIN, target)
    function = getattr(model, method) if isinstance(method, str) else lambda r: method(model, r)
    assert_values(sq.explain(model, X, BACKGROUND).values, function)


def test_scaling_columns_that_are_far_from_zero():
    far, model = TRAIN + 1e7, KernelRidge(kernel="rbf")
    assert "StandardScaler in a Pipeline" in refusal(sq.Explainer, model.fit(far, REAL))
    scaled = make_pipeline(StandardScaler(), model).fit(far, REAL)
    assert_values(sq.explain(scaled, far[:2], far[-4:]).values, scaled.predict, far[:2], far[-4:])


def test_registering_a_reader():
    class Logged(ensemble.RandomForestRegressor):
        def predict(self, X):
            return super().predict(X)

    def read(model):
        plain = ensemble.RandomForestRegressor()
        vars(plain).update(vars(model))
        return sq.read_model(plain)

    model = Logged(3).fit(TRAIN, REAL)
    assert "sq.register_reader" in refusal(sq.Explainer, model)
    sq.register_reader(Logged, read)
    assert_values(sq.explain(model, X, BACKGROUND).values, model.predict)


def test_transformed_columns():
    step = FunctionTransformer(lambda rows: rows - rows.mean())
    one_by_one = make_column_transformer(*((clone(step), [name]) for name in TRAIN))
    model = make_pipeline(one_by_one, regression_tree()).fit(TRAIN, REAL)
    option = option_in(refusal(sq.explain, model, X, BACKGROUND), "columns")
    values = sq.explain(model, X, BACKGROUND, **option).values
    assert_values(values, model[1].predict, model[0].transform(X), model[0].transform(BACKGROUND))
    for other in (lambda: sq.TreeExplainer(model).shap_values(X), lambda: sq.audit(model, X[:1])):
        assert 'columns="transformed" (an option of sq.explain)' in refusal(other)


def test_transformed_columns_of_texts():
    texts = np.where(BIT, "good old risk", "bad risk").tolist()
    model = make_pipeline(CountVectorizer(), regression_tree()).fit(texts, REAL)
    message = refusal(sq.explain, model, texts)
    assert "background" not in message
    result = sq.explain(model, texts, **option_in(message, "columns"))
    np.testing.assert_allclose(result.outputs, model.predict(texts))


@pytest.mark.parametrize(
    "model",
    [
        linear_model.Ridge(),
        ensemble.VotingRegressor([("a", regression_tree()), ("b", svm.SVR())]),
    ],
)
def test_giving_a_background(model):
    message = refusal(sq.explain, model.fit(TRAIN, REAL), X)
    assert_values(run(code_in(message, "sq.explain("), model=model).values, model.predict)


def test_another_scale():
    machine = svm.SVC().fit(TRAIN, BIT)
    option = option_in(
        refusal(sq.Explainer, machine, output="response").rpartition("Use")[2], "output"
    )
    assert_values(sq.explain(machine, X, BACKGROUND, **option).values, machine.decision_function)

    model = linear_model.LogisticRegression().fit(TRAIN, BIT)
    message = refusal(sq.Explainer(model, BACKGROUND, output="response").gradient, X)
    gradient = sq.Explainer(model, BACKGROUND, **option_in(message, "output")).gradient(X)
    assert_values(gradient.values, model.decision_function)


def test_the_drop_in_names_its_own_options():
    model = xgboost.XGBRegressor(objective="survival:cox", n_estimators=3).fit(TRAIN, THREE + 1)
    message = refusal(sq.TreeExplainer, model, BACKGROUND, model_output="log_loss")
    option = option_in(message.rpartition("Use")[2], "model_output")
    assert '"response"' not in message
    values = sq.TreeExplainer(model, BACKGROUND, **option).shap_values(X)
    assert_values(values, lambda rows: model.predict(rows, output_margin=True))


def test_another_interface_for_what_is_not_trees():
    model = svm.SVR().fit(TRAIN, REAL)
    assert "Use sq.Explainer" in refusal(sq.TreeExplainer, model, BACKGROUND)
    assert "Use sq.explain" in refusal(sq.audit, model, X[:1])
    assert_values(sq.Explainer(model, BACKGROUND)(X).values, model.predict)


@contextmanager
def little_memory(n_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_ALWAYS_FITS", 0)
        patch.setattr(memory, "usable_bytes", lambda: n_bytes + budgets.WORKING_BYTES)
        yield


def test_sparse_values_where_dense_ones_do_not_fit():
    wide = scipy.sparse.hstack([TRAIN.to_numpy(), scipy.sparse.csr_array((90, 20_000))], "csr")
    model = tree().fit(wide, THREE)
    expected = sq.explain(model, wide, wide[-4:]).values[:, :3]
    with little_memory(10**7):
        message = refusal(sq.explain, model, wide, wide[-4:])
        own = sq.explain(model, wide, wide[-4:], **option_in(message, "sparse"))
        message = refusal(sq.TreeExplainer(model, wide[-4:]).shap_values, wide)
        other = run(code_in(message, "sq.explain("), model=model, X=wide, data=wide[-4:])
        assert "Explain fewer rows" in message
        few = sq.TreeExplainer(model, wide[-4:]).shap_values(wide[:2])
        assert "Slice the rows or features first" in refusal(own.to_shap)
        exported = own[:, :3].to_shap().values
    for values in (own.values.toarray(), other.values.toarray(), few, exported):
        np.testing.assert_allclose(values[:, :3], expected[: len(values)], atol=1e-12)


def test_interactions_that_do_not_fit():
    rows = np.random.default_rng(0).normal(size=(400, 12))
    model = svm.SVR().fit(rows[:20], rows[:20, 0])
    explainer = sq.Explainer(model)
    everything = explainer.interactions(rows, 3)
    with little_memory(400_000):
        message = refusal(explainer.interactions, rows, 3)
        assert "Explain fewer rows at a time, lower the order, or use strongest_inter" in message
        np.testing.assert_allclose(
            explainer.interactions(rows[:9], 3).values, everything.values[:9]
        )
        assert explainer.strongest_interactions(rows, 3).subsets == everything.strongest().subsets
        pairs = explainer.interactions(rows, 2)
        assert "Slice the rows first" in refusal(pairs.to_matrix)
        np.testing.assert_allclose(pairs[:9].to_matrix().sum(axis=1), explainer(rows[:9]).values)
    code = code_in(refusal(everything.to_matrix), "explainer.interactions(")
    np.testing.assert_allclose(run(code, explainer=explainer, X=rows).values, pairs.values)


def test_choosing_from_a_result():
    result = sq.explain(tree().fit(TRAIN, THREE + 1), X)
    message = refusal(result.__getitem__, (slice(None), slice(None), 1))
    for start, position in ((".select(", 0), (".take(", 1)):
        chosen = run("result" + code_in(message, start), result=result)
        np.testing.assert_array_equal(chosen.values, result.values[..., position])
    assert "output_name=" in refusal(result.single_output)
    np.testing.assert_array_equal(result.single_output(output_name=3).values, result.values[..., 2])


def test_labels_in_another_order():
    model = regression_tree().fit(TRAIN, REAL)
    offset = pd.Series([10.0, 20.0], X.index[1::-1])
    message = refusal(sq.explain, model, X[:2], offset=offset)
    assert ".reindex()" in message
    assert ".to_numpy()" in message
    for given, added in ((offset.reindex(X.index[:2]), [20, 10]), (offset.to_numpy(), [10, 20])):
        outputs = sq.explain(model, X[:2], offset=given).outputs
        np.testing.assert_allclose(outputs, model.predict(X[:2]) + added)


def test_one_row_with_its_types():
    frame = TRAIN.assign(c=THREE)
    lengths = FunctionTransformer(lambda column: column.map(lambda x: len(str(x)) * x))
    prepare = make_column_transformer((lengths, ["c"]), remainder="passthrough")
    model = make_pipeline(prepare, regression_tree()).fit(frame, REAL)
    row = frame[frame["c"] > 0]
    code = re.search(r"X\.iloc\[\[0]]", refusal(sq.explain, model, row.iloc[0]))[0]
    np.testing.assert_allclose(sq.explain(model, run(code, X=row)).outputs, model.predict(row[:1]))
