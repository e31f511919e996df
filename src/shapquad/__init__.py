"""Exact Shapley values for tree ensembles and kernel models."""

from shapquad.errors import AdditivityError, UnsupportedModelError
from shapquad.indices import Banzhaf, BetaShapley, Index, Shapley
from shapquad.models.trees import TreeEnsemble
from shapquad.readers import read_model, register_reader
from shapquad.readers.reading import Reading
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions

__all__ = [
    "AdditivityError",
    "Banzhaf",
    "BetaShapley",
    "Explanation",
    "Index",
    "Interactions",
    "Reading",
    "Shapley",
    "TreeEnsemble",
    "UnsupportedModelError",
    "read_model",
    "register_reader",
]
