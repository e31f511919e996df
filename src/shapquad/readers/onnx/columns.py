"""The part of an ONNX graph that makes the columns for its trees or its linear model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data import Table
from shapquad.models.encoders import ColumnEncoder, EncodeFunction
from shapquad.models.schemas import Derivation, InputSchema
from shapquad.readers.onnx.graph import Graph, attributes, refusal, spell_name
from shapquad.readers.onnx.running import Runner

_CELL_BY_CELL = {
    *("Identity", "Cast", "Scaler", "Imputer", "Binarizer", "LabelEncoder", "Clip", "Where"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Log", "Exp", "Sqrt", "Abs", "Neg"),
    *("Equal", "Less", "Greater", "Not", "IsNaN"),
}
# Where these operators hide which inputs a column is made from, probing finds those.
_OTHERS = {
    *("Concat", "Gather", "ArrayFeatureExtractor", "Slice", "FeatureVectorizer", "Constant"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "OneHotEncoder", "Normalizer"),
}


def read_inputs(graph: Graph, tensor: str, columns: Ints, takes_nan: bool) -> InputSchema:
    """The inputs of a form that reads these `columns` of a tensor."""
    nodes, count = graph.nodes_before(tensor), graph.n_columns
    for node in nodes:
        if node.op_type not in _CELL_BY_CELL | _OTHERS:
            raise refusal(f"shapquad does not read its operator {node.op_type}")
    behind, known = _inputs_behind(graph, nodes)
    if tensor in known and columns.max(initial=0) >= len(known[tensor]):
        raise ValueError("it reads a column that does not exist")
    made_from = [known[tensor][c] if tensor in known else behind[tensor] for c in columns.tolist()]
    derived = {
        at: Derivation(tuple(sorted(own)), f"{tensor}[{columns[at]}]")
        for at, own in enumerate(made_from)
        if len(own) > 1
    }
    sources = np.array([min(own, default=0) for own in made_from], np.int64)
    sources[list(derived)] = count + np.arange(len(derived))
    encode: EncodeFunction
    if not nodes and len(graph.inputs) == 1 and (dtype := graph.inputs[0].dtype).kind == "f":
        encode = ColumnEncoder(sources, dtype, allows_nan=takes_nan, allows_infinity=takes_nan)
    else:
        encode = _MadeColumns(Runner(graph, tensor), columns, takes_nan)
    is_text = np.repeat(
        [own.dtype.kind == "O" for own in graph.inputs], [own.width for own in graph.inputs]
    )
    labels = {text.decode() for node in nodes for own in node.attribute for text in own.strings}
    return InputSchema(
        count=count,
        encode=encode,
        sources=sources,
        names=graph.names,
        spell_name=spell_name,
        labels=dict.fromkeys(np.flatnonzero(is_text).tolist(), labels),
        combinations=tuple(derived.values()),
    )


def _inputs_behind(
    graph: Graph, nodes: list[Any]
) -> tuple[dict[str, set[int]], dict[str, list[set[int]]]]:
    """The inputs behind each tensor and, where that is sure, behind each of its columns."""
    behind: dict[str, set[int]] = {}
    known: dict[str, list[set[int]]] = {}
    first = 0
    for own in graph.inputs:
        behind[own.name] = set(range(first, first := first + own.width))
        known[own.name] = [{column} for column in sorted(behind[own.name])]
    for node in nodes:
        varying, made = [name for name in node.input if behind.get(name)], node.output[0]
        behind[made] = set().union(*(behind[name] for name in varying))
        if not varying or not all(name in known for name in varying):
            continue
        operands = [known[name] for name in varying]
        sizes = {graph.constants[name].size for name in node.input if name in graph.constants}
        widths = {len(own) for own in operands} | (sizes - {1})
        if node.op_type in _CELL_BY_CELL and len(widths) == 1:
            known[made] = [set().union(*cells) for cells in zip(*operands, strict=True)]
        elif node.op_type == "Concat" and attributes(node)["axis"] in (1, -1) and not sizes:
            known[made] = [cell for own in operands for cell in own]
        elif node.op_type == "ArrayFeatureExtractor" and node.input[1] in graph.constants:
            known[made] = [operands[0][at] for at in graph.constants[node.input[1]].ravel()]
    return behind, known


@dataclass(frozen=True, eq=False)
class _MadeColumns:
    """The graph itself makes them, so that they are rounded as it rounds them."""

    run: Runner
    columns: Ints
    takes_nan: bool

    def __call__(self, table: Table) -> Floats:
        if not table.n_rows:
            return np.zeros((0, len(self.columns)))
        made = self.run(table)
        if self.columns.max(initial=0) >= made.shape[1]:
            raise ValueError("The ONNX model is corrupt: it reads a column that does not exist.")
        if not (self.takes_nan or np.isfinite(made).all()):
            raise ValueError(
                "The model cannot predict for some rows, since NaN or infinity reaches its linear "
                "model. Fill in missing values as for training."
            )
        return made[:, self.columns]
