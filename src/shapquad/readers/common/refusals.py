"""The errors for a model that is unknown, not fitted or corrupt, and the advice in them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shapquad.errors import TooLargeError, UnsupportedModelError
from shapquad.readers.common.examples import current_examples
from shapquad.readers.common.scores import scorer_of
from shapquad.releases import fault_of, refuse_if_newer

_PARSER_ERRORS = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
_CALLING = "To explain it by calling it on mixtures of rows,"
_BACKGROUND = "The background is the training rows, or a sample of them."


def refuse_overrides(model: Any, ancestor: type) -> None:
    """Refuse a subclass that predicts in its own way, since we read only what was fitted."""
    subclasses = [
        c
        for c in type(model).__mro__
        # The pipeline reader knows how imbalanced-learn's Pipeline predicts.
        if c not in ancestor.__mro__ and c.__module__ != "imblearn.pipeline"
    ]
    for method in ("predict", "predict_proba", "decision_function", "score_samples"):
        if any(method in vars(subclass) for subclass in subclasses) and hasattr(ancestor, method):
            raise unsupported(
                model,
                f"it replaces the {method} method of {ancestor.__name__}",
                "sq.register_reader adds a reader for it",
            )


def unsupported(
    model: object, reason: str, instead: str = "", *, can_be_called: bool = True
) -> UnsupportedModelError:
    """The refusal of a model, given itself or a name for it.

    The model may be a part of the caller's, so `instead` must not refer to a variable, and must
    not lead to explaining some other function than the caller's model. If it `can_be_called`, an
    explainer with a background calls the model in place of raising this.
    """
    name = model if isinstance(model, str) else type(model).__name__
    message = f"Cannot explain this {name} exactly: {reason}." + (instead and f" {instead}.")
    error = UnsupportedModelError(message)
    error.before_calling_advice = message if can_be_called else None
    return error


@contextmanager
def advice_for(model: object) -> Iterator[None]:
    """End a refusal with the way to have `model` called, in place of that for a member."""
    try:
        yield
    except UnsupportedModelError as error:
        if error.before_calling_advice is not None:
            error.args = (f"{error.before_calling_advice} {_calling_advice(model)}",)
        raise


def no_reader(model: object) -> UnsupportedModelError:
    """The refusal of a kind of model that we do not know."""
    error = unsupported(model, "shapquad has no reader for it (sq.register_reader adds one)")
    vars(error)["unknown_model"] = id(model)
    return error


def is_no_reader_for(error: UnsupportedModelError, model: object) -> bool:
    """Whether this is `no_reader(model)`, and not the same refusal of one of its members."""
    return vars(error).get("unknown_model") == id(model)


def not_fitted(model: object) -> ValueError:
    """The refusal of a model that has not been fitted."""
    return ValueError(f"This {type(model).__name__} is not fitted yet. Call its fit method first.")


def _calling_advice(model: Any) -> str:
    """Sentences whose code can be run as it stands, with the caller's `model`."""
    cannot_be_called = scorer_of(model) is None
    if isinstance(model, str | os.PathLike) and cannot_be_called:
        return (
            f"{_CALLING} load the file with its own library, and use "
            f"sq.explain(model, X, background). {_BACKGROUND}"
        )
    if current_examples().may_call or cannot_be_called:
        return (
            f"{_CALLING} use sq.explain(function, X, background), with a function from rows to "
            f"numbers such as probabilities. Class labels are not such numbers. {_BACKGROUND}"
        )
    return f"{_CALLING} pass a background, as in sq.explain(model, X, background). {_BACKGROUND}"


def check(condition: object, fault: str) -> None:
    """Raise a ValueError unless `condition` holds for every element."""
    if not np.asarray(condition).all():
        raise ValueError(fault)


@contextmanager
def faults_reported(subject: str, library: str, release: str) -> Iterator[None]:
    """Turn whatever a malformed export makes a parser raise into one kind of ValueError.

    `release` is that of the `library` that wrote the export, or empty if it is unknown.
    """
    try:
        with np.errstate(all="ignore"):  # the form refuses the non-finite numbers that result
            yield
    except (TooLargeError, UnsupportedModelError):
        raise
    except _PARSER_ERRORS as error:
        refuse_if_newer(library, release, fault_of(error))
        raise ValueError(
            f"{subject} is corrupt, cut short, or in a format that shapquad does not know: "
            f"{fault_of(error)}. Save the model again with a current release of its library."
        ) from error
