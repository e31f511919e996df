import pytest

from tests.others.tree_checks import X, Y, assert_exact

ensemble = pytest.importorskip("imblearn.ensemble")


@pytest.mark.parametrize("kind", ["BalancedRandomForestClassifier", "BalancedBaggingClassifier"])
def test_balanced_forests(kind):
    model = getattr(ensemble, kind)(n_estimators=3, random_state=0).fit(X, Y > 1)
    assert_exact(model, model.predict_proba)


def test_balanced_boosting():
    model = ensemble.RUSBoostClassifier(n_estimators=3, random_state=0).fit(X, Y > 1)
    assert_exact(model, model.decision_function)
