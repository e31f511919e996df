"""An ONNX model's graph: its inputs, its constants, and which nodes lead to a tensor."""

from __future__ import annotations

import re
from collections.abc import Hashable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapquad.data import as_table
from shapquad.errors import UnsupportedModelError
from shapquad.readers.common.examples import current_examples
from shapquad.readers.common.refusals import unsupported

FLOAT_TYPES = (1, 11)  # TensorProto's FLOAT and DOUBLE
_LABEL_LISTS = ("classlabels_int64s", "classlabels_ints", "classlabels_strings")


class Input(NamedTuple):
    """One tensor that the graph takes. Without a second axis, it is one column."""

    name: str
    dtype: np.dtype[Any]
    width: int
    is_flat: bool


def load(content: bytes, subject: str) -> Any:
    """The `ModelProto` in these bytes. No other file is read."""
    if find_spec("onnx") is None:
        raise ValueError(f"{subject} is an ONNX model. Reading it needs: pip install onnx")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ValueError(f"{subject} is corrupt or cut short: {error}") from error


def has_runtime() -> bool:
    return find_spec("onnxruntime") is not None


def refusal(reason: str) -> UnsupportedModelError:
    """The refusal of a graph that we do not read, but can call if ONNX Runtime is installed."""
    if has_runtime():
        return unsupported("ONNX model", reason)
    instead = "With onnxruntime installed and a background, it is explained by calling it"
    return unsupported("ONNX model", reason, instead, can_be_called=False)


def attributes(node: Any) -> dict[str, Any]:
    """A node's attributes, with tensors as arrays, and `x_as_tensor` under the name `x`."""
    from onnx import helper

    return {
        own.name.removesuffix("_as_tensor"): _array(own.t)
        if own.HasField("t")
        else helper.get_attribute_value(own)
        for own in node.attribute
    }


def classes_of(node: Any) -> tuple[Hashable, ...] | None:
    """The labels that a classifier or a ZipMap lists."""
    lists = [own.ints or own.strings for own in node.attribute if own.name in _LABEL_LISTS]
    return tuple(c.decode() if isinstance(c, bytes) else c for own in lists for c in own) or None


def spell_name(name: Hashable) -> str:
    """As the converters turn a column's name into a tensor's."""
    return re.sub(r"^(?=\d)|[^\w+]", "_", str(name))


def _array(tensor: Any) -> NDArray[Any]:
    from onnx import numpy_helper

    if tensor.external_data:
        reason = "it keeps tensors in other files"
        raise unsupported("ONNX model", reason, "Pass what onnx.load returns", can_be_called=False)
    return numpy_helper.to_array(tensor)


class Graph:
    """A view of a `ModelProto`.

    Attributes:
        output: The first output that holds numbers and not labels.
        names: The columns' names, if each is an input of its own.
    """

    def __init__(self, model: Any) -> None:
        self.model, graph = model, model.graph
        self.constants = {tensor.name: _array(tensor) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and "value" in (own := attributes(node)):
                self.constants[node.output[0]] = own["value"]
        self.inputs = [_input(own) for own in graph.input if own.name not in self.constants]
        self.n_columns = sum(own.width for own in self.inputs)
        is_named = 1 < len(self.inputs) == self.n_columns
        self.names = tuple(spell_name(own.name) for own in self.inputs) if is_named else None
        scores = [
            own.name
            for own in graph.output
            if own.type.HasField("sequence_type") or own.type.tensor_type.elem_type in FLOAT_TYPES
        ]
        if not scores or not self.inputs:
            reason = "it has no input, or no output that holds scores"
            raise unsupported("ONNX model", reason, can_be_called=False)
        self.output: str = scores[0]

    def nodes_before(self, tensor: str) -> list[Any]:
        """The nodes that a tensor is computed from, in their order."""
        needed, nodes = {tensor}, []
        for node in reversed(self.model.graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        return nodes[::-1]

    def up_to(self, tensor: str, nodes: list[Any] | None = None) -> Any:
        """A model with this tensor as its only output, which takes any number of rows."""
        from onnx import helper

        whole, nodes = self.model, self.nodes_before(tensor) if nodes is None else nodes
        inputs = [
            helper.make_tensor_value_info(
                own.name,
                helper.np_dtype_to_tensor_dtype(own.dtype),
                [None] if own.is_flat else [None, own.width],
            )
            for own in self.inputs
        ]
        outputs = [helper.make_empty_tensor_value_info(tensor)]
        graph = helper.make_graph(nodes, "part", inputs, outputs, whole.graph.initializer)
        versions = {"ir_version": max(whole.ir_version, 4), "opset_imports": whole.opset_import}
        return helper.make_model(graph, functions=whole.functions, **versions)


def _input(value: Any) -> Input:
    from onnx import helper

    tensor = value.type.tensor_type
    sizes = [axis.dim_value for axis in tensor.shape.dim]
    width, rows = 1 if len(sizes) == 1 else sizes[-1] if sizes else 0, current_examples().rows
    if not width and rows is not None:
        width = as_table(rows).n_columns
    if not tensor.elem_type or len(sizes) > 2 or width < 1:
        reason = f"its input {value.name!r} is not a table with a known number of columns"
        raise unsupported("ONNX model", reason, can_be_called=False)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return Input(value.name, dtype, width, is_flat=len(sizes) == 1)
