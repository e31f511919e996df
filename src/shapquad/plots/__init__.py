"""Plots of results. Each takes an optional Matplotlib Axes and returns the one that it drew on.

Matplotlib is imported by the first plot, not by this package.
"""

from shapquad.plots.bars import bar
from shapquad.plots.curves import credit_curve
from shapquad.plots.dependences import dependence
from shapquad.plots.heatmaps import interaction_heatmap
from shapquad.plots.swarms import beeswarm
from shapquad.plots.waterfalls import waterfall

__all__ = ["bar", "beeswarm", "credit_curve", "dependence", "interaction_heatmap", "waterfall"]
