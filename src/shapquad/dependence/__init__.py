"""Partial dependence: the mean output over the background, with some inputs held at a point."""
