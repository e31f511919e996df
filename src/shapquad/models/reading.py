"""What a reader returns: the model's form, and all that ties it to the caller's columns."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shapquad.data import Table
from shapquad.models.form import Form
from shapquad.models.schemas import InputSchema, OutputSchema

# Set while the guard makes its first try. An `own_output` may then answer from the caller's model,
# which may have been edited since, because the guard asks again without this if the answer differs.
may_borrow = ContextVar("may_borrow", default=False)

# The keywords of the manual, and the field of a schema that each stands for.
_INPUT_KEYWORDS = {
    "n_inputs": "count",
    "input_names": "names",
    "encode": "encode",
    "sources": "sources",
}
_OUTPUT_KEYWORDS = {
    "output_names": "names",
    **{name: name for name in ("link", "scale", "response_scale", "is_classifier", "classes")},
}


@dataclass(frozen=True, init=False, eq=False)
class Reading:
    """A model in one of our forms.

    In place of the two schemas it takes their fields as keywords, which the manual lists:
    `n_inputs`, `encode`, `sources`, `input_names`, `link`, `output_names` and so on.

    Attributes:
        form: The trees, the products, or a sum of such forms.
        own_output: The library's own raw output for a table of the inputs, `(n,)` or `(n, k)`,
            which the guard compares with. None if there is no library to ask.
        precision: The float type in which the library adds up that output.
        exact_response: A reading of the response itself, where that is a form of its own, as a
            log-link linear model's is, or where no link gives it. It has the same `sources`.
        inexact_reason: Why values are not exact over the inputs, if they are not.
        calls_model: Whether the encoder calls a model that could not be read.
        needs_background: Why the form has no game without a background, if it cannot tell itself.
    """

    form: Form
    inputs: InputSchema
    outputs: OutputSchema
    own_output: Callable[[Table], ArrayLike] | None = None
    precision: DTypeLike = np.float64
    exact_response: Reading | None = None
    inexact_reason: str | None = None
    calls_model: bool = False
    needs_background: str | None = None

    def __init__(self, *, form: Form, **keywords: Any) -> None:
        inputs, outputs = keywords.pop("inputs", None), keywords.pop("outputs", None)
        others = {own.name: keywords.pop(own.name, own.default) for own in fields(self)}
        of_inputs, of_outputs = (
            {field: keywords.pop(name) for name, field in known.items() if name in keywords}
            for known in (_INPUT_KEYWORDS, _OUTPUT_KEYWORDS)
        )
        if keywords:
            raise TypeError(f"Reading takes no keyword {next(iter(keywords))!r}.")
        if inputs is None and not of_inputs.keys() >= {"count", "encode", "sources"}:
            raise TypeError("Reading needs the keywords n_inputs, encode and sources.")
        inputs = InputSchema(**of_inputs) if inputs is None else replace(inputs, **of_inputs)
        outputs = replace(outputs or OutputSchema(), **of_outputs)
        vars(self).update(others, form=form, inputs=inputs, outputs=outputs)

    @classmethod
    def of_plain_numbers(
        cls, form: Form, names: tuple[str, ...] | None = None, **others: Any
    ) -> Reading:
        """The reading of a form that takes each input, in order, as a float64."""
        return cls(form=form, inputs=InputSchema.of_plain_numbers(form, names), **others)

    def __getattr__(self, name: str) -> Any:
        """Users can read each keyword back. Our own code reads the schemas."""
        if name in _INPUT_KEYWORDS:
            return getattr(self.inputs, _INPUT_KEYWORDS[name])
        if name in _OUTPUT_KEYWORDS:
            return getattr(self.outputs, _OUTPUT_KEYWORDS[name])
        raise AttributeError(f"A Reading has no attribute {name!r}.")
