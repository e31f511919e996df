"""Results that were pickled with an earlier release open whole.

`stored/0.1.0.pickle` holds what `results()` gave in that release. `stored/0.2.0.pickle` holds each
of that release's `every_kind()`, beside what `shown` gave for it. Never write either again.
"""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import shapquad as sq
from shapquad.models.links import Sigmoid

STORED = Path(__file__).parent / "stored"
ROWS = np.array([[0.0, 1.0, 2.0], [1.0, 0.0, np.nan], [2.0, 2.0, 0.0]])

# What the manual lets a program read from each kind of result.
DESCRIPTION = "scale output_names exact inexact_reason method calls_model"
OF_ROWS = f"""{DESCRIPTION} values base_values data row_index feature_names game index output
    error_bound dependencies model_name model_fingerprint background_fingerprint precision
    log_rate row_origins"""
ATTRIBUTES = {
    sq.Explanation: f"{OF_ROWS} totals outputs standard_errors importance reasons to_frame",
    sq.Interactions: f"{OF_ROWS} subsets subset_names standard_errors to_matrix to_frame",
    sq.SubsetStrengths: f"{DESCRIPTION} subsets subset_names strengths to_frame",
    sq.CreditCurve: f"{OF_ROWS} t areas nodes weights node_values",
    sq.Gradient: f"{OF_ROWS} probabilities value",
    sq.Ranking: f"{OF_ROWS} order ordered_names",
    sq.PartialDependence: f"{DESCRIPTION} model_name grid values individual base_value to_frame",
    sq.HStatistic: f"{DESCRIPTION} model_name value squared strength to_frame",
    sq.Change: f"{DESCRIPTION} before after total values base_change standard_errors to_frame",
    sq.Audit: "values base_value output intercept game dependencies inexact_reason to_frame",
}


def classifier():
    trees = sq.TreeEnsemble(
        left=[1, 3, 5, -1, -1, -1, -1],
        right=[2, 4, 6, -1, -1, -1, -1],
        feature=[0, 1, 2, 0, 0, 0, 0],
        threshold=[0.5] * 7,
        value=[0, 0, 0, -2, 1, 0.5, 3],
        cover=[10, 4, 6, 1, 3, 2, 4],
    )
    facts = {"scale": "log-odds", "classes": ("no", "yes"), "output_names": ("yes",)}
    own = sq.read_model(trees)
    given = {"form": trees, "encode": own.encode, "sources": np.arange(3), "n_inputs": 3}
    return sq.Reading(**given, **facts, link=Sigmoid(), is_classifier=True)


def results():
    explainer = sq.Explainer(model := classifier())
    return {
        "values": explainer(ROWS),
        "slice": explainer(ROWS, sq.BetaShapley(2, 1))[:, [2, 0]],
        "groups": sq.explain(model, ROWS, ROWS, groups={"both": [0, 1]}, index=sq.Banzhaf(0.3)),
        "sampled": sq.estimate(explainer.predict, ROWS, ROWS),
        "pairs": explainer.interactions(ROWS),
        "strongest": explainer.strongest_interactions(ROWS),
        "gradient": explainer.gradient(ROWS),
        "curve": explainer.credit_curve(ROWS, points=3),
        "ranking": explainer.rank(ROWS, steps=2),
        "audit": sq.audit(model, ROWS[0]),
    }


@pytest.fixture(scope="module")
def release():
    return pickle.loads((STORED / "0.1.0.pickle").read_bytes())


def test_stored_results_are_what_they_would_be_today(release):
    for name, fresh in results().items():
        assert_same(release[name], fresh)


def assert_same(stored, fresh):
    assert type(stored) is type(fresh)
    # The stored arrays are printed on both sides, since -1.175 may round either way.
    arrays = {name: own for name, own in vars(stored).items() if isinstance(own, np.ndarray)}
    assert repr(stored) == repr(dataclasses.replace(fresh, **arrays))
    for field in dataclasses.fields(fresh):
        ours, theirs = getattr(fresh, field.name), getattr(stored, field.name)
        if isinstance(ours, np.ndarray):
            np.testing.assert_allclose(theirs, ours, atol=1e-12)
        elif field.name == "leaves":
            assert [vars(leaf) for leaf in theirs] == [vars(leaf) for leaf in ours]
        elif field.name == "error_bound" and ours is None:  # the release had 0 for sampled values
            assert theirs == 0
        elif field.name not in ("class_total", "origins"):  # which the release did not record
            assert theirs == ours, field.name


