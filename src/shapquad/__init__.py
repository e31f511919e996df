"""Exact Shapley values for fitted models and pipelines, in their own columns and scales."""

from shapquad import plots
from shapquad.auditing.exact import audit
from shapquad.coalitions.estimate import estimate, estimate_game
from shapquad.compat.patching import patch_shap, unpatch_shap
from shapquad.compat.tree_explainer import TreeExplainer
from shapquad.composite import Composite
from shapquad.errors import AdditivityError, TooLargeError, UnsupportedModelError
from shapquad.explainer import Explainer, explain
from shapquad.indices import (
    Banzhaf,
    BetaShapley,
    FaithBanzhaf,
    FaithShap,
    Index,
    Shapley,
    ShapleyTaylor,
)
from shapquad.models.products import ProductModel
from shapquad.models.reading import Reading
from shapquad.models.trees import TreeEnsemble
from shapquad.plots.report import report
from shapquad.products.product_game import product_game
from shapquad.readers import read_model, register_reader
from shapquad.results.audit import Audit
from shapquad.results.change import Change
from shapquad.results.comparison import compare
from shapquad.results.concatenation import concat
from shapquad.results.explanation import Explanation
from shapquad.results.gradients import CreditCurve, Gradient, Ranking
from shapquad.results.interactions import Interactions
from shapquad.results.partial_dependence import HStatistic, PartialDependence
from shapquad.results.storage import load
from shapquad.results.strengths import SubsetStrengths
from shapquad.survival import SurvivalCurve

__version__ = "0.2.0"

__all__ = [
    "AdditivityError",
    "Audit",
    "Banzhaf",
    "BetaShapley",
    "Change",
    "Composite",
    "CreditCurve",
    "Explainer",
    "Explanation",
    "FaithBanzhaf",
    "FaithShap",
    "Gradient",
    "HStatistic",
    "Index",
    "Interactions",
    "PartialDependence",
    "ProductModel",
    "Ranking",
    "Reading",
    "Shapley",
    "ShapleyTaylor",
    "SubsetStrengths",
    "SurvivalCurve",
    "TooLargeError",
    "TreeEnsemble",
    "TreeExplainer",
    "UnsupportedModelError",
    "audit",
    "compare",
    "concat",
    "estimate",
    "estimate_game",
    "explain",
    "load",
    "patch_shap",
    "plots",
    "product_game",
    "read_model",
    "register_reader",
    "report",
    "unpatch_shap",
]
