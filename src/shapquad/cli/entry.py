"""Runs a command, and turns errors and signals into one line and an exit code."""

from __future__ import annotations

import signal
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from shapquad.cli.messages import for_the_command, say

_EXTRA = ("typer", "pyarrow")
_INTERRUPTED = 128 + signal.SIGINT  # as shells report it
# `kill`, a terminal that closes, and the same on Windows.
_STOPS = [getattr(signal, n) for n in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, n)]


def main() -> int:
    """The console script."""
    for stop in _STOPS:
        if signal.getsignal(stop) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(stop, _unwind)
    warnings.showwarning = lambda text, *_, **__: say(f"warning: {for_the_command(str(text))}")
    return run(sys.argv[1:])


def _unwind(stop: int, _: object) -> None:
    """Stop as on Ctrl-C, which removes the draft of the output."""
    # A terminal and its shell each send a hangup, and the second must not cut the removal short.
    if stop != signal.SIGTERM:
        signal.signal(stop, lambda *_: None)
    raise KeyboardInterrupt


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code. Any error becomes one line."""
    if not all(map(find_spec, _EXTRA)):
        say('error: The command line needs its extra: pip install "shapquad[cli]"')
        return 1
    try:
        from shapquad.cli.commands import app

        code = app(list(arguments) or ["--help"], prog_name="shapquad", standalone_mode=False)
    except KeyboardInterrupt:
        code = _INTERRUPTED
    except Exception as error:
        say(f"error: {_describe(error)}")
        return getattr(error, "exit_code", 1)
    if code == _INTERRUPTED:
        say("interrupted.")
    return code or 0


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):  # a usage error
        return f"{error.format_message()} See --help."
    if isinstance(error, ValueError | TypeError | OSError | ImportError):
        return for_the_command(str(error))
    return f"{type(error).__name__}: {error}"
