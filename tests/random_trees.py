"""Trees built from arrays, with all that is awkward in real ones."""

import numpy as np

import shapquad as sq


def random_ensemble(seed, n_features=5, n_trees=4, depth=6, width=None):
    """Repeated features, zero covers, equal leaves, single leaves, categories and missing rules."""
    rng = np.random.default_rng(seed)
    left, sizes = [], []
    for _ in range(n_trees):
        depths, first = [0], len(left)
        for own_depth in depths:
            is_split = own_depth < depth and rng.random() < 0.8
            left.append(len(depths) if is_split else -1)
            depths += [own_depth + 1] * 2 * is_split
        sizes.append(len(left) - first)
    n_nodes = len(left)
    shape = n_nodes if width is None else (n_nodes, width)
    return sq.TreeEnsemble(
        left=left,
        right=np.array(left) + 1,
        tree_sizes=sizes,
        feature=rng.integers(n_features, size=n_nodes),
        threshold=rng.integers(4, size=n_nodes),
        value=np.where(
            rng.random(shape) < 0.4, rng.integers(2, size=shape), rng.normal(size=shape)
        ),
        cover=rng.integers(4, size=n_nodes),
        n_features=n_features,
        missing_left=rng.random(n_nodes) < 0.5,
        categories={
            node: [*rng.choice(5, 2), rng.choice([1, 40, 700])] for node in range(0, n_nodes, 5)
        },
        base_value=0.25,
    )


def random_rows(seed, n_rows, n_features=5):
    """Rows on the thresholds, with gaps and with codes that no split lists."""
    rng = np.random.default_rng(seed)
    pool = [0, 1, 2, 3, 4] * 3 + [np.nan, np.nan, 40, 700, 5000, -1, 2.5, np.inf, -np.inf]
    return rng.choice(pool, size=(n_rows, n_features))


def chain(depth, n_features=None, seed=0):
    """One path of `depth` splits, which a row of ones follows to its end."""
    rng = np.random.default_rng(seed)
    nodes = np.arange(2 * depth + 1)
    is_split = (nodes % 2 == 0) & (nodes < 2 * depth)
    return sq.TreeEnsemble(
        left=np.where(is_split, nodes + 1, -1),
        right=nodes + 2,
        feature=nodes // 2 % (n_features or depth),
        threshold=np.full(len(nodes), 0.5),
        value=rng.normal(size=len(nodes)),
        cover=np.where(nodes % 2 == 0, 50, 1) * rng.integers(1, 4, size=len(nodes)),
    )
