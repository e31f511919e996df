"""Compiled loops for product games."""
