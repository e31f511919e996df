"""Runs an ONNX model, or a part of one, on a table."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats
from shapquad.data import Table, as_table
from shapquad.data.columns import match_columns
from shapquad.lazy import cached_property
from shapquad.readers.onnx.graph import Graph, Input, classes_of, has_runtime, spell_name

_ONLY_FATAL_ERRORS = 4  # a level of logging. Lesser errors are raised, and need no log.


class Runner:
    """Computes one tensor, with ONNX Runtime if it is installed, or else with onnx's NumPy code.

    It has the attributes of an estimator, so that a model that is not read can be called.

    Args:
        nodes: Those that lead to the tensor, if they differ from the graph's.
    """

    def __init__(self, graph: Graph, tensor: str, nodes: list[Any] | None = None) -> None:
        nodes, self.classes_ = graph.nodes_before(tensor) if nodes is None else nodes, None
        if nodes and nodes[-1].op_type == "ZipMap":  # which only makes a dict for each row
            *nodes, last = nodes
            tensor, self.classes_ = last.input[0], classes_of(last)
        self._content, self._inputs = graph.up_to(tensor, nodes).SerializeToString(), graph.inputs
        self.n_features_in_, self._names = graph.n_columns, graph.names

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    @cached_property
    def _session(self) -> Any:
        if not has_runtime():
            from onnx.reference import ReferenceEvaluator

            return ReferenceEvaluator(self._content)
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a thread pool would hang after a fork
        options.log_severity_level = _ONLY_FATAL_ERRORS
        return onnxruntime.InferenceSession(self._content, options, ["CPUExecutionProvider"])

    def __call__(self, table: Table) -> Floats:
        """(n_rows, k) for a table of exactly the inputs."""
        tensors, first = {}, 0
        for own in self._inputs:
            cells = _tensor(table, range(first, first + own.width), own)
            tensors[own.name], first = cells[:, 0] if own.is_flat else cells, first + own.width
        try:
            output = self._session.run(None, tensors)[0]
        except Exception as error:  # ONNX Runtime's have no other ancestor
            raise ValueError(f"The ONNX model cannot be run on these rows: {error}") from error
        return np.asarray(output, np.float64).reshape(table.n_rows, -1)

    def predict(self, rows: Any) -> Floats:
        table = as_table(rows)
        output = self(
            table.select(match_columns(table, self.n_features_in_, self._names, spell_name))
        )
        return output[:, 0] if output.shape[1] == 1 else output


def runner_of(model: Any) -> Runner | None:
    """The whole model, if ONNX Runtime is there to run it."""
    if not has_runtime():
        return None
    graph = Graph(model)
    return Runner(graph, graph.output)


def _tensor(table: Table, columns: range, wanted: Input) -> NDArray[Any]:
    if wanted.dtype.kind == "f":
        return np.ascontiguousarray(table.numbers(np.array(columns), wanted.dtype))
    each = []
    for column in columns:
        positions, labels = table.labels(column)
        is_text = wanted.dtype.kind == "O"
        is_fit = (isinstance(own, str) if is_text else _is_whole(own) for own in labels)
        if (positions < 0).any() or not all(is_fit):
            raise ValueError(
                f"The model takes only {'text' if is_text else 'whole numbers'} in "
                f"{table.describe_column(column)}, which holds other or missing values."
            )
        each.append(
            np.array([str(own) for own in labels] if is_text else labels, wanted.dtype)[positions]
        )
    return np.column_stack(each)


def _is_whole(label: Any) -> bool:
    return isinstance(label, int | float | np.number | np.bool_) and float(label).is_integer()
