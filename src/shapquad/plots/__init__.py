"""Plots of results. Each takes an optional Matplotlib Axes and returns the one that it drew on.

Matplotlib is imported by the first plot, not by this package.
"""

from shapquad.plots.importance import bar, interaction_heatmap
from shapquad.plots.scatters import beeswarm, dependence
from shapquad.plots.single_row import credit_curve, waterfall
from shapquad.plots.whole_model import change, partial_dependence

__all__ = [
    "bar",
    "beeswarm",
    "change",
    "credit_curve",
    "dependence",
    "interaction_heatmap",
    "partial_dependence",
    "waterfall",
]
