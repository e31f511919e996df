"""Every kind of model by every kind of input, against the models' own predictions.

With a background, the right values come from calling only `predict` on hybrid rows. Without one,
trees are also compared with enumeration over their covers. CatBoost's own ShapValues are no
reference: they are wrong for Depthwise and Lossguide trees.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations

import catboost as cb
import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import ensemble as en
from sklearn import linear_model as lm
from sklearn import preprocessing as pp
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFE
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import shapquad as sq
from shapquad.releases import is_before
from tests import twins

# The libraries give these while they fit.
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid", "ignore:.*booster=dart")

# Data: the first rows are explained, the next ones are the background, and all are trained on.

N_ROWS, ROWS, BACKGROUND = 160, slice(0, 5), slice(5, 9)
NAMES = ["age", "floor area", "town", "size"]
rng = np.random.default_rng(0)
CODES = rng.integers(0, 6, (N_ROWS, 4))
SIGNAL = (
    CODES[:, 0] * (CODES[:, 1] - 2) / 4
    + 2 * (CODES[:, 2] % 3 == 0)
    + 2 * (CODES[:, 3] % 2)
    + rng.normal(size=N_ROWS) / 4
)
THIRDS = np.digitize(SIGNAL, np.quantile(SIGNAL, [0.3, 0.6]))
TARGETS = {
    "real": SIGNAL,
    "positive": np.exp(SIGNAL / 3),
    "two reals": np.c_[SIGNAL, CODES[:, 0] * CODES[:, 3] / 5],
    "bit": (THIRDS == 2).astype(int),
    "two bits": np.c_[THIRDS == 2, CODES[:, 0] > CODES[:, 3]].astype(int),
    "three": THIRDS,
    "words": np.array(["low", "mid", "high"])[THIRDS],
}
WHOLE = pd.DataFrame(CODES.astype(float), columns=NAMES)
IS_GAP = (np.arange(N_ROWS)[:, None] % 5 == [0, 1, 2, 9]) | (rng.random(CODES.shape) < 0.05)
GAPS = (WHOLE / 2).mask(IS_GAP)
TOWNS = np.array(["yew", "ash", "oak", "elm", "fir", "box"])
LABELS = GAPS.assign(
    town=pd.Categorical(TOWNS[CODES[:, 2]], TOWNS), size=pd.Categorical(10 * CODES[:, 3] + 10)
)
DATA = {
    "whole": WHOLE,
    "gaps": GAPS,
    "markers": GAPS.assign(age=GAPS["age"].fillna(-999)),
    "stamps": 1.7e9 + 50.0 * WHOLE,  # float32 rounds these to multiples of 128
    "labels": LABELS,
    "labels with gaps": LABELS.assign(town=LABELS["town"].mask(IS_GAP[:, 2])),
    "one-hot": pd.DataFrame(np.eye(N_ROWS)).add_prefix("word "),
}
NUMERIC = ("whole", "gaps", "markers", "stamps", "one-hot")
LABELLED = ("labels", "labels with gaps")


# Input kinds: each turns a pandas frame into a container with the same meaning.


def as_text(frame):
    kinds = {"town": "str", "size": int}
    text = frame.astype({name: kinds[name] for name in frame.select_dtypes("category")})
    return text.where(frame.notna())  # pandas 2 spells a missing label "nan"


def other_levels(frame):
    levels = {name: frame[name].cat.categories[::-1] for name in ("town", "size")}
    return frame.assign(**{n: frame[n].cat.reorder_categories(levels[n]) for n in levels})


def polars_categories(frame):
    return pl.from_pandas(as_text(frame)).cast({"town": pl.Enum(sorted(TOWNS))})


def read_only_view(frame):
    view = np.repeat(frame.to_numpy(">f8"), 2, axis=1)[:, ::2]
    view.flags.writeable = False
    return view


def as_sparse(frame, absent=0.0):
    """Leaves out the entries that equal `absent`, and stores all others, even zeros."""
    cells = frame.to_numpy()
    is_stored = ~np.isclose(cells, absent, rtol=0, atol=0, equal_nan=True)
    return sparse.coo_array((cells[is_stored], np.nonzero(is_stored)), shape=cells.shape)


ANY, FITS_FLOAT32 = NUMERIC + LABELLED, ("whole", "gaps", "markers")
INPUTS = {
    "pandas": (ANY, lambda f: f.set_axis(f.index * 2 + 7)),
    "nullable": (ANY, lambda f: as_text(f).convert_dtypes()),
    "pandas on arrow": (ANY, lambda f: as_text(f).convert_dtypes(dtype_backend="pyarrow")),
    "reordered": (ANY, lambda f: f.iloc[:, ::-1].assign(unknown="text")),
    "other level order": (LABELLED, other_levels),
    "polars": (ANY, lambda f: pl.from_pandas(as_text(f))),
    "polars enum": (LABELLED, polars_categories),
    "pyarrow": (ANY, lambda f: pa.Table.from_pandas(f, preserve_index=False)),
    "c order": (NUMERIC, lambda f: np.ascontiguousarray(f.to_numpy())),
    "fortran float32": (FITS_FLOAT32, lambda f: np.asfortranarray(f.to_numpy(np.float32))),
    "big-endian view": (NUMERIC, read_only_view),
    "uint8": (("whole", "one-hot"), lambda f: f.to_numpy(np.uint8)),
    "objects": (ANY, lambda f: f.to_numpy(object)),
    "lists": (ANY, lambda f: f.to_numpy(object).tolist()),
    "csr": (NUMERIC, lambda f, absent: as_sparse(f, absent).tocsr()),
    "csc matrix": (NUMERIC, lambda f, absent: sparse.csc_matrix(as_sparse(f, absent))),
    "one row": (ANY, lambda f: f.iloc[0] if len(f) == 1 else f),
    "no rows": (ANY, lambda f: f),
}
SPARSE = ("csr", "csc matrix")
ROWS_OF = {"one row": slice(0, 1), "no rows": slice(0, 0)}


# Model kinds


def predict(model, X):
    return model.predict(X)


def proba(model, X):
    return model.predict_proba(X)


def positive(model, X):
    return model.predict_proba(X)[:, 1]


def decision(model, X):
    return model.decision_function(X)


def log_of_predict(model, X):
    return np.log(model.predict(X))


def path_length(model, X):
    n = model.max_samples_
    return -2 * (np.log(n - 1) + np.euler_gamma - (n - 1) / n) * np.log2(-model.score_samples(X))


def xgb_margin(model, X):
    return model.predict(X, output_margin=True)


def xgb_native(booster, X):
    return booster.predict(xgb.DMatrix(X, enable_categorical=True))


def lgb_score(model, X):
    return model.predict(X, raw_score=True)


def cb_formula(model, X):
    return model.predict(X, prediction_type="RawFormulaVal")


@dataclass(frozen=True)
class Kind:
    """
    Attributes:
        model: An estimator, or a function that fits one.
        raw, response: The model's own outputs. `response` is None where we must refuse it.
        fitted_on: The training data, if it is not `data`.
        file: The name under which the model is saved, and then explained by its path.
        absent: What the model takes a sparse matrix's absent entry for; None if it takes none.
        game: The game without a background; None if the model needs one.
    """

    model: object
    data: str = "gaps"
    target: str = "real"
    raw: Callable = predict
    response: Callable | None = predict
    fitted_on: str | None = None
    file: str | None = None
    absent: float | None = 0.0
    game: str | None = "path-dependent"
    atol: float = 1e-10
    is_exact_alone: bool = True


SMALL = {"n_estimators": 4, "random_state": 0}
TREE = DecisionTreeRegressor(max_depth=5, random_state=0)
FOREST = en.RandomForestRegressor(max_depth=5, **SMALL)
FOREST_CLASSIFIER = en.RandomForestClassifier(max_depth=5, **SMALL)
BOOSTED_CLASSIFIER = en.GradientBoostingClassifier(**SMALL)
HISTOGRAM = {"max_iter": 4, "min_samples_leaf": 5}
BAG = {"n_estimators": 3, "bootstrap_features": True, "random_state": 0}
XGB = {"max_depth": 4, "n_jobs": 1, "enable_categorical": True, **SMALL}
LGB = {"num_leaves": 9, "min_child_samples": 4, "min_data_per_group": 4, "verbose": -1, **SMALL}
CB = {"iterations": 5, "depth": 4, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
CB_LABELS = {"cat_features": ["town", "size"], **CB}
HAS_TREE_CATEGORIES = "categorical_features" in TREE.get_params()  # from scikit-learn 1.10

Sklearn = partial(Kind, data="whole")
Xgb = partial(Kind, raw=xgb_margin, absent=np.nan, atol=2e-5)
Lgb = partial(Kind, raw=lgb_score)
Cb = partial(Kind, raw=cb_formula)


def noisy_validation(X, y):
    """Rows on which boosting soon gets worse, so that it stops early."""
    return X, y.mean() + (y - y.mean()) / 2


def stopped_xgboost(X, y):
    model = xgb.XGBRegressor(**XGB | {"n_estimators": 20}, early_stopping_rounds=3)
    model.fit(X, y, eval_set=[noisy_validation(X, y)], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    return model


def stopped_lightgbm(X, y):
    training = lgb.Dataset(X, y)
    booster = lgb.train(
        {"verbose": -1, "learning_rate": 0.3, "min_data_in_leaf": 4, "early_stopping_round": 3},
        training,
        valid_sets=[lgb.Dataset(*noisy_validation(X, y), reference=training)],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.current_iteration()
    return booster


def stopped_catboost(X, y):
    model = cb.CatBoostRegressor(**CB | {"iterations": 20}, learning_rate=0.5)
    model.fit(X, y, eval_set=noisy_validation(X, y), early_stopping_rounds=3)
    assert model.tree_count_ < 20
    return model


def scaled_catboost(X, y):
    model = cb.CatBoostRegressor(**CB).fit(X, y)
    model.set_scale_and_bias(1.5, -2.0)
    return model


def deep_tree(X, y):
    model = DecisionTreeRegressor(random_state=0).fit(X, np.arange(N_ROWS) % 4 * (1 + y**2))
    assert model.get_depth() >= 100
    return model


def prepared(final, sparse_output=False):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), pp.StandardScaler())
    labels = make_pipeline(
        SimpleImputer(strategy="most_frequent"), pp.OneHotEncoder(sparse_output=sparse_output)
    )
    steps = make_column_transformer(
        (numbers, NAMES[:2]),
        (labels, ["town"]),
        (pp.OrdinalEncoder(), ["size"]),
        sparse_threshold=1,
    )
    return make_pipeline(steps, final)


def squared(column):
    return column**2


MODELS = {
    # scikit-learn
    "tree of depth 100": Sklearn(deep_tree, data="one-hot"),
    "forest with gaps": Kind(FOREST, target="two reals", absent=None),
    "forest meets its first gap": Kind(FOREST, fitted_on="whole", absent=None),
    "forest on timestamps": Kind(FOREST, "stamps"),
    "binary forest": Sklearn(FOREST_CLASSIFIER, target="bit", raw=proba, response=proba),
    "extra trees": Sklearn(
        en.ExtraTreesClassifier(max_depth=5, **SMALL), target="words", raw=proba, response=proba
    ),
    "forest with categories": Kind(
        lambda X, y: clone(FOREST).set_params(categorical_features=[2, 3]).fit(X, y),
        "labels with gaps",
    ),
    "multiclass boosting": Sklearn(
        BOOSTED_CLASSIFIER, target="words", raw=decision, response=proba
    ),
    "histogram with categories": Kind(
        en.HistGradientBoostingClassifier(**HISTOGRAM),
        "labels with gaps",
        "bit",
        decision,
        positive,
    ),
    "histogram gamma on timestamps": Kind(
        en.HistGradientBoostingRegressor("gamma", **HISTOGRAM), "stamps", "positive", log_of_predict
    ),
    "adaboost": Sklearn(
        en.AdaBoostClassifier(DecisionTreeClassifier(max_depth=3), **SMALL),
        target="words",
        raw=decision,
        response=proba,
    ),
    "isolation forest": Sklearn(
        en.IsolationForest(max_features=3, max_samples=32, **SMALL),
        raw=path_length,
        response=decision,
    ),
    # XGBoost
    "xgboost with categories": Xgb(
        xgb.XGBClassifier(**XGB), "labels with gaps", "three", response=proba
    ),
    "xgboost missing=-999": Xgb(xgb.XGBRegressor(missing=-999, **XGB), "markers"),
    "xgboost meets its first gap": Xgb(xgb.XGBRegressor(**XGB), fitted_on="whole"),
    "xgboost on timestamps": Xgb(xgb.XGBRegressor(**XGB), "stamps"),
    "xgboost stopped early": Xgb(stopped_xgboost),
    "xgboost booster stopped early": Xgb(
        lambda X, y: stopped_xgboost(X, y).get_booster(), raw=xgb_native, response=xgb_native
    ),
    "xgboost dart": Xgb(xgb.XGBRegressor(booster="dart", rate_drop=0.5, **XGB)),
    "xgboost forest": Xgb(
        xgb.XGBClassifier(num_parallel_tree=2, subsample=0.7, **XGB),
        target="bit",
        response=positive,
    ),
    "xgboost vector leaves": Xgb(
        xgb.XGBRegressor(multi_strategy="multi_output_tree", **XGB), target="two reals"
    ),
    "xgboost tweedie": Xgb(xgb.XGBRegressor(objective="reg:tweedie", **XGB), target="positive"),
    "xgboost json": Xgb(xgb.XGBRegressor(**XGB), "labels with gaps", file="model.json"),
    "xgboost ubjson": Xgb(stopped_xgboost, file="model.ubj"),
    # LightGBM
    "lightgbm with categories": Lgb(
        lgb.LGBMClassifier(**LGB), "labels with gaps", "words", response=proba
    ),
    "lightgbm zero_as_missing": Lgb(lgb.LGBMRegressor(zero_as_missing=True, **LGB)),
    "lightgbm meets its first gap": Lgb(lgb.LGBMRegressor(**LGB), fitted_on="whole"),
    "lightgbm on timestamps": Lgb(lgb.LGBMRegressor(**LGB), "stamps"),
    "lightgbm stopped early": Lgb(stopped_lightgbm),
    "lightgbm dart": Lgb(
        lgb.LGBMClassifier(boosting_type="dart", drop_rate=0.5, skip_drop=0, **LGB),
        target="bit",
        response=positive,
    ),
    "lightgbm rf": Lgb(
        lgb.LGBMRegressor(boosting_type="rf", subsample=0.7, subsample_freq=1, **LGB), raw=predict
    ),
    "lightgbm poisson": Lgb(lgb.LGBMRegressor(objective="poisson", **LGB), target="positive"),
    "lightgbm text": Lgb(
        lambda X, y: lgb.LGBMRegressor(**LGB).fit(X, y).booster_,
        "labels with gaps",
        file="model.txt",
    ),
    # CatBoost
    "catboost multiclass": Cb(
        cb.CatBoostClassifier(nan_mode="Max", **CB), target="words", response=proba
    ),
    "catboost one-hot": Cb(
        cb.CatBoostClassifier(one_hot_max_size=9, **CB_LABELS), "labels", "bit", response=positive
    ),
    "catboost ctr": Cb(cb.CatBoostRegressor(max_ctr_complexity=1, **CB_LABELS), "labels"),
    "catboost combinations": Cb(
        cb.CatBoostRegressor(
            max_ctr_complexity=3, model_size_reg=0, **CB_LABELS | {"iterations": 30}
        ),
        "labels",
        is_exact_alone=False,
    ),
    "catboost depthwise on timestamps": Cb(
        cb.CatBoostRegressor(grow_policy="Depthwise", **CB), "stamps"
    ),
    "catboost lossguide poisson": Cb(
        cb.CatBoostRegressor(grow_policy="Lossguide", loss_function="Poisson", **CB),
        target="positive",
    ),
    "catboost scale, bias and first gap": Cb(scaled_catboost, fitted_on="whole"),
    "catboost stopped early": Cb(stopped_catboost),
    "catboost cbm": Cb(
        cb.CatBoostRegressor(max_ctr_complexity=1, **CB_LABELS), "labels", file="model.cbm"
    ),
    # Wrappers
    "bagging": Sklearn(en.BaggingRegressor(TREE, **BAG)),
    "bagged boosters": Lgb(
        en.BaggingRegressor(lgb.LGBMRegressor(**LGB), **BAG), "whole", raw=predict
    ),
    "soft voting": Sklearn(
        en.VotingClassifier(
            [("a", FOREST_CLASSIFIER), ("b", DecisionTreeClassifier(max_depth=3))],
            voting="soft",
            weights=[2, 1],
        ),
        target="words",
        raw=proba,
        response=proba,
    ),
    "voting with categories": Kind(
        en.VotingRegressor([("a", xgb.XGBRegressor(**XGB)), ("b", lgb.LGBMRegressor(**LGB))]),
        "labels with gaps",
        atol=2e-5,
    ),
    "multi-output boosters": Kind(
        MultiOutputRegressor(lgb.LGBMRegressor(**LGB)), target="two reals"
    ),
    "grid search": Sklearn(GridSearchCV(TREE, {"max_depth": [1, 5]}, cv=2)),
    "feature elimination": Sklearn(RFE(FOREST, n_features_to_select=3)),
    # Wrappers over members that are not trees
    "multi-output svr": Sklearn(
        MultiOutputRegressor(SVR()), target="two reals", game="factor-dropping"
    ),
    "bagged svr": Sklearn(en.BaggingRegressor(SVR(), **BAG), game="factor-dropping"),
    "one-vs-rest svc": Sklearn(
        OneVsRestClassifier(SVC()),
        target="words",
        raw=decision,
        response=None,
        game="factor-dropping",
    ),
    "one-vs-rest logistic": Sklearn(
        OneVsRestClassifier(lm.LogisticRegression()),
        target="words",
        raw=decision,
        response=proba,
        game=None,
    ),
    "multi-output logistic": Sklearn(
        MultiOutputClassifier(lm.LogisticRegression()),
        target="two bits",
        raw=lambda model, X: np.column_stack([decision(m, X) for m in model.estimators_]),
        response=lambda model, X: np.column_stack(proba(model, X))[:, 1::2],
        game=None,
    ),
    "voting over all kinds": Sklearn(
        en.VotingRegressor(
            [
                ("a", FOREST),
                ("b", lgb.LGBMRegressor(**LGB)),
                ("c", lm.LinearRegression()),
                ("d", SVR()),
            ],
            weights=[1, 2, 3, 4],
        ),
        game=None,
    ),
    # Pipelines
    "pipeline": Kind(prepared(FOREST_CLASSIFIER), "labels with gaps", "bit", proba, proba),
    "sparse pipeline": Kind(prepared(xgb.XGBRegressor(**XGB), True), "labels with gaps", atol=2e-5),
    "pipeline with own code": Sklearn(
        make_pipeline(
            make_column_transformer(
                (pp.FunctionTransformer(squared), [1]), remainder="passthrough"
            ),
            TREE,
        )
    ),
    "scaled svc": Sklearn(
        make_pipeline(pp.StandardScaler(with_mean=False), SVC()),
        target="bit",
        raw=decision,
        response=None,
        game="factor-dropping",
        atol=1e-6,  # a scaler keeps float32
    ),
}
if not HAS_TREE_CATEGORIES:
    del MODELS["forest with categories"]


@dataclass(frozen=True)
class Case:
    """A fitted model, as we are given it, and the right answers."""

    own: object
    given: object
    rows: pd.DataFrame
    background: pd.DataFrame
    groups: dict | None
    worth: np.ndarray
    alone: sq.Explanation | None = None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@cache
def case_of(name, folder):
    kind = MODELS[name]
    X, training, y = DATA[kind.data], DATA[kind.fitted_on or kind.data], TARGETS[kind.target]
    if not hasattr(kind.model, "fit"):
        own = kind.model(training, y)
    else:
        own = pickle.loads(pickle.dumps(kind.model)).fit(training, y)  # CatBoost cannot be cloned
    given = own
    if kind.file:
        own.save_model(given := str(folder / kind.file))
    players = np.arange(X.shape[1]) % 4  # wide data is explained in four groups
    groups = {f"group {p}": list(X.columns[players == p]) for p in range(4)}
    rows, background = X[ROWS], X[BACKGROUND]
    worth = twins.interventional_worth(partial(kind.raw, own), rows, background, None, players)
    assert np.ptp(worth, axis=0).any()
    case = Case(own, given, rows, background, groups if len(players) > 4 else None, worth)
    if kind.game is None:
        return case
    alone = sq.explain(given, rows, groups=case.groups)
    if kind.game == "path-dependent" and kind.is_exact_alone:
        covered = twins.path_dependent_worth(given, rows, players)
        assert_allclose(alone.values, twins.values(covered), atol=1e-10)
    return replace(case, alone=alone)


def skip_what_xgboost_does_not_save(name, container="pandas"):
    if name == "xgboost vector leaves" and is_before("xgboost", "3.2"):
        pytest.skip("XGBoost saves no covers for vector leaves")
    has_labels = name in ("xgboost with categories", "xgboost json", "voting with categories")
    if has_labels and container not in ("pandas", "reordered") and is_before("xgboost", "3.1"):
        pytest.skip("XGBoost keeps no labels")


def total(result):
    return result.base_values + result.values.sum(axis=1)


def state(data):
    """All that could be modified."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return repr((data.to_numpy(object).tolist(), data.axes, str(data.dtypes)))
    return pickle.dumps(data.toarray() if sparse.issparse(data) else data)


