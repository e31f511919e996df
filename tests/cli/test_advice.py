"""Each way out that a message names is taken from the message, and must give the right numbers."""

import inspect
import re
import shlex
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.cli.messages import for_the_command
from shapquad.memory import require_memory
from tests.cli.loans import FEATURES, assert_matches_library, explained, fitted, loans, saved


@pytest.fixture
def advice(refusal):
    """The words of a refusal that match a pattern, as a shell would split them."""

    def find(pattern, *arguments):
        line = refusal("explain", *arguments, "-o", "out.csv")
        assert re.search(pattern, line), line
        return [shlex.split(words) for words in re.findall(pattern, line)]

    return find


def pickled(model, X):
    joblib.dump(model, "model.joblib")
    X.to_csv("data.csv", index=False)
    return "model.joblib", "data.csv", "--allow-pickle"


def numbers():
    return loans()[["Age", "Grade"]].astype(float)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding(encoding, advice):
    loans().assign(note="Müller").to_csv("data.csv", encoding=encoding)
    arguments = saved("xgboost"), "data.csv"
    [words] = [w for w in advice(r"--encoding [\w-]+", *arguments) if encoding in w]
    assert_matches_library(explained(*arguments, *words), "xgboost")


def test_decimal(advice):
    Path("data.csv").write_text("Age;Loan amount;Job;Branch;Grade\n30;1.250;fixed;12;5\n")
    arguments = saved("xgboost"), "data.csv"
    for words, amount in zip(advice(r"--decimal \S", *arguments), (1.25, 1250.0), strict=True):
        X = pd.DataFrame([[30, amount, "fixed", "12", 5]], columns=FEATURES)
        X = X.astype({"Grade": "category"})
        assert_matches_library(explained(*arguments, *words), "xgboost", X)


def test_text_for_a_new_label(advice):
    X = loans()[FEATURES].astype({"Branch": object})
    X.loc[200, "Branch"] = "7"
    X.to_csv("data.csv")
    [words] = advice("--text .*", saved("pipeline"), "data.csv")
    assert_matches_library(explained("model.skops", "data.csv", *words), "pipeline", X)


def test_text_for_labels_that_the_model_does_not_tell(advice):
    X = pd.DataFrame({"post code": ["01", "2", "N1"]})
    steps = FunctionTransformer(pd.DataFrame.copy), OneHotEncoder(), DecisionTreeRegressor()
    arguments = pickled(make_pipeline(*steps).fit(X, [1, 2, 4]), X)
    [words] = advice("--text .*", *arguments)
    np.testing.assert_allclose(explained(*arguments, *words)["output"], [1, 2, 4])


def test_text_is_not_advised_where_labels_are_numbers(refusal):
    loans().assign(Grade=["1", "A"] * 120).to_csv("data.csv")
    assert "--text" not in refusal("explain", saved("lightgbm"), "data.csv", "-o", "out.csv")


def test_allow_pickle(advice):
    arguments = pickled(fitted("pipeline"), loans())[:2]
    [words] = advice(r"--[\w-]+", *arguments)
    assert_matches_library(explained(*arguments, *words), "pipeline")


def test_keep(advice):
    X = numbers()
    model = DecisionTreeRegressor(max_depth=3).fit(X.to_numpy(), X["Age"] * X["Grade"])
    arguments = pickled(model, loans()[["id", *X]])
    [words] = advice(r"--\w+", *arguments)
    result = explained(*arguments, *words, "id")
    np.testing.assert_allclose(result[list(X)], sq.explain(model, X.to_numpy()).values)


def test_class(advice):
    loans().to_csv("data.csv")
    arguments = saved("pipeline"), "data.csv", "--index", "banzhaf", "--reasons", "1"
    [words] = advice(r"--\w+", *arguments)
    expected = sq.explain(fitted("pipeline"), loans()[FEATURES], index=sq.Banzhaf())
    result = explained(*arguments, *words, "fair")
    np.testing.assert_allclose(result[FEATURES], expected.values[:, :, 1], atol=1e-12)


