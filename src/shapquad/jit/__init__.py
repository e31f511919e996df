"""Compiling with Numba: vectors, their maths, and the cache."""
