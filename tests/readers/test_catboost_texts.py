"""Texts, embeddings and Pools, of which CatBoost tells only the way that its splits send them."""

import numpy as np
import pytest
from catboost import CatBoostClassifier, Pool

import shapquad as sq
from shapquad import budgets
from tests.others.tree_checks import X, Y, assert_called, assert_exact

RNG = np.random.default_rng(1)
FRAME = X[["a"]].assign(
    note=[f"{RNG.choice(['red', 'old'])} {'good' if c > 0 else 'bad'} risk" for c in X.c],
    job=np.array(list("vwxyz"))[np.digitize(X.b, [-1, -0.3, 0.3, 1])],
    size=X.d.mask(X.a > 1),
    title=np.where(X.a * X.b > 0, "going up", "going down"),
)
KINDS = {"text_features": ["note", "title"], "cat_features": ["job"]}


def fit(rows, target=Y > 0, **options):
    usual = {"iterations": 8, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return CatBoostClassifier(depth=3, **usual | options).fit(rows, target)


def raw(model):
    return lambda rows: model.predict(rows, "RawFormulaVal", thread_count=1)


@pytest.mark.parametrize("target", [Y > 0, np.digitize(Y, [-0.5, 0.5])], ids=["two", "three"])
def test_texts(target, monkeypatch):
    model = fit(FRAME, target, **KINDS)
    monkeypatch.setattr(budgets, "WORKING_BYTES", 2**13)  # so that the trees go in several blocks
    assert np.allclose(sq.Explainer(model).predict(FRAME), raw(model)(FRAME))
    monkeypatch.undo()
    assert_exact(model, raw(model), FRAME)
    own = model.get_feature_importance(Pool(FRAME, **KINDS), type="ShapValues", thread_count=1)
    expected = np.moveaxis(own[..., :-1], -1, 1)
    np.testing.assert_allclose(sq.explain(model, FRAME).values, expected, atol=1e-9)
    with pytest.raises(ValueError, match="only strings in the text column 'note'"):
        sq.explain(model, FRAME.assign(note=None))


def test_embeddings():
    rows = X[["d"]].assign(note=FRAME.note, place=list(np.c_[X.a * X.b, X.c]))
    model = fit(rows, text_features=["note"], embedding_features=["place"])
    assert abs(assert_exact(model, raw(model), rows).values[:, 2]).max() > 0


@pytest.mark.parametrize("options", [{}, {"one_hot_max_size": 5}, {"nan_mode": "Max"}], ids=str)
def test_a_pool_gets_the_values_of_its_table(options):
    model = fit(FRAME, **KINDS, **options)
    offset = Y.astype(np.float32)  # as a Pool keeps it
    pool, background = Pool(FRAME, baseline=offset, **KINDS), Pool(FRAME[-9:], **KINDS)
    for ours, theirs, output in (None, None, "raw"), (background, FRAME[-9:], "response"):
        result = sq.Explainer(model, ours, output=output)(pool)
        expected = sq.Explainer(model, theirs, output=output)(FRAME, offset=offset)
        np.testing.assert_allclose(result.values, expected.values, atol=1e-12)
        np.testing.assert_allclose(result.base_values, expected.base_values, atol=1e-12)
        assert result.feature_names == expected.feature_names
        assert np.isnan(result.data).all()


def test_a_pool_is_refused_where_its_values_are_needed():
    rows = FRAME[["job", "note", "a"]]
    kinds = {"cat_features": ["job", "note"]}
    needs_both = rows.job.isin(["v", "x", "z"]) == rows.note.str.startswith("red")
    model = fit(rows, needs_both, max_ctr_complexity=2, iterations=200, **kinds)
    assert not sq.explain(model, Pool(rows, **kinds)).exact
    shared = sq.explain(model, rows[:3], rows.iloc[np.arange(1002) % 3 + 3])
    pool, explainer = Pool(rows[:3], **kinds), sq.Explainer(model, rows[3:6])
    against_pool = sq.Explainer(model, Pool(rows[3:6], **kinds))
    for result in explainer(pool), against_pool(pool), against_pool(rows[:3]):
        assert not result.exact
        np.testing.assert_allclose(result.values, shared.values, atol=1e-12)
    assert explainer(rows[:3]).exact
    for background in rows[:3], Pool(rows[:3], **kinds):
        with pytest.raises(TypeError, match="Pass the table"):
            sq.explain(model, Pool(rows[:3], **kinds), background, output="response")


def test_trees_that_are_not_symmetric():
    model = fit(FRAME, grow_policy="Depthwise", **KINDS)
    assert_called(model, lambda rows: model.predict_proba(rows)[:, 1], FRAME)
    rows = FRAME[["job", "a"]]
    model = fit(rows, grow_policy="Depthwise", cat_features=["job"])
    with pytest.raises(TypeError, match="Pass the table"):
        sq.explain(model, Pool(rows, cat_features=["job"]))