def test_scale(advice):
    X = numbers()
    model = SVC().fit(X, X["Age"] > 40)
    arguments = *pickled(model, X), "--scale", "response"
    [words] = advice(r"Use (--scale \w+)", *arguments)
    np.testing.assert_allclose(explained(*arguments, *words)["output"], model.decision_function(X))


def test_background(advice):
    X = numbers()
    arguments = pickled(LinearRegression().fit(X, X @ [2, -3]), X)
    [words] = advice(r"as in (--.*)\.", *arguments)
    X[:9].to_csv("FILE")
    np.testing.assert_allclose(explained(*arguments, *words)[list(X)], (X - X[:9].mean()) * [2, -3])


def test_a_feather_file_for_categories_that_lightgbm_cannot_place(advice):
    from lightgbm import LGBMRegressor

    X = numbers().assign(Grade=loans()["Grade"].cat.as_ordered())
    model = LGBMRegressor(n_estimators=5, verbose=-1).fit(X, X["Grade"].cat.codes)
    model.booster_.save_model("model.txt")
    X.to_csv("data.csv")
    advice("Use a Feather file, and give the category type", "model.txt", "data.csv")
    X.to_feather("data.feather")
    np.testing.assert_allclose(explained("model.txt", "data.feather")["output"], model.predict(X))


def test_a_model_without_a_reader_needs_a_background(advice, refusal):
    X = numbers()
    model = KNeighborsRegressor().fit(X, X["Age"])
    arguments = pickled(model, X[:5])
    sentences = refusal("explain", *arguments, "-o", "out.csv").split(". ")
    assert all("(in Python)" in sentence for sentence in sentences if "sq." in sentence)
    [words] = advice(r"--\w+", *arguments)
    result = explained(*arguments, *words, "data.csv")
    np.testing.assert_allclose(result["output"], model.predict(X[:5]))


def allow_only(n_bytes, module, monkeypatch):
    def require(needed, *words):
        require_memory(needed if needed <= n_bytes else 1e30, *words)

    monkeypatch.setattr(f"shapquad.{module}.require_memory", require)


def test_group(advice, monkeypatch):
    X, model = loans()[FEATURES], fitted("xgboost")
    X.to_parquet("data.parquet")
    X[:9].to_parquet("background.parquet")
    allow_only(24 * 2**2, "trees.soft_tree", monkeypatch)  # enough for two players
    arguments = saved("xgboost"), "data.parquet", "--background", "background.parquet"
    [words] = advice(r"--\w+", *arguments)
    result = explained(*arguments, *words, "Rest=Loan amount,Job,Branch,Grade")
    expected = sq.Explainer(model, X[:9], groups={"Rest": FEATURES[1:]})(X)
    np.testing.assert_allclose(result[["Age", "Rest"]], expected.values, atol=1e-12)


def test_a_report_that_is_too_large_does_not_advise_sparse_values(refusal, monkeypatch):
    loans().to_parquet("data.parquet")
    allow_only(1000, "core.run", monkeypatch)
    line = refusal("report", saved("pipeline"), "data.parquet")
    assert line.endswith("Explain fewer rows at a time.")


def test_every_keyword_becomes_an_option_or_is_said_to_need_python():
    names = {*inspect.signature(sq.Explainer).parameters}
    names |= {*inspect.signature(sq.Explainer.__call__).parameters}
    # Messages name these with a value, or not at all.
    names -= {"self", "model", "X", "background", "index", "offset", "output", "columns"}
    for name in names - {"n_jobs", "progress"}:
        assert re.fullmatch(
            r"Pass (--[\w-]+|\w+= \(in Python\))\.", for_the_command(f"Pass {name}=.")
        )


def test_cells_and_paths_are_quoted_as_they_are():
    message = "parts/y=1/a: Row 1 holds 'groups=', unlike 'sq.X'."
    assert for_the_command(message) == message
