"""The margin x0 - x1 at ties and far from 0, under each bend, against 400 digits."""

from dataclasses import replace

import mpmath
import numpy as np
from sklearn.linear_model import LinearRegression

import shapquad as sq
from shapquad.models import links


def _sigmoid(raw):
    return 1 / (1 + mpmath.exp(-raw))


OFFSETS = [-300, -30, 0, 30, 300]
# A link, the target of a loss, and the same function of the margin. Other classes' margins are 0.
BENDS = [
    (links.Sigmoid(), None, _sigmoid),
    (links.Sigmoid(), 0, lambda raw: -mpmath.log(1 - _sigmoid(raw))),
    (links.Sigmoid(), 1, lambda raw: -mpmath.log(_sigmoid(raw))),
    (links.Exp(), None, mpmath.exp),
    (links.Softplus(), None, lambda raw: mpmath.log(1 + mpmath.exp(raw))),
    (links.SignedSquare(), None, lambda raw: raw * abs(raw)),
    (links.Softmax(), 1, lambda raw: mpmath.log(mpmath.exp(raw) + 2)),
    (links.OneVersusRest(), 0, lambda raw: mpmath.log(1 + 1 / _sigmoid(raw))),
]
_ROW, _OTHERS = np.array([3.0, 2.0]), np.array([[1, 0], [1 + 2**-30, 0], [0, 7]])
_SHARES, _SIGNS = np.array([5, 2, 1]) / 8, np.array([1.0, -1.0])


def _line(is_first):
    model = LinearRegression().fit(np.eye(2), np.zeros((2, len(is_first))))
    model.coef_ = np.outer(is_first, _SIGNS)
    return model


def _stumps(is_first):
    """A staircase that meets the line at each value that a column takes."""
    features, thresholds, leaves = [], [], []
    for column, sign in enumerate(_SIGNS):
        levels = np.unique(np.append(_OTHERS[:, column], _ROW[column]))
        features += [column] * (len(levels) - 1)
        thresholds += list(levels[:-1])
        leaves += list(sign * np.diff(levels))
    count = len(leaves)
    return sq.TreeEnsemble(
        left=[1, -1, -1] * count,
        right=[2, -1, -1] * count,
        tree_sizes=[3] * count,
        feature=np.repeat(features, 3),
        threshold=np.repeat(thresholds, 3),
        value=np.outer(np.kron(leaves, [0, 0, 1]), is_first),
        cover=[1] * 3 * count,
    )


def check(explainer_class, form, link, y, offset, values_of):
    """`values_of(start, moves)` gives one background row's values, from its margin and moves."""
    is_first = np.arange(3 if isinstance(link, links.Normalising) else 1) == 0
    model = sq.read_model({"line": _line, "stumps": _stumps}[form](is_first))
    model = replace(model, link=link, is_classifier=y is not None)
    output = "response" if y is None else "log_loss"
    explainer = explainer_class(model, _OTHERS, output=output, background_weights=_SHARES)
    found = explainer([_ROW], y=None if y is None else [y], offset=[offset * is_first])
    expected = 0
    with mpmath.workdps(400):
        for other, share in zip(_OTHERS, _SHARES, strict=True):
            moves = [mpmath.mpf(move) + mpmath.mpf("1e-50") for move in _SIGNS * (_ROW - other)]
            start = mpmath.mpf(other @ _SIGNS) + offset  # the 1e-50 breaks the tie with the end
            expected += share * np.array(values_of(start, moves), float)
    rounding = 1e-10 * min(1.0, abs(found.outputs.item()))
    np.testing.assert_allclose(found.values.reshape(2), expected, rtol=1e-6, atol=rounding)
