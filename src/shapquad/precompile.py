"""Compiles ahead, as for a container image: `python -m shapquad.precompile`.

A loop is compiled for the types of its arguments, whatever the model. So this makes each kind of
request once, of a small model that needs no other library.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from tqdm import tqdm

from shapquad.arrays import Floats
from shapquad.compat.tree_explainer import TreeExplainer
from shapquad.data import Table
from shapquad.explainer import Explainer
from shapquad.models.form import Form
from shapquad.models.links import Sigmoid, Softmax
from shapquad.models.products import (
    KERNEL_NAMES,
    LinearModel,
    LogLinearModel,
    ProductModel,
    ProjectionModel,
)
from shapquad.models.reading import Reading
from shapquad.models.schemas import Derivation, InputSchema
from shapquad.models.trees import LEAF, TreeEnsemble

_NARROW, _WIDE = 5, 40  # columns: few enough to be enumerated, and too many
# One row is swept, a few are walked in narrow blocks and more in wide ones, and many take tables.
_ROW_COUNTS = 1, 8, 50, 20_000


def _rows(n_rows: int, n_columns: int) -> Floats:
    return np.random.default_rng(n_rows).random((n_rows, n_columns))


def _trees(n_columns: int, has_categories: bool = False, n_classes: int = 1) -> TreeEnsemble:
    """Fifty full trees of depth 4. With several classes, their leaves hold shares of them."""
    rng, node = np.random.default_rng(0), np.tile(np.arange(31), 50)
    shares = rng.dirichlet(np.ones(n_classes + (n_classes == 1)), len(node))
    return TreeEnsemble(
        left=np.where(node < 15, 2 * node + 1, LEAF),
        right=2 * node + 2,
        feature=rng.integers(n_columns, size=len(node)),
        threshold=rng.random(len(node)),
        value=shares if n_classes > 1 else shares[:, 0] - 0.5,
        cover=np.ones(len(node)),
        tree_sizes=[31] * 50,
        categories={0: [0]} if has_categories else None,
    )


def _classifier(form: Form) -> Reading:
    inputs = InputSchema.of_plain_numbers(form)
    return Reading(form=form, inputs=inputs, link=Sigmoid(), is_classifier=True, classes=(0, 1))


def _behind_a_product(form: Form) -> Reading:
    """The form's last column is the product of the first two inputs."""
    inputs = np.arange(form.n_features - 1)

    def encode(table: Table) -> Floats:
        numbers = table.numbers(inputs, np.float64)
        return np.column_stack([numbers, numbers[:, 0] * numbers[:, 1]])

    sources, product = np.arange(form.n_features), Derivation((0, 1), "product", True)
    schema = InputSchema(count=len(inputs), encode=encode, sources=sources, combinations=(product,))
    return Reading(form=form, inputs=schema, link=Sigmoid())


def _ask(model: Any, rows: Any, background: Any = None, **options: Any) -> Explainer:
    explainer = Explainer(model, background, progress=False, **options)
    explainer(rows)
    explainer.interactions(rows)
    explainer.predict(rows)
    return explainer


def _raw_trees() -> None:
    for trees in (_trees(_NARROW), _trees(_NARROW, has_categories=True)):
        for n_rows in _ROW_COUNTS:
            rows = _rows(n_rows, _NARROW)
            _ask(trees, rows, dtype=np.float32)
            for background in (None, _rows(2, _NARROW), _rows(1000, _NARROW)):
                _ask(trees, rows, background).gradient(rows[:1])
    _ask(_trees(_NARROW, n_classes=2), _rows(1, _NARROW))
    Explainer(_trees(_NARROW), _rows(100, _NARROW)).partial_dependences()


def _kernels() -> None:
    centres, ones = _rows(30, _WIDE), np.ones(30)
    kernels: list[Any] = [*KERNEL_NAMES, np.add]
    models: list[Form] = [
        *(ProductModel(centres, ones, kernel) for kernel in kernels),
        ProductModel(centres / 10, ones, gamma=0.01),  # which takes the power series
        ProductModel(csr_array(centres * (centres > 0.9)), ones),
        LogLinearModel(LinearModel(centres[0] / 10)),
        ProjectionModel(centres, 0.0, ones),
        ProjectionModel(centres, 0.0, ones, polynomial=np.ones(3)),
    ]
    for model in models:
        for rows in (centres[:2], csr_array(centres[:2] * (centres[:2] > 0.9))):
            _ask(model, rows, rows).gradient(rows)
            if isinstance(model, ProductModel):
                _ask(model, rows).gradient(rows)


def _probabilities() -> None:
    for width in (_NARROW, _WIDE):
        rows, ones = _rows(2, width), np.ones(2)
        forms = _trees(width), _trees(width, True), LinearModel(rows[0])
        kernels = ProductModel(rows, ones), ProjectionModel(rows, 0.0, ones)
        for form in (*forms, *kernels):
            for n_others in (3, 300):
                background = _rows(n_others, width)
                _ask(_classifier(form), rows, background, output="response", relative_error=0.5)
        classes = _trees(width, n_classes=3)
        softmax = Reading(
            form=classes, inputs=InputSchema.of_plain_numbers(classes), link=Softmax()
        )
        _ask(softmax, rows, _rows(3, width), output="response", relative_error=0.5)
    for n_rows, n_others in ((2, 3), (50, 5000)):
        model, background = _classifier(_trees(_NARROW)), _rows(n_others, _NARROW)
        drop_in = TreeExplainer(model, background, model_output="probability")
        drop_in.shap_values(_rows(n_rows, _NARROW))


def _mixed_and_called() -> None:
    for width in (_NARROW, _WIDE):
        rows, background = _rows(2, width - 1), _rows(3, width - 1)
        for form in (_trees(width), _trees(width, True), LinearModel(np.ones(width))):
            for output in ("raw", "response"):
                _ask(_behind_a_product(form), rows, background, output=output, relative_error=0.5)
        for others in (background[:1], _rows(100, width - 1)):
            _ask(lambda X: np.sin(X.sum(axis=1)), rows, others, relative_error=0.5)


def main() -> None:
    steps: list[Callable[[], None]] = [_raw_trees, _kernels, _probabilities, _mixed_and_called]
    for step in tqdm(steps, "Compiling", disable=None):
        step()


if __name__ == "__main__":
    main()