@pytest.mark.parametrize(
    ("name", "container"),
    [
        (name, container)
        for name, kind in MODELS.items()
        for container, (takes, _) in INPUTS.items()
        if kind.data in takes and (container not in SPARSE or kind.absent is not None)
    ],
)
def test_both_games(name, container, folder):
    skip_what_xgboost_does_not_save(name, container)
    kind, case, which = MODELS[name], case_of(name, folder), ROWS_OF.get(container, ROWS)
    convert = INPUTS[container][1]
    if container in SPARSE:
        convert = partial(convert, absent=kind.absent)
    X, background = convert(case.rows[which]), convert(case.background)
    before = state(X), state(background)
    order = slice(None, None, -1 if container == "reordered" else 1)
    close = partial(assert_allclose, rtol=0, atol=kind.atol, strict=True)

    result = sq.explain(case.given, X, background, groups=case.groups)
    assert result.exact
    close(result.base_values, case.worth[0, which])
    close(total(result), case.worth[-1, which])
    close(result.values[:, order], twins.values(case.worth)[which])
    if container == "pandas":
        assert list(result.row_index) == list(X.index)
        assert result.feature_names == list(case.groups or NAMES)

    if kind.game is None:
        with pytest.raises(ValueError, match="needs a background"):
            sq.explain(case.given, X)
    else:
        result = sq.explain(case.given, X, groups=case.groups)
        assert result.game == kind.game
        close(total(result), case.worth[-1, which])
        close(result.values[:, order], case.alone.values[which])
    assert (state(X), state(background)) == before


