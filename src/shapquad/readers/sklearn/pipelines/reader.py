"""Reads a scikit-learn Pipeline as a model of its raw columns.

Trees and products see only the transformed columns, but each is credited to the raw column that it
is made from. All columns with one source are then one player, which is the exact game over the raw
columns as long as no column that the model reads has two sources.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from shapquad.data import Table
from shapquad.models.reading import Reading
from shapquad.models.schemas import Combination, Derivation, InputSchema, with_inputs
from shapquad.readers.combining import Chained
from shapquad.readers.dispatch import read_model
from shapquad.readers.refusals import unsupported
from shapquad.readers.sklearn.estimators import input_names, require_fitted
from shapquad.readers.sklearn.pipelines.encoder import PipelineEncoder
from shapquad.readers.sklearn.pipelines.lineage import FIRST_MIXED, output_names
from shapquad.readers.sklearn.pipelines.steps import flatten, plain_class, unwrap
from shapquad.readers.sklearn.pipelines.transform import Transform

_WAY_OUT = (
    'Unless the Pipeline is a member of another model, pass columns="transformed" to explain the '
    "columns that its last step receives"
)


def read(pipeline: Any, read_final: Callable[[Any], Reading] | None = None) -> Reading:
    """Read a fitted Pipeline, or refuse it by the name of the step that mixes columns.

    `read_final` reads one method of the final estimator, to which a threshold may matter.
    """
    if plain_class(pipeline) != "Pipeline":
        raise unsupported(pipeline, "it replaces methods of scikit-learn's Pipeline")
    steps, final = flatten(pipeline, keeps_thresholds=read_final is not None)
    inner = (read_final or read_model)(final)
    if not steps:
        return inner
    transform = Transform(steps, inner.inputs.count)
    if transform.n_inputs is None:
        name, step = steps[0]
        raise unsupported(
            pipeline,
            f"its first step {name!r} ({type(step).__name__}) does not record a table of raw "
            f"columns, as when it reads texts or is code of your own",
            _WAY_OUT,
            can_be_sampled=not type(step).__module__.startswith("sklearn.feature_extraction"),
        )
    return _over_raw_columns(inner, transform, pipeline)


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
    transform = Transform(steps, getattr(final, "n_features_in_", None) or None)
    return transform, final, output_names(transform.steps) or input_names(final)


def _over_raw_columns(inner: Reading, transform: Transform, pipeline: Any) -> Reading:
    made, n_inputs = inner.inputs, len(transform.lineage.needs.needs)

    names = output_names(transform.steps) or made.names
    combinations: dict[Combination, int] = {}

    def source_of(own: int) -> int:
        """The pipeline's source for one of the final estimator's."""
        members = (own,) if own < made.count else made.combinations[own - made.count]
        sources = [int(transform.sources[member]) for member in members]
        raw = sorted({column for each in sources for column in transform.lineage.raw_columns(each)})
        if len(raw) <= 1:  # a constant earns nothing for whichever player holds it
            return min(raw, default=0)
        if min(sources) <= FIRST_MIXED and not isinstance(members, Derivation):
            members = Derivation((), " & ".join(names[at] if names else f"x{at}" for at in members))
        return combinations.setdefault(with_inputs(members, raw), n_inputs + len(combinations))

    distinct, position = np.unique(made.sources, return_inverse=True)
    sources = np.array([source_of(own) for own in distinct.tolist()], np.int64)[position]
    labels: dict[int, Any] = {int(transform.sources[c]): known for c, known in made.labels.items()}
    labels |= transform.lineage.needs.labels
    response = inner.exact_response
    return replace(
        inner,
        inputs=InputSchema(
            count=n_inputs,
            encode=PipelineEncoder(transform, made.encode, sources),
            sources=sources,
            names=transform.names,
            labels={raw: known for raw, known in labels.items() if raw >= 0 and known is not None},
            combinations=tuple(combinations),
        ),
        own_output=inner.own_output and Chained(transform.of_inputs, inner.own_output),
        exact_response=response and _over_raw_columns(response, transform, pipeline),
    )
