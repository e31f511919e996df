"""Exact Shapley values for tree ensembles and kernel models."""

from shapquad import plots
from shapquad.compat import TreeExplainer
from shapquad.errors import AdditivityError, TooLargeError, UnsupportedModelError
from shapquad.explainers.audit import audit
from shapquad.explainers.estimating import estimate, estimate_game
from shapquad.explainers.explainer import Explainer, explain
from shapquad.explainers.products.games import product_game
from shapquad.indices import Banzhaf, BetaShapley, Index, Shapley
from shapquad.models.products import ProductModel
from shapquad.models.trees import TreeEnsemble
from shapquad.plots.report import report
from shapquad.readers import read_model, register_reader
from shapquad.readers.reading import Reading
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
