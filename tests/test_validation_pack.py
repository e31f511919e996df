"""What the manual's validation pack holds, checked against the models' own predictions."""

import contextlib
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapquad as sq
from tests.plots.test_report import Page
from tests.test_docs import ROOT, examples


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The page's variables."""
    names, folder = {}, tmp_path_factory.mktemp("validation")
    with contextlib.chdir(folder):
        for example in examples(ROOT / "docs/validation.md"):
            exec(example, names)
    return SimpleNamespace(**names | {"pack": folder / names["pack"]})


def bad(model, rows):
    return model.predict_proba(rows)[:, list(model.classes_).index("bad")]


def held_means(made, columns, points):
    """The mean risk over the background, with these columns held at each row of `points`."""
    rows = pd.concat([made.background] * len(points), ignore_index=True)
    for column in columns:
        rows[column] = np.repeat(points[column].to_numpy(), len(made.background))
    return bad(made.model, rows).reshape(len(points), -1).mean(axis=1)


def test_each_stored_row_is_of_the_model_that_never_saw_it(made):
    kept = sq.load(made.pack / "explanations.parquet")
    assert (kept.scale, kept.output_names, kept.exact) == ("probability", ["bad"], True)
    pd.testing.assert_frame_equal(kept.data, made.X)
    assert len(kept.origins) == 5
    for fitted, test in zip(made.cv["estimator"], made.cv["indices"]["test"], strict=True):
        assert_allclose(kept.outputs[test], bad(fitted, made.X.iloc[test]), atol=1e-12)
        assert_allclose(kept.base_values[test], bad(fitted, made.background).mean())
    audit = sq.audit(fitted, made.X.iloc[test[:1]], made.background, output_name="bad")
    assert_allclose(kept.values[test[0]], list(map(float, audit.values.values())), atol=1e-12)


def test_the_tables_are_weighted_means(made):
    sizes, weights = abs(made.risk.values), made.X["Amount"].to_numpy()
    importance, segments = (
        pd.read_csv(made.pack / name, index_col="feature").loc[made.X.columns]
        for name in ("importance.csv", "segments.csv")
    )
    assert_allclose(importance["importance"], np.average(sizes, 0, weights))
    own = (made.X["Job"] == "fixed").to_numpy()
    assert_allclose(segments["fixed"], np.average(sizes[own], 0, weights[own]))
    draws = np.random.default_rng(0).poisson(1, (400, len(weights))) * weights  # a bootstrap
    spread = (draws @ sizes / draws.sum(axis=1)[:, None]).std(axis=0)
    assert_allclose(importance["upper"] - importance["lower"], 2 * 1.96 * spread, rtol=0.15)


def test_partial_dependence_and_h_follow_their_definitions(made):
    for name in ("Job", "Seniority"):
        curve = made.curves[name].single_output("bad")
        assert_allclose(curve.values, held_means(made, [name], pd.DataFrame({name: curve.grid})))
    a, b = made.h[0].feature_names
    first, second, joint = (held_means(made, own, made.background) for own in ([a], [b], [a, b]))
    assert float(made.h[0]) == pytest.approx((joint - first - second).std() / joint.std())


def test_the_change_and_the_audit_trail_add_up(made):
    change = made.change.single_output("bad")
    rise = bad(made.model, made.recession) - bad(made.model, made.X)
    assert change.values.sum() == pytest.approx(np.average(rise, weights=made.X["Amount"]))
    total = pd.read_csv(made.pack / "applicant_3.csv", dtype=str).iloc[-1]
    assert float(Fraction(total["value"])) == pytest.approx(bad(made.model, made.X.loc[[3]])[0])
    assert Fraction(total["value"]) == sum(map(Fraction, total["base":]))


def test_the_report_says_what_the_pack_holds(made):
    page = Page((made.pack / "report.html").read_text("utf-8"))
    leader = pd.read_csv(made.pack / "importance.csv").iloc[0]
    for fact in (
        "RandomForestClassifier in a Pipeline",
        "probability of the class “bad”",
        f"{leader.feature} matters most. It moves the output by {leader.importance:.4f}",
        f"{leader.lower:.4f} to {leader.upper:.4f}",
        "Segments by Job",
        "Segments by Age",
        "largest part of that is due to Income",
        "separately fitted",
        made.risk.background_fingerprint,
        *(origin.model_fingerprint for origin in (*made.risk.origins, *made.change.origins)),
    ):
        assert fact in page.text
    assert all("class bad" in text for text in page.pictures.values())
    assert f"Partial dependence on {leader.feature}" in page.pictures
