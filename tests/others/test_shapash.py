import pytest

pytest.importorskip("shapash")

import lightgbm
from shapash import SmartExplainer
from shapash.backend.shap_backend import get_shap_interaction_values
from shapash.utils.load_smartpredictor import load_smartpredictor
from sklearn.ensemble import RandomForestClassifier

import shapquad as sq
from tests.compat.clients import LABEL, SCORE, X, assert_same, only_ours, with_and_without

pytestmark = pytest.mark.filterwarnings("ignore")
BOOSTER = lightgbm.LGBMRegressor(n_estimators=4, verbose=-1).fit(X, SCORE)
FOREST = RandomForestClassifier(3, max_depth=3, random_state=0).fit(X, LABEL)


def compiled(model):
    explainer = SmartExplainer(model)
    explainer.compile(X[:30])
    return explainer


@pytest.mark.parametrize("model", [BOOSTER, FOREST])
def test_contributions_and_interactions(model):
    def work():
        explainer = compiled(model)
        explainer = getattr(explainer, "explainer", explainer)  # where newer releases keep them
        return explainer.contributions, explainer.get_interaction_values()

    for pair in zip(*with_and_without(work), strict=True):
        assert_same(*pair)


def test_a_saved_predictor(tmp_path):
    with only_ours():
        compiled(BOOSTER).to_smartpredictor().save(path := str(tmp_path / "predictor.pkl"))
    predictor = load_smartpredictor(path)
    predictor.add_input(X[:5])
    assert isinstance(predictor.backend.explainer, sq.TreeExplainer)
    assert_same(predictor.detail_contributions()[list(X)], sq.explain(BOOSTER, X[:5]).values)


def test_it_takes_the_drop_in_without_a_patch():
    explainer = sq.TreeExplainer(BOOSTER)
    assert_same(get_shap_interaction_values(X, explainer), explainer.shap_interaction_values(X))
