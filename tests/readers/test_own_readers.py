"""What a reader builds its trees with."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapquad as sq
from shapquad.models.trees import CODE_LIMIT, CategorySets

N_STUMPS = 30_000  # more nodes than are checked at once


def stumps(n_trees=N_STUMPS):
    stump = {
        "left": [1, -1, -1],
        "right": [2, -1, -1],
        "feature": [0, 0, 0],
        "threshold": [0.5, np.nan, np.nan],
        "value": [np.nan, 1.0, 2.0],
        "cover": [2.0, 1.0, 1.0],
        "missing_left": [True, False, False],
    }
    return {name: np.tile(nodes, n_trees) for name, nodes in stump.items()}


@given(st.lists(st.lists(st.integers(0, 200), max_size=5), max_size=5))
def test_bit_sets_hold_exactly_their_codes(lists):
    sets = CategorySets.from_codes(dict(enumerate(lists)))
    for node, codes in enumerate(lists):
        words = sets.words[sets.starts[node] : sets.starts[node + 1]].tolist()
        assert sum(w << 32 * i for i, w in enumerate(words)) == sum(1 << c for c in set(codes))


def test_bit_sets_past_the_limit_are_refused_before_they_are_made():
    categories = {3 * tree: [CODE_LIMIT - 1] for tree in range(257)}
    with pytest.raises(sq.TooLargeError, match=r"514 MiB.*limit is 512 MiB"):
        sq.TreeEnsemble(**stumps(257), tree_sizes=[3] * 257, categories=categories)


@pytest.mark.parametrize("tree", [0, 10_922, 10_923, N_STUMPS - 1])
@pytest.mark.parametrize(
    ("field", "node", "number", "fault"),
    [
        ("left", 0, 3, "Node 0 of tree {} has a child that is out of range"),
        ("right", 0, 0, "Node 0 of tree {} has a child .* the root"),
        ("right", 0, 1, "Node 1 of tree {} has more than one parent"),
        ("feature", 0, 1, "Node 0 of tree {} splits on a feature that is out of range"),
        ("threshold", 0, np.nan, "Node 0 of tree {} has a NaN threshold"),
        ("value", 2, np.inf, "Node 2 of tree {} has a huge or non-finite value"),
        ("cover", 1, -1, "Node 1 of tree {} has a negative"),
    ],
)
def test_a_fault_is_placed_anywhere_in_a_large_ensemble(tree, field, node, number, fault):
    arrays = stumps()
    arrays[field][3 * tree + node] = number
    with pytest.raises(ValueError, match=fault.format(tree)):
        sq.TreeEnsemble(**arrays, tree_sizes=np.full(N_STUMPS, 3), n_features=1)


def test_later_changes_to_the_caller_s_arrays_do_not_reach_the_trees():
    arrays = stumps(1)
    trees = sq.TreeEnsemble(**arrays)
    for array in arrays.values():
        array[:] = 0
    assert sq.Explainer(trees).predict([[0.0], [1.0], [np.nan]]).tolist() == [1, 2, 1]


def test_a_plain_function_is_no_link():
    with pytest.raises(TypeError, match="link must be"):
        replace(sq.read_model(sq.TreeEnsemble(**stumps(1))), link=np.exp)