@pytest.mark.parametrize("name", MODELS)
def test_pairs_another_index_and_the_response(name, folder):
    skip_what_xgboost_does_not_save(name)
    kind, case = MODELS[name], case_of(name, folder)
    close = partial(assert_allclose, rtol=0, atol=4 * kind.atol, strict=True)
    explainer = sq.Explainer(case.given, case.background, groups=case.groups)
    pairs = explainer.interactions(case.rows)
    close(pairs.to_matrix().sum(axis=2), explainer(case.rows).values)
    listed = dict(zip(pairs.subsets, pairs.values.swapaxes(0, 1), strict=True))
    for pair in combinations(range(4), 2):
        expected = twins.interaction(case.worth, pair, sq.Shapley())
        close(listed.get(pair, 0 * expected), expected)
    index = sq.BetaShapley(4, 1)
    close(explainer(case.rows, index).values, twins.values(case.worth, index))

    explain = partial(sq.explain, case.given, case.rows, output="response", groups=case.groups)
    if kind.response is None:
        for background in [case.background] + [None] * (kind.game is not None):
            with pytest.raises(sq.UnsupportedModelError, match='output="raw"'):
                explain(background)
        return
    response, players = partial(kind.response, case.own), np.arange(case.rows.shape[1]) % 4
    worth = twins.interventional_worth(response, case.rows, case.background, None, players)
    result = explain(case.background)
    assert result.exact
    close(total(result), worth[-1])
    close(result.values, twins.values(worth))
    if kind.game is not None and np.allclose(worth, case.worth, rtol=0, atol=kind.atol):
        close(total(explain()), worth[-1])  # the response is the raw output
    else:
        with pytest.raises(ValueError, match="needs a background"):
            explain()


@pytest.mark.parametrize(
    ("name", "shifted"),
    [
        ("xgboost tweedie", lambda model, X, offset: model.predict(X, base_margin=offset)),
        ("lightgbm poisson", lambda model, X, offset: np.exp(lgb_score(model, X) + offset)),
        (
            "catboost lossguide poisson",
            lambda model, X, offset: model.predict(cb.Pool(X, baseline=offset)),
        ),
    ],
)
def test_an_offset_enters_the_base_value(name, shifted, folder):
    case, offset = case_of(name, folder), np.linspace(-1, 1, 5)
    assert_allclose(sq.explain(case.given, case.rows, offset=offset).values, case.alone.values)
    result = sq.explain(case.given, case.rows, case.background, output="response", offset=offset)
    assert_allclose(total(result), shifted(case.own, case.rows, offset), rtol=1e-5)
