"""Load a model file without running code from it, unless the user allows that."""

from __future__ import annotations

import shlex
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

from shapquad.readers import read_model
from shapquad.readers.files import PICKLE
from shapquad.readers.reading import Reading

_ZIP = b"PK\x03\x04"
# What scikit-learn's own models hold beyond skops' defaults. None of it runs code from the file.
# skops leaves out the two tree types because nothing checks their links; our readers do that
# before the model predicts.
_SAFE_TYPES = frozenset(
    {
        "collections.OrderedDict",
        "functools.partial",  # of a function, which needs trust of its own
        "numpy.dtype",
        "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
        "sklearn.tree._tree.Tree",
        "sklearn.utils.validation.check_array",
    }
)
_SAFE_MODULES = frozenset(
    {
        "sklearn.gaussian_process.kernels",
        "sklearn.metrics._scorer",
        "sklearn.model_selection._split",
    }
)


def load_model(path: Path, allow_pickle: bool, trusted: Collection[str]) -> Reading:
    """Read a native model file, a skops file or, if allowed, a pickle. The content tells which."""
    with path.open("rb") as file:
        head = file.read(256)
    if head.startswith(_ZIP):
        return read_model(_load_skops(path, trusted))
    if not PICKLE.match(head):
        return read_model(path)
    if not allow_pickle:
        raise ValueError(
            f"{path} is a pickle or a compressed file, and loading a pickle can run any code. "
            f"If you trust whoever made it, add --allow-pickle."
        )
    import joblib

    try:
        model = joblib.load(path)
    except Exception as error:
        raise ValueError(f"Cannot load the pickle {path}: {error!r}") from error
    return read_model(model)


def _load_skops(path: Path, trusted: Collection[str]) -> Any:
    import skops.io

    content = path.read_bytes()  # once, so that what is checked is what is loaded
    try:
        types = skops.io.get_untrusted_types(data=content)
    except Exception as error:
        raise ValueError(f"{path} is a zip file, but no skops model: {error}") from error
    if unknown := [name for name in types if not (name in trusted or _is_safe(name))]:
        flags = shlex.join(word for name in unknown for word in ("--trust", name))
        raise ValueError(
            f"{path} holds types that are not known to be safe to load. If you trust them, "
            f"add {flags}"
        )
    return skops.io.loads(content, trusted=types)


def _is_safe(name: str) -> bool:
    module, _, own_name = name.rpartition(".")
    if module not in _SAFE_MODULES:
        return name in _SAFE_TYPES
    # A module also holds all that it imports, which must not pass for its own.
    found = getattr(import_module(module), own_name, None)
    return isinstance(found, type) and found.__module__ == module
