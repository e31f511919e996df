"""Exact values for tree ensembles.

`flatten` turns the nodes into a `forest`, which `plan` cuts into pieces and groups into `stages`.
`route` turns rows into one bit for each condition, and a stage solves its pieces from those bits:
by the `walk`, the `sweep` (one or two rows), `pairs` (long paths with a background), or a `lookup`
of their `patterns` in `bundles` of tables, which the walk or `subset_sums` fill. `build` is the
entry point.
"""
