"""The layout of tables in bundles."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import shapquad as sq
from shapquad.trees.bundles import MOST_TABLES, WIDTH, bundles_of
from tests.random_trees import random_ensemble, random_rows


@given(
    seed=st.integers(0, 10**6),
    n_subsets=st.sampled_from([1, 9, 70, 1000]),
    n_outputs=st.integers(1, 3),
    step=st.sampled_from([1, 1021]),  # at 1021, the search cannot tell any subsets apart
    n_pieces=st.sampled_from([50, 50, 50, 6000]),  # the last make more bundles than it remembers
)
def test_each_term_gets_a_column_of_its_piece_with_its_target(
    seed, n_subsets, n_outputs, step, n_pieces
):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 20, n_pieces)
    piece, outputs = np.repeat(np.arange(n_pieces), sizes), rng.integers(n_outputs, size=n_pieces)
    targets = step * rng.integers(n_subsets, size=len(piece)) * n_outputs + outputs[piece]
    found = bundles_of(np.append(0, np.cumsum(sizes)), targets, n_outputs)

    table, column = np.divmod(found.columns, WIDTH)
    assert (found.pieces[table] == piece).all()
    counts = np.diff(found.starts)
    assert (
        found.targets[np.repeat(np.arange(len(counts)), counts)[table], column] == targets
    ).all()
    assert len(np.unique(found.columns)) == len(np.unique(piece * (targets.max() + 1) + targets))
    assert 1 <= counts.min() <= counts.max() <= MOST_TABLES


def test_tables_with_few_targets_between_them_share_a_bundle():
    targets = np.array([0, 1, 2, 3, 4, 10, 11, 12, 13, 14, 4, 5, 6, 7, 0, 14, 15])
    found = bundles_of(np.array([0, 5, 10, 15, 17]), targets, 1)
    assert [each.tolist() for each in np.split(found.pieces, found.starts[1:-1])] == [
        [0, 2],
        [1, 3],
    ]


def test_wide_models_have_the_same_values_from_tables_as_from_walks():
    trees, rows = random_ensemble(0, 200, n_trees=40, width=2), random_rows(0, 30_000, 200)
    explainer = sq.Explainer(trees)
    np.testing.assert_allclose(
        explainer(rows).values[-50:], explainer(rows[-50:]).values, atol=1e-12
    )
