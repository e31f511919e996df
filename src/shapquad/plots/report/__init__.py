"""One self-contained HTML file that explains a model to a reviewer who is no statistician."""

from shapquad.plots.report.writing import report

__all__ = ["report"]
