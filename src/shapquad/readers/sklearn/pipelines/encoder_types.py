"""Has scikit-learn's encoders refuse labels of another type than they were fitted on."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.data import ArrayTable, as_table
from shapquad.readers.label_types import require_same_kind

ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")


class CheckedTransform:
    """Takes the place of the `transform` of an encoder that is our own copy.

    The check sits at the encoder, since the steps before it may have changed the types.
    `names` are what messages call the encoder's columns.
    """

    def __init__(self, encoder: Any, names: list[Any]) -> None:
        self._encoder, self._names = encoder, names
        # Not `tolist`, which would turn dates into integers.
        self._known = [set(labels) for labels in encoder.categories_]

    def __call__(self, X: Any, **options: Any) -> Any:
        table = as_table(X)
        for column, known in enumerate(self._known[: table.n_columns]):
            named = ArrayTable(np.empty((0, 1)), (self._names[column],))
            require_same_kind(table.labels(column)[1], known, named, 0)
        return type(self._encoder).transform(self._encoder, X, **options)
