"""Print messages, with the command's options in place of the library's keywords."""

from __future__ import annotations

import re
import sys

from shapquad.results.display import printable

_OPTIONS = {
    "output_name=": "--class",
    'columns="transformed"': "--transformed",
    'output="raw"': "--scale raw",
    'output="response"': "--scale response",
    'output="log_loss"': "--scale log_loss",
    "relative_error=": "--relative-error ",
    'device="cuda"': "--device cuda",
    'device="cpu"': "--device cpu",
    "dtype=np.float32": "--dtype float32",
    "dtype=np.float64": "--dtype float64",
    "device=": "--device",
    "dtype=": "--dtype",
    "y=": "--target",
    "groups=": "--group",
    "missing=": "--missing ",
    "sq.Banzhaf()": "--index banzhaf",
    "sq.explain(model, X, background)": "--background FILE",
    "Give the category type": "Use a Feather file, and give the category type",
}
# Not inside a longer name or a quoted cell.
_OPTION = re.compile(rf"(?<![\w'/])({'|'.join(map(re.escape, _OPTIONS))})")
# What the command has no option for: the library's names, other keywords, and objects in memory.
_PYTHON = re.compile(
    r"(?<![\w'/])(sq\.\w+\(|sq\.register_reader|sq\.[A-Z]|Explanation\.|X\.iloc"
    r"|Pass an? (pandas|data frame|dense array)"
    r"|(background_weights|check_additivity|dependencies|feature_names|nodes|sparse"
    r"|tolerance)=)"
)


def say(message: str) -> None:
    """Print one line to standard error, whatever the file that it quotes may hold."""
    line = " ".join(part.strip() for part in message.splitlines() if part.strip())
    print(f"shapquad: {printable(line)}", file=sys.stderr)


def for_the_command(message: str) -> str:
    """The message with the command's options, and a mark on each sentence that needs Python."""
    message = message.replace(", or pass sparse=True", "")
    message = re.sub(r'(sq\.explain\(model, X, background), output="\w+"\)', r"\1)", message)
    message = _OPTION.sub(lambda found: _OPTIONS[found[0]], message)
    message = re.sub(r"(--missing|--relative-error) (?=[\s.,;:)])", r"\1", message)
    sentences = re.split(r"(?<=\.) (?=[A-Z])", message)
    return " ".join(
        f"{sentence.removesuffix('.')} (in Python)." if _PYTHON.search(sentence) else sentence
        for sentence in sentences
    )
