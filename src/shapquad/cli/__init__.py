"""The `shapquad` command."""

from __future__ import annotations

import signal
import sys
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

_EXTRA = ("typer", "pyarrow")
_INTERRUPTED = 128 + signal.SIGINT  # as shells report it
# The library's messages name its own options, which the command spells differently.
_OPTIONS = {
    "output_name=": "--class",
    'columns="transformed"': "--transformed",
    'output="raw"': "--scale raw",
    'output="response"': "--scale response",
    "groups=": "--group",
    "sq.Banzhaf()": "--index banzhaf",
}


def main() -> int:
    """The console script."""
    # So that `kill` unwinds as Ctrl-C does, and removes the draft of the output.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    return run(sys.argv[1:])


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


def say(message: str) -> None:
    """Print one line to standard error, whatever the file that it quotes may hold."""
    from shapquad.results.wording import printable

    line = " ".join(part.strip() for part in message.splitlines() if part.strip())
    print(f"shapquad: {printable(line)}", file=sys.stderr)


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):  # a usage error
        return f"{error.format_message()} See --help."
    if isinstance(error, ValueError | TypeError | OSError | ImportError):
        message = str(error)
        for keyword, option in _OPTIONS.items():
            message = message.replace(keyword, option)
        return message
    return f"{type(error).__name__}: {error}"
