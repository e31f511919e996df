"""What a result says about itself once it is scaled, shifted, or added to another.

Every index is linear in the game, so the values of a sum of models are the sum of their values.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from numbers import Real
from typing import Any

import numpy as np

from shapquad.results import display
from shapquad.results.origins import Origin, joint_origin, origin_fields
from shapquad.results.result import METHODS, Result

# A longer formula would not fit under a plot.
_LONGEST_LABEL = 64
_IN_A_TERM = "in a term of this sum, "


def as_number(given: object, operation: str) -> float:
    """An operand that is no explanation, which must be one finite number."""
    number = given.item() if isinstance(given, np.ndarray) and given.ndim == 0 else given
    if not isinstance(number, Real):
        raise TypeError(
            f"An explanation can be {operation}, not {type(given).__name__}. For the numbers "
            f"alone, use .values. For a product of models, explain sq.Composite(np.multiply, a, b)."
        )
    if not math.isfinite(number):
        raise ValueError(f"An explanation can be {operation}, but {number} is not finite.")
    return float(number)


def scaled_fields(result: Result, factor: float) -> dict[str, Any]:
    """The description of `factor * result`."""
    total, bound = result.class_total, result.error_bound
    prefix = "-" if factor == -1 else f"{factor:g} * "
    return {
        "scale": _label(prefix + _bracketed(result.scale)),
        "class_total": None if total is None else factor * total,
        "class_direction": result.class_direction * int(np.sign(factor)),
        "error_bound": None if bound is None else abs(factor) * bound,
        # A multiple of a logarithm may be a mean of logarithms or points, so its rate is unknown.
        "log_rate": result.log_rate if factor == -1 or result.log_rate == 0 else None,
    }


def shifted_fields(result: Result, number: float) -> dict[str, Any]:
    """The description of `result + number`. Each of two classes moves by that number."""
    return {
        "scale": _joined(result.scale, f"{number:g}"),
        "class_total": None if result.class_total is None else result.class_total + 2 * number,
    }


def summed_fields(first: Result, second: Result) -> dict[str, Any]:
    """The description of `first + second`, or a refusal if they were made in different ways."""
    if first.index != second.index:
        names = " and ".join(display.index_name(each.index) for each in (first, second))
        raise ValueError(f"Cannot combine the values of different indices: {names}.")
    if first.game != second.game:
        raise ValueError(
            f"Cannot combine the values of different games: {first.game} and {second.game}. "
            f"Give both explainers the same background."
        )
    same_outputs = first.output_names == second.output_names
    labels = [each.scale if same_outputs else display.measure(each) for each in (first, second)]
    is_classifier = same_outputs and first.is_classifier and second.is_classifier
    same_classes = same_outputs and first.classes == second.classes
    same_direction = first.class_direction == second.class_direction
    return {
        "scale": _joined(*labels),
        "is_scale_named": first.is_scale_named or second.is_scale_named,
        "output": first.output if first.output == second.output else "mixed",
        "output_names": first.output_names if same_outputs else None,
        "is_classifier": is_classifier,
        "classes": first.classes if same_classes else None,
        "class_total": _total(first.class_total, second.class_total) if same_classes else None,
        "class_direction": first.class_direction if same_direction else 0,
        "log_rate": _log_rate_of_sum(first, second),
        "error_bound": _total(first.error_bound, second.error_bound),
        "inexact_reason": _reasons_of_terms(first, second),
        "method": max(first.method, second.method, key=METHODS.index),
        "calls_model": first.calls_model or second.calls_model,
        "dependencies": joint_dependencies(first, second),
        **_origins_of_sum(first, second),
    }


def _origins_of_sum(first: Result, second: Result) -> dict[str, Any]:
    if first.row_origins is None and second.row_origins is None:
        return {"origins": (joint_origin([*dict.fromkeys(first.origins + second.origins)]),)}
    count = len(second.origins)
    both = first.origin_of_rows.astype(np.int64) * count + second.origin_of_rows
    pairs, of_row = np.unique(both, return_inverse=True)
    joint = [joint_origin([first.origins[at // count], second.origins[at % count]]) for at in pairs]
    return origin_fields(joint or [Origin()], of_row)


def joint_dependencies(*terms: Result) -> dict[str, tuple[Hashable, ...]] | None:
    """A column that several models make is listed with the features behind any of them."""
    known = [term.dependencies for term in terms if term.dependencies is not None]
    joint: dict[str, tuple[Hashable, ...]] = {}
    for name, features in (entry for own in known for entry in own.items()):
        joint[name] = tuple(dict.fromkeys((*joint.get(name, ()), *features)))
    return joint if known else None


def _log_rate_of_sum(first: Result, second: Result) -> float | None:
    rates = {first.log_rate, second.log_rate}
    if len(rates) == 1:
        return first.log_rate
    if None in rates:
        return None if 1.0 in rates else 0.0
    why = "only one is a logarithm" if 0.0 in rates else "they are logarithms in different units"
    raise ValueError(
        f"Cannot combine the scales {first.scale!r} and {second.scale!r}: {why}. Explain both "
        f"with the same output=, or multiply the logarithm by a factor that converts it."
    )


def _reasons_of_terms(*terms: Result) -> str | None:
    """A term's accuracy, such as 1% of its own largest value, is not that of the sum."""
    texts = [term.inexact_reason.removeprefix(_IN_A_TERM) for term in terms if term.inexact_reason]
    reasons = dict.fromkeys(reason for text in texts for reason in text.split("; "))
    return _IN_A_TERM + "; ".join(reasons) if reasons else None


def _total(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


def _joined(left: str, right: str) -> str:
    return _label(f"{left} - {right[1:]}" if right.startswith("-") else f"{left} + {right}")


def _bracketed(label: str) -> str:
    is_formula = label.startswith("-") or " + " in label or " - " in label
    return f"({label})" if is_formula else label


def _label(formula: str) -> str:
    return formula if len(formula) <= _LONGEST_LABEL else "combined output"
