"""Load a model file without running code from it, unless the user allows that."""

from __future__ import annotations

import io
import pickle
import shlex
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from shapquad.models.schemas import InputSchema
from shapquad.readers import example_rows, read_model
from shapquad.readers.common.saved_models import HEAD_BYTES, PICKLE, onnx_model_in

_OWN_CODE = (
    ". A pickle holds only the names of classes and functions. Define your own in a module, and "
    "not in the script or notebook that saves the model, and put its folder on PYTHONPATH."
)
_ZIP = b"PK\x03\x04"
# skops distrusts these because it does not validate their node arrays. Our readers validate the
# trees that they explain before the model predicts, but not the trees inside a transformer.
_TREE_TYPES = frozenset(
    {"sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor", "sklearn.tree._tree.Tree"}
)
# What scikit-learn's own models hold beyond skops' defaults. None of it runs code from the file.
_SAFE_TYPES = _TREE_TYPES | frozenset(
    {
        "collections.OrderedDict",
        "functools.partial",  # of a function, which needs trust of its own
        "numpy.dtype",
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


def load_model(path: Path, allow_pickle: bool, trusted: Collection[str]) -> Any:
    """The model in a skops or ONNX file or, if allowed, a pickle. A booster's stays a path."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if head.startswith(_ZIP):
        return _load_skops(path, trusted)
    if not PICKLE.match(head):
        return onnx_model_in(path) or path
    if not allow_pickle:
        raise ValueError(
            f"{path} is a pickle or a compressed file, and loading a pickle can run any code. "
            f"If you trust whoever made it, add --allow-pickle."
        )
    import joblib

    try:
        return joblib.load(path)
    except Exception as error:
        advice = _OWN_CODE if isinstance(error, ModuleNotFoundError | AttributeError) else ""
        raise ValueError(f"Cannot load the pickle {path}: {error!r}{advice}") from error


def raw_inputs(pipeline: Any, may_call: bool) -> InputSchema:
    """The columns that a pipeline needs from a file, even if its steps mix them."""
    from shapquad.readers.sklearn.pipelines import split

    if isinstance(pipeline, Path):
        raise ValueError(f"--transformed needs a scikit-learn Pipeline, unlike {pipeline}.")
    transform: Any
    transform, final, _ = split(pipeline)
    if transform.n_inputs is None:
        raise ValueError(
            "This pipeline's first step does not record a table of columns, so the command cannot "
            "feed it from a file. Explain it in Python."
        )
    labels = transform.lineage.needs.labels
    with example_rows(None, None, may_call):
        inputs = read_model(final).inputs  # its encoder is never called, but may know labels
    return replace(
        inputs,
        count=transform.n_inputs,
        names=transform.names,
        spell_name=str,
        labels={raw: known for raw, known in labels.items() if raw >= 0 and known is not None},
        sources=np.arange(transform.n_inputs),
        combinations=(),
    )


def _load_skops(path: Path, trusted: Collection[str]) -> Any:
    import skops.io
    from sklearn.pipeline import Pipeline

    content = path.read_bytes()  # once, so that what is checked is what is loaded
    try:
        types = skops.io.get_untrusted_types(data=content)
    except Exception as error:
        raise ValueError(f"{path} is a zip file, but no skops model: {error}") from error
    unknown = [name for name in types if not _is_safe(name)]
    _require_trust(unknown, trusted, f"{path} holds types that are not known to be safe to load")
    model = skops.io.loads(content, trusted=types)
    steps = [part.steps[:-1] for part in _parts(model) if isinstance(part, Pipeline)]
    unchecked = sorted(_TREE_TYPES.intersection(map(_type_name, _parts(steps))))
    _require_trust(unchecked, trusted, f"{path} has a transformer with trees that nothing checks")
    return model


def _require_trust(types: list[str], trusted: Collection[str], why: str) -> None:
    if flags := [word for name in types if name not in trusted for word in ("--trust", name)]:
        raise ValueError(f"{why}. If you trust them, add {shlex.join(flags)}")


def _parts(root: Any) -> list[Any]:
    """Every object that `root` holds, as pickle finds them, without a look inside trees."""
    parts = []

    class Visitor(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | None:
            parts.append(part)
            is_numbers = isinstance(part, np.ndarray) and not part.dtype.hasobject
            return "" if is_numbers or _type_name(part) in _TREE_TYPES else None

    Visitor(io.BytesIO()).dump(root)
    return parts


def _type_name(part: object) -> str:
    return f"{type(part).__module__}.{type(part).__name__}"


def _is_safe(name: str) -> bool:
    module, _, own_name = name.rpartition(".")
    if module not in _SAFE_MODULES:
        return name in _SAFE_TYPES
    # Only classes that the module defines are safe, and not those that it imports.
    found = getattr(import_module(module), own_name, None)
    return isinstance(found, type) and found.__module__ == module
