"""What a model takes and what it gives, apart from how it computes."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.data import Table
from shapquad.models.links import Identity, Link, NoResponse, Sigmoid

Encoder: TypeAlias = Callable[[Table], Matrix]


@dataclass(frozen=True, kw_only=True, eq=False)
class InputSchema:
    """The columns that a model was fitted on, its *inputs*, and how its form reads them.

    Attributes:
        count: How many inputs there are.
        encode: Turns a table of exactly the inputs, in their order, into the form's columns: only
            those that it reads, with labels turned into codes, and cast as the library casts them.
            It must be picklable, and safe to call from several threads.
        sources: For each of the form's columns, the input that it is made from. The number
            `count + i` stands for `combinations[i]`.
        names: The inputs' names, if the model knows them.
        spell_name: How the library spells a column's name in `names`.
        labels: For each input that is known to hold labels, those that the model knows: a
            collection or, if it keeps only hashes, a mere container. It tells how to read text.
        combinations: Sets of inputs that act as one extra player, whose value they share equally.
    """

    count: int
    encode: Encoder
    sources: Ints
    names: tuple[str, ...] | None = None
    spell_name: Callable[[Hashable], str] = str
    labels: Mapping[int, Container[Hashable]] = field(default_factory=dict)
    combinations: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class OutputSchema:
    """What a form's outputs mean. The two scales are labels, and decide nothing.

    Attributes:
        names: Class labels or target names, one for each output. A binary classifier without an
            output axis has one: its positive class.
        link: The map from the raw output to the response.
        scale: What the raw output is, such as "log-odds".
        response_scale: What the response is, such as "probability".
        is_classifier: Whether the response holds class probabilities.
        classes: A classifier's labels, the negative class included, if the model knows them.
        replaced_by_offset: The part of the raw output whose place a row's offset takes, as
            XGBoost's `base_margin` takes that of its base score.
    """

    names: tuple[Hashable, ...] | None = None
    link: Link | NoResponse = field(default_factory=Identity)
    scale: str = "prediction"
    response_scale: str = "prediction"
    is_classifier: bool = False
    classes: tuple[Hashable, ...] | None = None
    replaced_by_offset: Floats | float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.link, Link | NoResponse):  # which says whether it mixes outputs
            raise TypeError(f"link must be one of shapquad.models.links, not {self.link!r}.")

    def class_total(self, output: str) -> float | None:
        """What two classes' outputs add up to on this scale, if the one mirrors the other."""
        if output == "raw" and not isinstance(self.link, Identity):
            return (
                0.0 if self.is_classifier or isinstance(self.link, Sigmoid | NoResponse) else None
            )
        return 1.0 if self.is_classifier and output != "log_loss" else None
