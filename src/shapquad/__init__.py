"""Exact Shapley values for tree ensembles and kernel models."""

from shapquad import plots
from shapquad.auditing.exact import audit
from shapquad.coalitions.estimate import estimate, estimate_game
from shapquad.compat.tree_explainer import TreeExplainer
from shapquad.composite import Composite
from shapquad.errors import AdditivityError, TooLargeError, UnsupportedModelError
from shapquad.explainer import Explainer, explain
from shapquad.indices import Banzhaf, BetaShapley, Index, Shapley
from shapquad.models.products import ProductModel
from shapquad.models.reading import Reading
from shapquad.models.trees import TreeEnsemble
from shapquad.plots.report import report
from shapquad.products.product_game import product_game
from shapquad.readers import read_model, register_reader
from shapquad.results.audit import Audit
from shapquad.results.explanation import Explanation
from shapquad.results.gradients import CreditCurve, Gradient, Ranking
from shapquad.results.interactions import Interactions
from shapquad.results.strengths import SubsetStrengths

__version__ = "0.1.0"

__all__ = [
    "AdditivityError",
    "Audit",
    "Banzhaf",
    "BetaShapley",
    "Composite",
    "CreditCurve",
    "Explainer",
    "Explanation",
    "Gradient",
    "Index",
    "Interactions",
    "ProductModel",
    "Ranking",
    "Reading",
    "Shapley",
    "SubsetStrengths",
    "TooLargeError",
    "TreeEnsemble",
    "TreeExplainer",
    "UnsupportedModelError",
    "audit",
    "estimate",
    "estimate_game",
    "explain",
    "plots",
    "product_game",
    "read_model",
    "register_reader",
    "report",
]
