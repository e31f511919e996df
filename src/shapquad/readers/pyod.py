"""Reads PyOD's IForest as the scikit-learn IsolationForest that it holds."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from shapquad.models.encoders import ColumnEncoder
from shapquad.models.links import Exp
from shapquad.models.reading import Reading
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.refusals import no_reader, not_fitted


def read(model: Any) -> Reading:
    """The raw output is the mean path length, and the response PyOD's `decision_function`."""
    from pyod.models.iforest import IForest

    if not isinstance(model, IForest):
        raise no_reader(model)
    if not hasattr(model, "detector_"):
        raise not_fitted(model)
    forest = read_model(model.detector_)
    link, encoder = forest.outputs.link, forest.inputs.encode
    assert isinstance(link, Exp)
    assert isinstance(encoder, ColumnEncoder)
    # PyOD gives outliers the high scores, and takes only finite numbers.
    negated = Exp(link.rate, -link.scale, -link.shift)
    finite = replace(encoder, allows_nan=False, allows_infinity=False)
    return replace(
        forest,
        inputs=replace(forest.inputs, encode=finite),
        outputs=replace(forest.outputs, link=negated),
    )
