"""Reads an ONNX graph of three parts: steps that make columns, one sum, and a link."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.errors import AdditivityError
from shapquad.models.heads import Chain
from shapquad.models.links import Exp, Identity, Link, OneVersusRest, Sigmoid, Softmax
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import DECISION_FUNCTION, PROBABILITIES, OutputSchema
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.common.combining import add_readings
from shapquad.readers.common.generalised import with_exact_mean
from shapquad.readers.common.refusals import check, faults_reported, no_reader
from shapquad.readers.onnx.columns import read_inputs
from shapquad.readers.onnx.graph import (
    FLOAT_TYPES,
    Graph,
    attributes,
    classes_of,
    has_runtime,
    refusal,
)
from shapquad.readers.onnx.running import Runner
from shapquad.readers.onnx.trees import read_trees

_TREES = ("TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble")
_LINES = ("LinearRegressor", "LinearClassifier", "MatMul")
_PASSING_ON = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "ZipMap")
_AFFINE = ("Add", "Sub", "Mul", "Div")
# TreeEnsemble numbers them in this order, and we name each as the operator that does the same.
_TRANSFORMS = {
    b"NONE": "",
    b"SOFTMAX": "Softmax",
    b"LOGISTIC": "Sigmoid",
    b"SOFTMAX_ZERO": "SOFTMAX_ZERO",
    b"PROBIT": "PROBIT",
}
_LINKS: dict[str, Link] = {
    "": Identity(),
    "Sigmoid": Sigmoid(),
    "Softmax": Softmax(),
    "Exp": Exp(),
    "Softmax L1": Softmax(),
    "Sigmoid L1": OneVersusRest(),
}
# How the converters spell other links. Their names do not prove it, so ONNX Runtime must confirm.
_LIKELY_LINKS: dict[str, Link] = {
    "ArrayFeatureExtractor": Identity(),
    "Softmax Abs ReduceSum Div": Softmax(),
    "Sigmoid Sub Concat": Sigmoid(),
    "Sigmoid ReduceSum Div": OneVersusRest(),
    "Sigmoid Abs ReduceSum Div": OneVersusRest(),
}
_LINK_ROUNDING = 1e-4  # ONNX Runtime approximates exp in float32
_NO_COVERS = "ONNX does not record how many training rows took each branch of a tree"


def read(model: Any) -> Reading:
    if type(model).__name__ != "ModelProto":
        raise no_reader(model)
    with faults_reported("This ONNX model", "onnx", ""):
        return _read(Graph(model))


def _read(graph: Graph) -> Reading:
    nodes = graph.nodes_before(graph.output)
    sums = [node for node in nodes if node.op_type in _TREES + _LINES]
    if len(sums) != 1:
        names = ", ".join(dict.fromkeys(n.op_type for n in nodes if n.op_type not in _PASSING_ON))
        raise refusal(f"its operators ({names}) are not one tree ensemble or one linear model")
    (core,) = sums
    given, before = attributes(core), graph.nodes_before(core.input[0])
    made = {name for node in [*before, core] for name in node.output}
    after = [n for n in nodes if n.output[0] not in made and n.op_type != "Constant"]
    classes = next(filter(None, map(classes_of, [core, *after])), None)
    reading = _read_sum(graph, core, given, classes)

    transform = given.get("post_transform", b"NONE")
    steps = _TRANSFORMS[list(_TRANSFORMS)[transform] if isinstance(transform, int) else transform]
    raw, raw_nodes = core.output[-1], [*before, _without_transform(core) if steps else core]
    varying = {raw}
    for node in after:
        if not varying.issuperset(set(node.input) - graph.constants.keys()):
            raise refusal(f"its operator {node.op_type} reads more than the model's scores")
        varying.update(node.output)
        if node.op_type in _AFFINE and not steps and (moved := _affine(graph, node, reading)):
            reading, raw = moved, node.output[0]
            raw_nodes = graph.nodes_before(raw)
        elif not _passes_on(node):
            is_by_sum = node.op_type == "Normalizer" and attributes(node).get("norm") == b"L1"
            steps = f"{steps} {'L1' if is_by_sum else node.op_type}".strip()
    link = (_LINKS | _LIKELY_LINKS if has_runtime() else _LINKS).get(steps)
    if link is None:
        raise refusal(f"shapquad does not read the operators after its sum ({steps})")

    form, is_classifier = reading.form, classes is not None or link not in (Identity(), Exp())
    if is_classifier and isinstance(form, LinearModel) and _is_mirrored(form):
        reading = add_readings([reading], [np.array([[0.0], [1.0]])], has_output_axis=False)
    n_outputs = reading.form.n_outputs
    if n_outputs == 1 and isinstance(link, Softmax | OneVersusRest):  # of the scores -s and s
        link = Sigmoid(2.0 if isinstance(link, Softmax) else 1.0)
    own_output = None
    if has_runtime():
        whole = Runner(graph, graph.output) if steps else None
        own_output = _OwnOutput(Runner(graph, raw, raw_nodes), whole, link, n_outputs)
    reading = replace(
        reading,
        outputs=_outputs(reading, link, classes),
        own_output=own_output,
        precision=np.float32,
        needs_background=_NO_COVERS if core.op_type in _TREES else None,
    )
    return with_exact_mean(reading)


def _read_sum(
    graph: Graph, core: Any, given: dict[str, Any], classes: tuple[Any, ...] | None
) -> Reading:
    if core.op_type in _TREES:
        is_classifier = core.op_type == "TreeEnsembleClassifier"
        n_targets = len(classes or ()) if is_classifier else given["n_targets"]
        trees, columns, codes = read_trees(given, n_targets, is_classifier and n_targets == 2)
        inputs = read_inputs(graph, core.input[0], columns, takes_nan=True)
        encode = Chain(inputs.encode, codes) if codes else inputs.encode
        return Reading(form=trees, inputs=replace(inputs, encode=encode))
    if core.op_type != "MatMul":
        intercept = np.array(given.get("intercepts", np.zeros(given.get("targets", 1))))
        weights = np.reshape(given["coefficients"], (len(intercept), -1)).T
    elif core.input[1] in graph.constants:
        weights, intercept = graph.constants[core.input[1]], np.zeros(1)
        weights = weights.reshape(len(weights), -1)
    else:
        raise refusal("its operator MatMul does not multiply by constant weights")
    line = LinearModel(weights[:, 0] if weights.shape[1] == 1 else weights, intercept)
    inputs = read_inputs(graph, core.input[0], np.arange(line.n_features), takes_nan=False)
    return Reading(form=line, inputs=inputs)


def _without_transform(core: Any) -> Any:
    plain = copy.deepcopy(core)
    plain.attribute.remove(next(own for own in plain.attribute if own.name == "post_transform"))
    return plain


def _passes_on(node: Any) -> bool:
    is_rounding = node.op_type == "Cast" and attributes(node)["to"] not in FLOAT_TYPES
    return node.op_type in _PASSING_ON and not is_rounding


def _affine(graph: Graph, node: Any, reading: Reading) -> Reading | None:
    """The reading after a node, if that shifts or scales its outputs by constants."""
    first, second = (graph.constants.get(name) for name in node.input)
    is_swapped = second is None and node.op_type in ("Add", "Mul")
    constant, form = first if is_swapped else second, reading.form
    if constant is None or constant.size not in (1, form.n_outputs):
        return None
    own = np.full(form.n_outputs, constant.ravel(), np.float64)
    factor = {"Mul": own, "Div": 1 / own}.get(node.op_type, 1.0) * np.eye(form.n_outputs)
    shift = {"Add": own, "Sub": -own}.get(node.op_type, 0.0)
    return add_readings([reading], [factor], shift, has_output_axis=form.has_output_axis)


def _is_mirrored(line: LinearModel) -> bool:
    """Whether two classes have the scores -s and s."""
    return line.n_outputs == 2 and not (line.weights.sum(axis=1).any() or line.intercept.sum())


def _outputs(reading: Reading, link: Link, classes: tuple[Any, ...] | None) -> OutputSchema:
    form = reading.form
    if isinstance(link, Exp):
        return OutputSchema.of_log_mean(None)
    if link != Identity():
        scale = "log-odds" if link == Sigmoid() else "class score"
        outputs = OutputSchema.of_classifier(scale, link)
    elif classes is None:
        return OutputSchema()
    elif isinstance(form, TreeEnsemble) and form.value.min() >= 0:  # ONNX's own rule
        outputs = PROBABILITIES
    else:
        outputs = DECISION_FUNCTION
    check(classes is None or len(classes) == max(2, form.n_outputs), "its classes lack scores")
    return outputs.with_classes(classes, form.n_outputs)


@dataclass(frozen=True, eq=False)
class _OwnOutput:
    """ONNX Runtime's sum, once the link is seen to turn that into the whole model's output."""

    raw: Runner
    whole: Runner | None
    link: Link
    n_outputs: int

    def __call__(self, table: Table) -> Floats:
        raw = self.raw(table)[:, -self.n_outputs :]
        if self.whole is not None:
            output = self.whole(table)[:, -self.n_outputs :]
            if not np.allclose(self.link(raw), output, rtol=_LINK_ROUNDING, atol=_LINK_ROUNDING):
                raise AdditivityError(
                    f"The ONNX model's output is not what the link {self.link} makes of its sum. "
                    f"Explain a function that runs it, with sq.explain(function, X, background)."
                )
        return raw