def test_a_stored_result_still_shows_the_other_class(release):
    stored = release["values"]
    assert stored.model_name is stored.model_fingerprint is None
    np.testing.assert_array_equal(stored.single_output("no").outputs, -stored.outputs)


def every_kind():
    """The data are arrays, since whether a pickled frame opens is up to its own library."""
    model, classes = classifier(), sq.ProductModel(ROWS[::2], [[1.0, 2, 3], [2, 0, -1]])
    raw, chances = sq.Explainer(model, ROWS), sq.Explainer(model, ROWS, output="response")
    losses, targets = sq.Explainer(model, ROWS, output="log_loss"), ["no", "yes", "yes"]
    wide = np.random.default_rng(0).normal(size=(6, 12))
    folds = sq.concat([raw(ROWS[:1]), sq.explain(model, ROWS[1:], ROWS[:2])])
    return results() | {
        "probabilities": chances(ROWS),
        "other class": chances(ROWS).single_output("no"),
        "losses": losses(ROWS, y=targets),
        "called": sq.estimate(lambda X: np.tanh(X.sum(axis=1)), wide[:2], wide[2:], n_calls=200),
        "float32": sq.explain(model, ROWS, dtype=np.float32),
        "sparse": raw(sparse.csr_array(ROWS), sparse=True),
        "outputs": sq.explain(classes, ROWS[::2], ROWS[::2]),
        "points": (600 - 20 * raw(ROWS)).with_scale("points"),
        "folds": folds,
        "segments": folds.split(["a", "b", "a"]),
        "all sizes": chances.interactions(ROWS, 2, sq.FaithShap()),
        "dependence": raw.partial_dependence("x2", individual=True),
        "pair's dependence": chances.partial_dependence(("x0", "x1")),
        "h": raw.h_statistic(("x0", "x1")),
        "change": losses.change(ROWS[:2], ROWS, y=(targets[:2], targets)),
        "audit with a background": sq.audit(model, ROWS[0], ROWS),
    }


def shown(result):
    """The result's attributes and tables, in types that are not ours."""
    if isinstance(result, dict):
        return {label: shown(part) for label, part in result.items()}
    found = {}
    for name in ATTRIBUTES[type(result)].split():
        if name == "reasons" and result.needs_output_name:
            continue
        own = getattr(result, name)
        own = own() if callable(own) else own
        if hasattr(own, "columns"):
            own = own.astype(object).where(own.notna(), None).to_dict("list")
        found[name] = own.toarray() if sparse.issparse(own) else own
    return found | {"index": repr(found.get("index"))}


def test_every_kind_of_result_opens_and_shows_what_it_did():
    stored = pickle.loads((STORED / "0.2.0.pickle").read_bytes())
    for name, (result, expected) in stored.items():
        assert_shows(shown(result), expected, name)
        assert repr(result)
    assert {type(result) for result, _ in stored.values()} >= set(ATTRIBUTES)
    assert list(sq.compare(stored["segments"][0], weights=[1, 2, 3])) == ["feature", "a", "b"]
    chances, other = (stored[name][0] for name in ("probabilities", "other class"))
    np.testing.assert_allclose(chances.single_output("no").outputs, other.outputs)


def test_the_next_release_would_store_every_kind():
    kinds = (getattr(sq, name) for name in sq.__all__)
    ours = {own for own in kinds if isinstance(own, type) and ".results." in own.__module__}
    assert set(map(type, every_kind().values())) >= ours == set(ATTRIBUTES)


def assert_shows(found, expected, where):
    """Sums may round in another way on another machine."""
    if isinstance(expected, dict):
        for key, own in expected.items():
            assert_shows(found[key], own, f"{where}, {key}")
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_shows(ours, theirs, where)
    elif (kind := np.asarray(expected).dtype).kind == "f":
        limit = 1e-6 if "float32" in where else 1e-12
        np.testing.assert_allclose(found, expected, limit, limit, err_msg=where)
        assert np.asarray(found).dtype == kind, where
    else:
        np.testing.assert_equal(found, expected, err_msg=where)
