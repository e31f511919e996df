"""The tools that we are timed against, each through its fastest public route.

A peer is a function of (model, threads) that builds an explainer, which is a function from rows
to values in our layout.
"""

from itertools import combinations

import numpy as np
import pandas as pd


def _pairs(matrices):
    """shap's symmetric layout halves each pair."""
    first, second = np.triu_indices(matrices.shape[1], 1)
    return 2 * matrices[:, first, second]


def xgboost(model, threads, pairs=False):
    from xgboost import DMatrix

    booster = model.get_booster()
    booster.set_param("nthread", threads)

    def explain(X):
        rows = DMatrix(X, nthread=threads, enable_categorical=True)
        if pairs:
            matrices = booster.predict(rows, pred_interactions=True)
            return lambda: _pairs(matrices[:, :-1, :-1])
        return np.moveaxis(booster.predict(rows, pred_contribs=True)[..., :-1], -1, 1)

    return explain


def lightgbm(model, threads):
    def explain(X):
        values = model.predict(X, pred_contrib=True, num_threads=threads)
        return lambda: values[:, :-1]

    return explain


def catboost(model, threads):
    from catboost import Pool

    def explain(X):
        rows = Pool(X, thread_count=threads)
        return model.get_feature_importance(rows, "ShapValues", thread_count=threads)[:, :-1]

    return explain


def shap_trees(model, threads, background=None, output="raw"):
    import shap

    masker = None if background is None else shap.maskers.Independent(background, len(background))
    explainer = shap.TreeExplainer(model, masker, model_output=output)
    return lambda X: explainer.shap_values(X, check_additivity=False)


def _prediction(model):
    if hasattr(model, "predict_proba"):
        return lambda X: model.predict_proba(X)[:, 1]
    return model.predict


def shap_exact(model, threads, background):
    import shap

    explainer = shap.ExactExplainer(_prediction(model), background)
    return lambda X: explainer(X, silent=True).values


def shap_exact_margin(pipeline, threads, background):
    import shap

    def margin(rows):
        return pipeline.predict(rows, output_margin=True)

    explainer = shap.ExactExplainer(margin, background)
    return lambda X: explainer(X, silent=True).values


def shap_kernel(model, threads, background):
    import shap

    explainer = shap.KernelExplainer(_prediction(model), background)
    return lambda X: explainer.shap_values(X, l1_reg=False, silent=True)


def _row_by_row(explainer, order=1):
    def explain(X):
        subsets = list(combinations(range(X.shape[1]), order))
        results = [explainer.explain(row).dict_values for row in X]
        return lambda: np.array([[each.get(s, 0.0) for s in subsets] for each in results])

    return explain


def shapiq_trees(model, threads, order=1):
    import shapiq

    index = "SV" if order == 1 else "SII"
    return _row_by_row(shapiq.TreeExplainer(model, max_order=order, index=index), order)


def shapiq_kernel(model, threads):
    from shapiq.explainer.product_kernel import ProductKernelExplainer

    return _row_by_row(ProductKernelExplainer(model))


def _frame(X):
    return pd.DataFrame(X, columns=[f"f{column}" for column in range(X.shape[1])])


def woodelf_dependence(model, threads, points):
    """Each column's centred partial dependence at its `points`.

    `woodelf_pdp` would take the high-depth way at depth 6, which is the slower one here.
    """
    from woodelf.pdp import woodelf_fast_pdp

    def explain(X):
        grid = _frame(points)
        curves = woodelf_fast_pdp(model, grid, _frame(X), use_woodelfhd=False, verbose=False)
        return lambda: np.column_stack([curves.get(name, 0 * grid[name]) for name in grid])

    return explain


def woodelf(model, threads, background=None, pairs=False):
    from woodelf import WoodelfExplainer

    explainer = WoodelfExplainer(model, None if background is None else _frame(background))

    def explain(X):
        if not pairs:
            return explainer.shap_values(_frame(X), verbose=False)
        # With the diagonal, which XGBoost and we compute too.
        matrices = explainer.shap_interaction_values(_frame(X), verbose=False)
        return lambda: _pairs(matrices)

    return explain


def exact_rule_in_numpy(model, threads):
    """An RBF model's values by the exact ceil(d / 2)-node rule, in log space."""
    centres, coefficients = model.support_vectors_, model.dual_coef_[0]
    nodes, weights = np.polynomial.legendre.leggauss(-(-centres.shape[1] // 2))

    def explain_row(row):
        gains = np.expm1(-model._gamma * (row - centres) ** 2)
        total = np.zeros_like(gains)
        for t, weight in zip((nodes + 1) / 2, weights / 2, strict=True):
            logs = np.log1p(t * gains)
            total += weight * np.exp(logs.sum(axis=1, keepdims=True) - logs)
        return coefficients @ (gains * total)

    return lambda X: np.array([explain_row(row) for row in X])
