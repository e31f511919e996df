"""Follows a pipeline's vector of features back through its stages, to the columns of the frame."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from shapquad.readers.common.refusals import unsupported
from shapquad.readers.pyspark import columns
from shapquad.readers.pyspark.columns import Column

_INSTEAD = "Explain its last stage, on the vectors that the earlier stages make"


class Lineage:
    """What the stages before a model read, and what they make of it.

    Attributes:
        names: The frame's columns of single numbers or labels that the features are made from.
        vector: The name and width of the column of vectors that they are made from instead.
        labels: Those of each input that a StringIndexer reads.
        checked: The columns that refuse some rows.
        used: The positions of the stages that have a part in the features.
    """

    def __init__(self, stages: list[Any]) -> None:
        self.stages = stages
        self.names: dict[str, int] = {}
        self.vector: tuple[str, int] | None = None
        self.labels: dict[int, list[str]] = {}
        self.checked: list[Column] = []
        self.used: set[int] = set()
        for stage in stages:  # any other, such as a SQLTransformer, may change any column
            if type(stage).__module__ != "pyspark.ml.feature" or not stage_columns(stage, "output"):
                raise _unread(stage)

    def follow(self, name: str, end: int, width: int | None = None) -> list[Column]:
        """The column `name` after the first `end` stages. `width` is that of a vector, if known."""
        is_second_vector = False
        for at in reversed(range(end)):
            stage = self.stages[at]
            if name in (outputs := stage_columns(stage, "output")):
                if (rule := _RULES.get(type(stage).__name__)) is None:
                    raise _unread(stage)
                self.used.add(at)
                made = rule(self, at, outputs.index(name))
                break
        else:
            if width is None:
                made = [Column(self.names.setdefault(name, len(self.names)))]
            else:
                made = list(map(Column, range(width)))
                self.vector = self.vector or (name, width)
                is_second_vector = self.vector[0] != name
        if is_second_vector or (self.vector and self.names) or width not in (None, len(made)):
            reason = (
                "it assembles vectors that were made before it, whose widths it does not record"
            )
            raise unsupported("PipelineModel", reason, _INSTEAD, can_be_called=False)
        return made

    def input_of(self, at: int, place: int, width: int | None = None) -> list[Column]:
        return self.follow(stage_columns(self.stages[at], "input")[place], at, width)

    def valid(self, at: int, column: Column) -> Column:
        """The column, once it is known to hold nothing that the stage refuses or skips."""
        if not _keeps_invalid(stage := self.stages[at]):
            self.checked.append(column.then(partial(columns.refuse_missing, type(stage).__name__)))
        return column


def stage_columns(stage: Any, side: str) -> list[str]:
    """The names of the columns on a stage's "input" or "output" side."""
    if stage.hasParam(several := f"{side}Cols") and stage.isSet(several):
        return list(stage.getOrDefault(several))
    one = f"{side}Col"
    return [stage.getOrDefault(one)] if stage.hasParam(one) and stage.isDefined(one) else []


def class_labels(stages: list[Any], target: str, n_classes: int) -> list[Hashable]:
    """The labels that a StringIndexer has turned into the `target` column, or else numbers."""
    for stage in stages:
        outputs = stage_columns(stage, "output")
        if type(stage).__name__ == "StringIndexerModel" and target in outputs:
            labels = [*stage.labelsArray[outputs.index(target)], "__unknown"]  # as Spark calls it
            if len(labels) >= n_classes:
                return labels[:n_classes]
    return list(range(n_classes))


def _unread(stage: Any) -> Exception:
    reason = f"shapquad does not read its stage {type(stage).__name__}"
    return unsupported("PipelineModel", reason, _INSTEAD, can_be_called=False)


def _keeps_invalid(stage: Any) -> bool:
    return stage.getHandleInvalid() == "keep"


def _assembler(lineage: Lineage, at: int, _: int) -> list[Column]:
    made = []
    for place in range(len(lineage.stages[at].getInputCols())):
        own = lineage.input_of(at, place)
        # It checks only single numbers, and not the entries of a vector.
        made += [lineage.valid(at, own[0])] if len(own) == 1 else own
    return made


def _string_indexer(lineage: Lineage, at: int, place: int) -> list[Column]:
    stage, [given] = lineage.stages[at], lineage.input_of(at, place)
    if given.step is not None:  # the labels would be the spellings of numbers of an unknown type
        raise _unread(stage)
    labels = lineage.labels[given.source] = list(stage.labelsArray[place])
    recoding = columns.label_codes(labels, _keeps_invalid(stage))
    return [lineage.valid(at, Column(given.source, recoding))]


def _one_hot(lineage: Lineage, at: int, place: int) -> list[Column]:
    stage, [given] = lineage.stages[at], lineage.input_of(at, place)
    size, keeps = stage.categorySizes[place], _keeps_invalid(stage)
    code = lineage.valid(at, given.then(partial(columns.in_range, size, size if keeps else np.nan)))
    width = size + keeps - stage.getDropLast()
    return [code.then(partial(columns.equals, category)) for category in range(width)]


def _vector_indexer(lineage: Lineage, at: int, _: int) -> list[Column]:
    stage = lineage.stages[at]
    made = lineage.input_of(at, 0, stage.numFeatures)
    for position, codes in stage.categoryMaps.items():
        unseen = len(codes) if _keeps_invalid(stage) else np.nan
        step = partial(columns.recoded, dict(codes), unseen)
        made[position] = lineage.valid(at, made[position].then(step))
    return made


def _imputer(lineage: Lineage, at: int, place: int) -> list[Column]:
    stage, [given] = lineage.stages[at], lineage.input_of(at, place)
    surrogate = stage.surrogateDF.head()[stage_columns(stage, "input")[place]]
    return [given.then(partial(columns.imputed, stage.getMissingValue(), surrogate))]


def _standard_scaler(lineage: Lineage, at: int, _: int) -> list[Column]:
    stage = lineage.stages[at]
    mean, spread = stage.mean.toArray(), stage.std.toArray()
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread != 0)
    scale = scale if stage.getWithStd() else np.ones_like(scale)
    return _scaled(lineage, at, mean * stage.getWithMean(), scale, 0.0)


def _min_max_scaler(lineage: Lineage, at: int, _: int) -> list[Column]:
    stage = lineage.stages[at]
    lowest, low, high = stage.originalMin.toArray(), stage.getMin(), stage.getMax()
    span = stage.originalMax.toArray() - lowest
    # No tree splits on a constant column, so it does not matter what becomes of one.
    return _scaled(lineage, at, lowest, (high - low) / np.where(span, span, 1), low)


def _scaled(lineage: Lineage, at: int, centres: Any, scales: Any, shift: float) -> list[Column]:
    given = zip(lineage.input_of(at, 0, len(centres)), centres, scales, strict=True)
    return [own.then(partial(columns.scaled, centre, scale, shift)) for own, centre, scale in given]


# From the lineage, a stage's position and that of one of its outputs, to the columns of that one.
_RULES: dict[str, Callable[[Lineage, int, int], list[Column]]] = {
    "VectorAssembler": _assembler,
    "StringIndexerModel": _string_indexer,
    "OneHotEncoderModel": _one_hot,
    "VectorIndexerModel": _vector_indexer,
    "ImputerModel": _imputer,
    "StandardScalerModel": _standard_scaler,
    "MinMaxScalerModel": _min_max_scaler,
}
