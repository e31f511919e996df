import pytest

pytest.importorskip("probatus")

import lightgbm
import numpy as np
import shap
from probatus.feature_elimination import ShapRFECV
from probatus.utils import Scorer
from sklearn.ensemble import RandomForestClassifier

import shapquad as sq
from tests.compat.clients import LABEL, X, assert_same, with_and_without

BOOSTER = lightgbm.LGBMClassifier(n_estimators=5, min_child_samples=5, verbose=-1)
FOREST = RandomForestClassifier(4, max_depth=3, random_state=0)
WITH_CATEGORIES = X.assign(d=np.where(X["d"] > 0, "high", "low")).astype({"d": "category"})


def eliminate(model, rows, n_jobs=1, **options):
    search = ShapRFECV(model, step=1, cv=2, n_jobs=n_jobs, random_state=0, **options)
    return search.fit_compute(rows, LABEL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model", "rows"), [(BOOSTER, X), (BOOSTER, WITH_CATEGORIES), (FOREST, X)])
def test_feature_elimination_drops_the_same_features(model, rows):
    ours, theirs = with_and_without(lambda: eliminate(model, rows))
    assert ours["features_set"].tolist() == theirs["features_set"].tolist()
    assert_same(ours["val_metric_mean"], theirs["val_metric_mean"])


def test_its_worker_processes_use_us():
    def is_ours(model, rows, labels):
        return float(isinstance(shap.Explainer(model), sq.TreeExplainer))

    with sq.patch_shap():
        report = eliminate(FOREST, X, n_jobs=2, scoring=Scorer("is ours", is_ours))
    assert (report["val_metric_mean"] == 1).all()
    assert report["features_set"].tolist() == eliminate(FOREST, X)["features_set"].tolist()
