import copy

import numpy as np
import pytest

import shapquad as sq
from tests.others.tree_checks import TREATED, X, Y, assert_exact

trees = pytest.importorskip("causalml.inference.tree")
ROWS = X.to_numpy()
SMALL = {"max_depth": 3, "min_samples_leaf": 10, "random_state": 0}
DOSES = TREATED * (1 + np.arange(len(X)) % 2)
GROUPS = np.array(["none", "call", "mail"])[DOSES]


@pytest.mark.parametrize("treatment", [TREATED, DOSES], ids=["one", "two"])
@pytest.mark.parametrize("is_forest", [False, True])
def test_causal_trees(treatment, is_forest):
    groups = sorted(set(treatment))
    options = SMALL | {"control_name": groups[0], "min_group_samples": 5}
    if is_forest:
        model = trees.CausalRandomForestRegressor(n_estimators=3, n_jobs=1, **options)
    else:
        model = trees.CausalTreeRegressor(**options)
    with pytest.raises(ValueError, match="not fitted"):
        sq.Explainer(model)
    model.fit(X=ROWS, treatment=treatment, y=5 * X.c.to_numpy() * TREATED + Y)
    twin = copy.deepcopy(model)  # a forest keeps giving outcomes once it has been asked for them

    def outcomes(rows):
        return twin.predict(rows, with_outcomes=True)[:, : len(groups)]

    assert list(assert_exact(model, outcomes, ROWS).output_names) == groups
    assert_exact(model, model.predict, ROWS, output="response")


@pytest.mark.parametrize("is_forest", [False, True])
def test_uplift_trees(is_forest):
    options = SMALL | {"control_name": "none", "min_samples_treatment": 3}
    if is_forest:
        model = trees.UpliftRandomForestClassifier(n_estimators=3, n_jobs=1, **options)
    else:
        model = trees.UpliftTreeClassifier(**options)
    with pytest.raises(ValueError, match="not fitted"):
        sq.Explainer(model)
    model.fit(ROWS, GROUPS, (Y * TREATED + X.d > 0).to_numpy(int))
    assert sq.Explainer(model).output_names == ["none", "call", "mail"]
    assert_exact(model, model.predict, ROWS, output="response")
