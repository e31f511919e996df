"""Node arrays are checked before any compiled loop sees them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shapquad as sq
from tests import twins

WORKED = {
    "left": [1, 3, 5, -1, -1, -1, -1],
    "right": [2, 4, 6, -1, -1, -1, -1],
    "feature": [0, 1, 2, 0, 0, 0, 0],
    "threshold": [0.5] * 7,
    "value": [0, 0, 0, 10, 30, 50, 90],
    "cover": [10, 4, 6, 3, 1, 2, 4],
}


def test_the_worked_case():
    found = sq.explain(sq.TreeEnsemble(**WORKED), [1, 1, 1])
    np.testing.assert_allclose(found.values, [[73 / 3, 3, 32 / 3]], rtol=1e-14)
    np.testing.assert_allclose(found.base_values, [52], rtol=1e-14)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"left": [1, 0, 5, -1, -1, -1, -1]}, "Node 1 of tree 0 .* cycle"),
        ({"left": [1, 1, 5, -1, -1, -1, -1]}, "Node 1 of tree 0 has more than one parent"),
        ({"right": [2, 4, 7, -1, -1, -1, -1]}, "Node 2 of tree 0 has a child that is out of range"),
        ({"right": [2, -1, 6, -1, -1, -1, -1]}, "out of range"),
        ({"left": [1.5, 3, 5, -1, -1, -1, -1]}, "left must be .* whole numbers"),
        ({"n_features": 2}, "feature that is out of range"),
        ({"threshold": [np.nan] * 7}, "NaN threshold"),
        ({"value": [np.inf] * 7}, "non-finite value"),
        ({"cover": [-1] * 7}, "negative, huge or non-finite cover"),
        ({"cover": [1e308] * 7}, "huge or non-finite cover"),
        ({"cover": [1] * 6}, "cover has shape"),
        ({"tree_sizes": [3, 3]}, "add up to the 7 nodes"),
        ({"tree_output": [2], "base_value": [0, 0]}, "3 outputs"),
        ({"categories": {9: [1]}}, "do not exist"),
        ({"categories": {0: [-1]}}, "Category codes"),
    ],
)
def test_faulty_arrays_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        sq.TreeEnsemble(**{**WORKED, **change})


@settings(max_examples=400)
@given(
    changes=st.lists(
        st.tuples(
            st.sampled_from(sorted(WORKED)),
            st.integers(0, 6),
            st.one_of(st.integers(-2, 7), st.sampled_from([2**31, 2**32 + 1, -(2**40), 1e308])),
        ),
        max_size=4,
    )
)
def test_any_arrays_are_refused_or_explained_rightly(changes):
    arrays = {name: list(values) for name, values in WORKED.items()}
    for name, node, value in changes:
        arrays[name][node] = value
    try:
        trees = sq.TreeEnsemble(n_features=3, **arrays)
    except ValueError:
        return
    rows = np.eye(3)
    expected = twins.values(twins.path_dependent_worth(trees, rows))
    atol = 1e-12 * abs(trees.value).max()
    np.testing.assert_allclose(sq.explain(trees, rows).values, expected, atol=atol)
