"""Each further family of models beside its best peer. Run `python -m benchmarks.families`."""
