"""The command takes pickles of the user's own steps, and of models that have no reader."""

from pathlib import Path

import joblib
import numpy as np
import pytest

from shapquad.cli import run
from tests import twins
from tests.cli.loans import explained
from tests.cli.own_code import KINDS, ROWS, model_of


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_reasons_in_raw_columns(kind, suffix, capsys):
    model, function = model_of(kind)
    joblib.dump(model, "model.joblib")
    getattr(ROWS[:4].assign(id=range(4)).iloc[:, ::-1], f"to_{suffix}")(f"data.{suffix}")
    getattr(ROWS[-6:], f"to_{suffix}")(f"others.{suffix}")
    given = "model.joblib", f"data.{suffix}", "--allow-pickle", "--background", f"others.{suffix}"
    result = explained(*given, "--keep", "id", "--reasons", "3")
    expected = twins.values(twins.interventional_worth(function, ROWS[:4], ROWS[-6:]))
    np.testing.assert_allclose(result[list(ROWS)], expected, atol=1e-12)
    assert result.isin(["job = chef", "job = nurse"]).any(axis=None)
    assert ("The model was called" in capsys.readouterr().err) == (kind != "own step")
    if suffix == "csv":
        assert run(["report", *given, "-o", "page.html"]) == 0
        assert "Made from several features" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize("kind", KINDS)
def test_a_background_is_asked_for(kind, refusal):
    joblib.dump(model_of(kind)[0], "model.joblib")
    ROWS.to_csv("data.csv", index=False)
    line = refusal("explain", "model.joblib", "data.csv", "--allow-pickle", "-o", "out.csv")
    assert "--background" in line


def test_a_pickle_whose_module_is_missing(refusal):
    Path("model.pkl").write_bytes(b"cno_such_steps\nRatio\n.")
    ROWS.to_csv("data.csv", index=False)
    line = refusal("explain", "model.pkl", "data.csv", "--allow-pickle", "-o", "out.csv")
    assert "PYTHONPATH" in line
