"""Checks the input, picks the algorithm, and runs it in chunks on threads."""
