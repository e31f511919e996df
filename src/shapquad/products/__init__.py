"""The games of product-kernel, log-linear and linear models."""
