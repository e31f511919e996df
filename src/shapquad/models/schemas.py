"""What a model takes and what it gives, apart from how it computes."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeAlias, TypeVar

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.models.encoders import ColumnEncoder, EncodeFunction
from shapquad.models.form import Form
from shapquad.models.links import Exp, Identity, Link, NoResponse, OneVersusRest, Sigmoid, Softmax


@dataclass(frozen=True)
class Derivation:
    """The inputs from which some code of the user's makes one column.

    Attributes:
        name: What the user calls that column.
        is_certain: Whether it is taken to depend on them all. If not, they are only the candidates,
            and `core.dependencies` finds out which ones it does depend on.
    """

    inputs: tuple[int, ...]
    name: str
    is_certain: bool = False

    def __iter__(self) -> Iterator[int]:
        return iter(self.inputs)


Combination: TypeAlias = tuple[int, ...] | Derivation
_Kind = TypeVar("_Kind", bound=Combination)


def with_inputs(combination: _Kind, inputs: Iterable[int]) -> _Kind:
    """The same kind of combination, of other inputs."""
    distinct = tuple(sorted({int(each) for each in inputs}))
    is_derived = isinstance(combination, Derivation)
    return replace(combination, inputs=distinct) if is_derived else distinct  # type: ignore[return-value, type-var]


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
            collection or, if it keeps only hashes, a container. Text files are parsed by them.
        combinations: The sets of inputs behind columns that are made from several. A plain tuple
            is one of CatBoost's. On the raw scale it is an extra player, whose value they share.
        combined: For each of CatBoost's columns that reads several inputs, all of those. Its source
            leaves out the numeric and one-hot ones, which get no share of its value.
    """

    count: int
    encode: EncodeFunction
    sources: Ints
    names: tuple[str, ...] | None = None
    spell_name: Callable[[Hashable], str] = str
    labels: Mapping[int, Container[Hashable]] = field(default_factory=dict)
    combinations: tuple[Combination, ...] = ()
    combined: Mapping[int, Derivation] = field(default_factory=dict)

    @classmethod
    def of_plain_numbers(cls, form: Form, names: tuple[str, ...] | None = None) -> InputSchema:
        """The inputs of a form that reads each of them, in order, as a float64."""
        sources = np.arange(form.n_features)
        encode = ColumnEncoder(
            sources,
            allows_nan=form.takes_nan_and_infinity,
            allows_infinity=form.takes_nan_and_infinity,
            allows_negative=form.takes_negative,
            keeps_sparse=form.reads_sparse,
        )
        names = names or form.feature_names
        return cls(count=form.n_features, encode=encode, sources=sources, names=names)


@dataclass(frozen=True, eq=False)
class OutputSchema:
    """What a form's outputs mean. The two scales are labels, and decide nothing.

    Attributes:
        scale: What the raw output is, such as "log-odds".
        link: The map from the raw output to the response.
        response_scale: What the response is, such as "probability".
        names: Class labels or target names, one for each output. A binary classifier without an
            output axis has one: its positive class.
        is_classifier: Whether the response holds class probabilities.
        classes: A classifier's labels, the negative class included, if the model knows them.
        is_one_vs_one: Whether each output scores a pair of classes, and not one class.
        is_outlier_score: Whether the response is an outlier detector's decision function.
        takes_offset: False if the raw output may be a response, while offsets belong to a margin.
        replaced_by_offset: The part of the raw output whose place a row's offset takes, as
            XGBoost's `base_margin` takes that of its base score.
    """

    scale: str = "prediction"
    link: Link | NoResponse = field(default_factory=Identity)
    response_scale: str = "prediction"
    _: KW_ONLY
    names: tuple[Hashable, ...] | None = None
    is_classifier: bool = False
    classes: tuple[Hashable, ...] | None = None
    is_one_vs_one: bool = False
    is_outlier_score: bool = False
    takes_offset: bool = True
    replaced_by_offset: Floats | float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.link, Link | NoResponse):  # its class tells if it mixes outputs
            raise TypeError(f"link must be one of shapquad.models.links, not {self.link!r}.")

    @classmethod
    def of_classifier(cls, scale: str, link: Link | NoResponse) -> OutputSchema:
        """Outputs on `scale` that `link` turns into class probabilities."""
        return cls(scale, link, "probability", is_classifier=True)

    @classmethod
    def of_log_mean(cls, variance_power: float | None) -> OutputSchema:
        """The logarithm of a mean: that of a Tweedie distribution, if its power is known."""
        return cls("log of the mean", Exp(variance_power=variance_power), "mean")

    @property
    def gives_probabilities(self) -> bool:
        """Whether the response is a probability, as that of a logistic regressor is too."""
        return self.is_classifier or isinstance(self.link, Sigmoid)

    def with_classes(self, classes: Iterable[Hashable] | None, n_outputs: int) -> OutputSchema:
        """These outputs as those of the last `n_outputs` classes, by default numbered from 0."""
        if classes is None and not self.is_classifier:
            return self
        known = tuple(range(max(n_outputs, 2)) if classes is None else classes)
        names = known[-n_outputs:]
        return replace(self, names=names, classes=known, is_classifier=self.gives_probabilities)

    def log_rate(self, output: str) -> float | None:
        """The factor that makes this scale the natural logarithm of the odds or the mean.

        It is 0 if there is none, and None if that is unknown: a regression may predict a logarithm.
        """
        link = self.link
        if output == "log_loss" or (isinstance(link, Identity) and self.is_classifier):
            return 0.0
        if isinstance(link, Identity | NoResponse):
            return None
        if output == "raw" and isinstance(link, Sigmoid | Softmax | OneVersusRest):
            return float(link.steepness)
        return float(link.rate) if output == "raw" and isinstance(link, Exp) else 0.0

    def class_total(self, output: str) -> float | None:
        """What two classes' outputs add up to on this scale, if the one mirrors the other."""
        if output == "raw" and not isinstance(self.link, Identity):
            return 0.0 if self.gives_probabilities or isinstance(self.link, NoResponse) else None
        return 1.0 if self.is_classifier and output != "log_loss" else None


# The usual outputs of classifiers and rankers.
LOG_ODDS = OutputSchema.of_classifier("log-odds", Sigmoid())
CLASS_SCORES = OutputSchema.of_classifier("class score", Softmax())
PROBABILITIES = OutputSchema.of_classifier("probability", Identity())
PREDICTED_CLASS = replace(PROBABILITIES, scale="predicted class", response_scale="predicted class")
DECISION_FUNCTION = OutputSchema.of_classifier(
    "decision function", NoResponse("the model gives scores, not probabilities")
)
RANKING_SCORES = OutputSchema("ranking score", response_scale="ranking score")
