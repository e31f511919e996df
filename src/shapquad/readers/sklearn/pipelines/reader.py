"""Reads a scikit-learn Pipeline as a model of its raw columns.

Trees and products see only the transformed columns. One that is made from a single raw column is
credited to it, and all columns with that source are one player. One that may be made from several
gets a `Derivation`, from which `core.dependencies` finds its players. Linear maps before a linear
model are folded into it first, so that they mix nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from shapquad.data import Table
from shapquad.models.heads import Chain
from shapquad.models.reading import Reading
from shapquad.models.schemas import Combination, Derivation, InputSchema, with_inputs
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.examples import current_examples, example_rows
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.sklearn.estimators import input_names, require_fitted
from shapquad.readers.sklearn.pipelines.encoder import PipelineEncoder
from shapquad.readers.sklearn.pipelines.folding import Steps, fold
from shapquad.readers.sklearn.pipelines.lineage import FIRST_MIXED
from shapquad.readers.sklearn.pipelines.steps import flatten, plain_class, unwrap
from shapquad.readers.sklearn.pipelines.transform import Transform

_TRANSFORMED = (
    'Unless the Pipeline is a member of another model, pass columns="transformed" to explain the '
    "columns that its last step receives"
)
_SHOW_ROWS = "If it takes a table, call sq.explain(model, X), or pass a background or feature_names"


def read(pipeline: Any, read_final: Callable[[Any], Reading] | None = None) -> Reading:
    """Read a fitted Pipeline.

    `read_final` reads one method of the final estimator, to which a threshold may matter.
    """
    if plain_class(pipeline) != "Pipeline":
        raise unsupported(pipeline, "it replaces methods of scikit-learn's Pipeline")
    steps, final = flatten(pipeline, keeps_thresholds=read_final is not None)
    read_final, given = read_final or read_model, current_examples()
    if not steps:
        return read_final(final)
    transform = Transform(steps, _recorded_width(final), given)
    with example_rows(transform.sample, None, given.may_call):
        inner = read_final(final)
    if transform.width != inner.inputs.count:
        transform = Transform(steps, inner.inputs.count, given)
    if transform.n_inputs is None:
        name, step = steps[0]
        reads_texts = type(step).__module__.startswith("sklearn.feature_extraction")
        raise unsupported(
            pipeline,
            f"its first step {name!r} ({type(step).__name__}) does not record a table of raw "
            f"columns, as when it reads texts or is code of your own",
            _TRANSFORMED if reads_texts else f"{_SHOW_ROWS}. {_TRANSFORMED}",
            can_be_called=not reads_texts,
        )
    transform.deliver_as(inner.inputs.names, inner.inputs.spell_name)
    return _over_raw_columns(inner, steps, transform)


def split(model: Any) -> tuple[Callable[[Any], Table], Any, tuple[str, ...] | None]:
    """A pipeline's transformation, its final estimator, and the transformed columns' names.

    The transformation takes raw data as the caller gave it, such as a frame or a list of texts.
    """
    if plain_class(model) is not None:
        require_fitted(model)
    steps, final = flatten(model)
    if not steps:
        raise ValueError(
            f'columns="transformed" needs a scikit-learn Pipeline with a transformer, and this '
            f"{type(unwrap(model)).__name__} is none. Leave the option out."
        )
    transform = Transform(steps, _recorded_width(final), current_examples(), learns_inputs=False)
    names = transform.output_names
    are_distinct = names and len(set(names)) == len(names)
    return transform, final, names if are_distinct else input_names(final)


def _recorded_width(final: Any) -> int | None:
    width = getattr(final, "n_features_in_", None)
    return int(width) if isinstance(width, Integral) and width else None


def _over_raw_columns(inner: Reading, steps: Steps, transform: Transform) -> Reading:
    response = inner.exact_response and _over_raw_columns(inner.exact_response, steps, transform)
    own_output = inner.own_output and Chain(transform.of_inputs, inner.own_output)
    if transform.sources.min(initial=0) <= FIRST_MIXED and (folded := fold(steps, inner)):
        steps, inner = folded
        transform = Transform(steps, inner.inputs.count, current_examples())
    inputs = _raw_inputs(inner.inputs, transform)
    return replace(inner, inputs=inputs, own_output=own_output, exact_response=response)


def _raw_inputs(made: InputSchema, transform: Transform) -> InputSchema:
    """The pipeline's inputs, from those of its final estimator."""
    lineage, n_inputs = transform.lineage, len(transform.lineage.needs.needs)
    names = transform.output_names or made.names
    combinations: dict[Combination, int] = {}

    def members_of(own: int) -> Combination:
        return (own,) if own < made.count else made.combinations[own - made.count]

    def derivation_of(members: Combination) -> Derivation:
        sources = [int(transform.sources[member]) for member in members]
        raw = sorted({column for each in sources for column in lineage.raw_columns(each)})
        name = " & ".join(names[at] if names else f"x{at}" for at in members)
        return Derivation(tuple(raw), name, all(map(lineage.is_certain, sources)))

    def source_of(own: int) -> int:
        """The pipeline's source for one of the final estimator's."""
        derivation = derivation_of(members := members_of(own))
        if len(raw := derivation.inputs) <= 1:  # a constant earns nothing for whoever holds it
            return min(raw, default=0)
        is_mixed = transform.sources[list(members)].min() <= FIRST_MIXED
        if is_mixed and not isinstance(members, Derivation):
            members = derivation
        return combinations.setdefault(with_inputs(members, raw), n_inputs + len(combinations))

    combined, sharers = {}, {}
    for column, own in made.combined.items():
        combined[column] = derivation_of(own)
        if own.is_certain:
            sharers[column] = tuple(members_of(int(made.sources[column])))
        else:  # the final estimator has steps of its own
            combined[column] = with_inputs(own, combined[column])

    distinct, position = np.unique(made.sources, return_inverse=True)
    sources = np.array([source_of(own) for own in distinct.tolist()], np.int64)[position]
    labels: dict[int, Any] = {int(transform.sources[c]): known for c, known in made.labels.items()}
    labels |= lineage.needs.labels
    return InputSchema(
        count=n_inputs,
        encode=PipelineEncoder(transform, made.encode, sources, sharers),
        sources=sources,
        names=transform.names,
        labels={raw: known for raw, known in labels.items() if raw >= 0 and known is not None},
        combinations=tuple(combinations),
        combined=combined,
    )
