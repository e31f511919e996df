"""What the tests of shap's clients share."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd
import shap

import shapquad as sq

# Eighths are the same in float32, in which shap's own loops read some models.
X = pd.DataFrame(np.random.default_rng(0).integers(-20, 20, (160, 4)) / 8, columns=list("abcd"))
SCORE = X["a"] * X["b"] + 2 * X["c"] + np.random.default_rng(1).normal(size=len(X)) / 4
LABEL = (SCORE > 0) * 1


@contextmanager
def only_ours():
    """A patch under which our explainer must run, and shap may not even parse a tree."""
    run = sq.Explainer._run
    with (
        sq.patch_shap(),
        mock.patch.object(sq.Explainer, "_run", autospec=True, side_effect=run) as ours,
        mock.patch.object(shap.explainers._tree, "TreeEnsemble") as theirs,
    ):
        yield
    assert ours.called
    assert not theirs.called


def with_and_without(work):
    """What `work` returns with shapquad, and with shap."""
    with only_ours():
        ours = work()
    return ours, work()


def assert_same(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)
