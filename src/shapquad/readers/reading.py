"""What a reader returns: the model's form, and all that ties it to the caller's columns."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shapquad.arrays import Ints, Matrix
from shapquad.models.links import Identity, Link, NoResponse
from shapquad.models.products import ProductForm
from shapquad.models.sums import FormSum
from shapquad.models.trees import TreeEnsemble
from shapquad.tables import Table

Form: TypeAlias = TreeEnsemble | ProductForm | FormSum
Encoder: TypeAlias = Callable[[Table], Matrix]


@dataclass(frozen=True, kw_only=True, eq=False)
class Reading:
    """A model in one of our forms.

    *Inputs* are the columns that the model was fitted on. The form has columns of its own, made
    from the inputs by `encode`: only those that it reads, with labels turned into codes, and cast
    as the library casts them. The callables receive a table of exactly the inputs, in the model's
    order, and must be picklable and safe to call from several threads.

    Attributes:
        form: The trees, the products, or a sum of such forms.
        encode: Turns a table of inputs into the form's columns.
        sources: For each of the form's columns, the input that it is made from. The number
            `n_inputs + i` stands for `combinations[i]`.
        n_inputs: How many inputs there are.
        input_names: Their names, if the model knows them.
        spell_name: How the library spells a column's name in `input_names`.
        labels: For each input that is known to hold labels, those that the model knows: a
            collection or, if it keeps only hashes, a mere container. It tells how to read text.
        own_output: The library's own raw output for a table, `(n,)` or `(n, k)`, which the guard
            compares with. None if there is no library to ask.
        precision: The float type in which the library adds up that output.
        scale: What the raw output is, as an axis label: "log-odds", "probability", "prediction".
        link: The map from raw output to response.
        response_scale: What the response is, as an axis label.
        exact_response: A reading of the response itself, where that is a form of its own, as a
            log-link linear model's is. Otherwise responses are rescaled through `link`.
        output_names: Class labels or target names, one for each output. A binary classifier
            without an output axis has one: its positive class.
        is_classifier: Whether the response holds class probabilities.
        classes: A classifier's labels, the negative class included, if the model knows them.
        offset_replaces_base: Whether a per-row offset takes the place of the form's base value
            (XGBoost's `base_margin`) instead of adding to it.
        combinations: Sets of inputs that act as one extra player, whose value they share equally.
        inexact_reason: Why values are not exact over the inputs, if they are not.
    """

    form: Form
    encode: Encoder
    sources: Ints
    n_inputs: int
    input_names: tuple[str, ...] | None = None
    spell_name: Callable[[Hashable], str] = str
    labels: Mapping[int, Container[Hashable]] = field(default_factory=dict)
    own_output: Callable[[Table], ArrayLike] | None = None
    precision: DTypeLike = np.float64
    scale: str = "prediction"
    link: Link | NoResponse = field(default_factory=Identity)
    response_scale: str = "prediction"
    exact_response: Reading | None = None
    output_names: tuple[Hashable, ...] | None = None
    is_classifier: bool = False
    classes: tuple[Hashable, ...] | None = None
    offset_replaces_base: bool = False
    combinations: tuple[tuple[int, ...], ...] = ()
    inexact_reason: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.link, Link | NoResponse):  # which says whether it mixes outputs
            raise TypeError(f"link must be one of shapquad.models.links, not {self.link!r}.")
