"""The `shapquad` command."""

from shapquad.cli.entry import main, run

__all__ = ["main", "run"]
