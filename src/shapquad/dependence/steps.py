"""Where, along one numeric input, the trees of a model change their output."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats
from shapquad.core.probing import encode_hybrids
from shapquad.data.convert import as_dense, is_sparse
from shapquad.dependence.means import Means
from shapquad.dependence.points import table_of_points
from shapquad.models.encoders import ColumnEncoder, describe
from shapquad.models.trees import LEAF

_HUGE = 1e30  # a threshold beyond this only sets the missing values apart
# Behind a pipeline, each round cuts the gaps that hide a step into so many pieces. That places a
# step within a millionth of the distance between two of the background's values.
_PIECES, _ROUNDS = 16, 5


def is_split_by_category(means: Means, source: int) -> bool:
    """Whether the trees take this input's numbers as the codes of categories."""
    sources = means.model.reading.inputs.sources
    for part in means.parts or ():
        trees: Any = part.form
        nodes = trees.categories.nodes[trees.left[trees.categories.nodes] != LEAF]
        if source in sources[part.columns[trees.feature[nodes]]]:
            return True
    return False


def step_starts(means: Means, source: int, seen: NDArray[Any]) -> NDArray[Any] | None:
    """The first value of every step and the ends of `seen`, which are distinct and ascending.

    None if the output is no step function of this input alone, or if its steps are categories.
    """
    is_own = None if means.parts is None else means.columns_of(np.array([source]))
    if is_own is None or (thresholds := _thresholds(means, np.flatnonzero(is_own))) is None:
        return None
    encoder = describe(means.model.reading.inputs.encode)
    if is_own[encoder.count_direct_columns() :].any():
        return _search(means, source, seen, thresholds)
    cuts = np.concatenate([np.zeros(0), *thresholds.values()])
    if isinstance(encoder, ColumnEncoder):
        if encoder.truncates is not None and encoder.truncates[is_own].any():
            return _search(means, source, seen, thresholds)
        # A number that counts as missing is a step of its own, one float wide.
        is_zero_apart = encoder.zero_bands is not None or is_sparse(means.rows.native)
        special = [encoder.marker] + [0.0] * is_zero_apart
        cuts = np.concatenate(
            [cuts, *([x, np.nextafter(x, -np.inf)] for x in special if x in seen)]
        )
    assert means.model.background is not None
    is_narrow = np.float32 in (seen.dtype, means.model.background.rows.dtype)
    below, above = _neighbours(cuts, np.float32 if is_narrow else np.float64, seen.dtype)
    return np.unique(np.concatenate([seen[[0, -1]], above, np.sort(below)[:1].clip(max=seen[0])]))


def _thresholds(means: Means, columns: NDArray[Any]) -> dict[int, Floats] | None:
    """Each column's thresholds in ascending order, or None if one is split by category."""
    found = {int(column): [np.zeros(0)] for column in columns}
    for part in means.parts or ():
        trees: Any = part.form
        for place in np.flatnonzero(np.isin(part.columns, columns)):
            is_own = (trees.feature == place) & (trees.left != LEAF)
            if is_own[trees.categories.nodes].any():
                return None
            cuts = trees.threshold[is_own]
            found[int(part.columns[place])].append(cuts[abs(cuts) < _HUGE])
    return {column: np.unique(np.concatenate(cuts)) for column, cuts in found.items()}


def _neighbours(cuts: Floats, compared_as: Any, dtype: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each threshold, the last number that goes left and the first that goes right."""
    below = cuts.astype(compared_as)
    below = np.where(below > cuts, np.nextafter(below, -np.inf), below)
    above = np.nextafter(below, np.inf)
    if dtype.kind == "f":
        return below, above
    fits = abs(cuts) < 2.0**62
    return np.floor(below[fits]).astype(np.int64), np.ceil(above[fits]).astype(np.int64)


def _search(
    means: Means, source: int, seen: NDArray[Any], thresholds: dict[int, Floats]
) -> NDArray[Any]:
    """Narrow down the places between the background's values at which a condition flips."""
    encode = means.model.reading.inputs.encode

    def changes(values: NDArray[Any]) -> Any:
        """Whether each value and the next one differ in any condition."""
        places = []
        for batch in np.array_split(values, -(-len(values) // means.rows_per_step)):
            columns = encode_hybrids(encode, table_of_points(means.rows, {source: batch}))
            own = as_dense(columns[:, list(thresholds)]).T
            found = map(np.searchsorted, thresholds.values(), own)
            places.append(np.where(np.isnan(own), -1, list(found)))
        return np.diff(np.hstack(places), axis=1).any(axis=0)

    # Whole numbers may be codes, between which the user's steps need not make any sense.
    values, differs, is_whole = seen, changes(seen), (seen == seen.round()).all()
    for _ in range(_ROUNDS):
        lows, highs = values[:-1][differs], values[1:][differs]
        finer = np.linspace(lows, highs, _PIECES + 1)
        finer = (finer.round() if is_whole else finer).astype(seen.dtype)
        finer = np.unique(np.concatenate([seen[[0, -1]], lows, highs, finer.ravel()]))
        try:
            values, differs = finer, changes(finer)
        except Exception:  # the steps take only the values that they were fitted on
            break
    return np.unique(np.concatenate([seen[[0, -1]], values[1:][differs]]))
