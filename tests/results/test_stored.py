"""Results that were pickled with an earlier release open whole.

`stored/0.1.0.pickle` holds what `results()` gave in that release. Never write it again.
"""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest

import shapquad as sq
from shapquad.models.links import Sigmoid

STORED = Path(__file__).parent / "stored"
ROWS = np.array([[0.0, 1.0, 2.0], [1.0, 0.0, np.nan], [2.0, 2.0, 0.0]])


def results():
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
    model = sq.Reading(**given, **facts, link=Sigmoid(), is_classifier=True)
    explainer = sq.Explainer(model)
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
