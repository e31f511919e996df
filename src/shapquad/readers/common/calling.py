"""Reads a model that has no reader as a column of its own predictions.

That column is made from all the inputs, and the form is the identity. The game for columns of
several players then calls the model on hybrid rows.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table, as_table
from shapquad.data.columns import NamesInDoubtfulOrder
from shapquad.data.convert import as_dense
from shapquad.errors import UnsupportedModelError
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import Derivation, InputSchema
from shapquad.readers.ancestry import BOOSTERS, classes_from, library_of
from shapquad.readers.common.containers import as_input
from shapquad.readers.common.examples import current_examples
from shapquad.readers.common.feeding import Feed, feeds
from shapquad.readers.common.refusals import not_fitted
from shapquad.readers.common.scores import Scorer, scorer_of

# These give the caller's rows to their members as they are, and match no columns by position.
_HANDING_ROWS_ON = {"Composite", "BaseSearchCV", "FrozenEstimator", "CalibratedClassifierCV"}
# As a share of the largest output, how far a float32 network's sums may move with the batch size.
_BATCH_ROUNDING = 1e-4

# The model that is being read, and its example rows unless it hands those on to its members.
_parent: ContextVar[tuple[Any, Any] | None] = ContextVar("parent", default=None)
_locks: WeakValueDictionary[int, Any] = WeakValueDictionary()
_locks_lock = threading.Lock()


def read_or_call(model: Any, read: Callable[[], Reading], method: str | None = None) -> Reading:
    """`read()` or, if that is refused and calls are allowed, a reading that calls the model.

    If a member cannot be called, its refusal goes on to its parent, which is then called whole.

    Args:
        method: The method whose result is wanted. By default, the model's scores.
    """
    given, parent = current_examples(), _parent.get()
    if not given.may_call or (parent is not None and parent[0] is model):
        return read()
    rows = None if parent is not None and parent[1] is given.rows else given.rows
    hands_on = rows is not None and _HANDING_ROWS_ON & {*classes_from(model, "sklearn", "shapquad")}
    token = _parent.set((model, None if hands_on else given.rows))
    try:
        return read()
    except UnsupportedModelError as error:
        if error.before_calling_advice is None or (scorer := scorer_of(model, method)) is None:
            raise
        refusal = error
    finally:
        _parent.reset(token)
    failure = None
    for feed in feeds(scorer.owner, rows, given.names is not None):
        try:
            with _lock_of(scorer.function), np.errstate(all="ignore"):
                returned = scorer.function(feed(feed.probe))
        except Exception as error:
            if any(c.__name__ == "NotFittedError" for c in type(error).__mro__):
                raise not_fitted(scorer.owner) from error
            failure = failure or (error if feed.is_example else None)
            continue
        try:
            return _reading(scorer, feed, returned)
        except Exception:
            if feed.is_example:  # rows that were made up prove nothing against a model
                raise
    if failure is None:
        raise refusal
    raise UnsupportedModelError(
        f"Cannot read this model, and {scorer.name} fails on the background rows: "
        f"{type(failure).__name__}: {str(failure).strip().rstrip('.')}. If it takes rows in "
        f"another form, pass a function that converts them and calls it."
    ) from failure


def _reading(scorer: Scorer, feed: Feed, returned: Any) -> Reading:
    """The reading of a function that has `returned` this for the probe."""
    sample = _checked_outputs(returned, feed.probe.n_rows, scorer.name)
    if scorer.may_give_labels and np.asarray(returned).dtype.kind in "biu":
        raise UnsupportedModelError(
            f"{scorer.name} returns whole numbers, which may be labels. If they are amounts, pass "
            f"a function that returns them, such as lambda rows: model.predict(rows)."
        )
    outputs, is_mirrored = scorer.describe(sample)
    is_booster = library_of(scorer.owner) in BOOSTERS
    if scorer.method != "decision_function" and (is_booster or outputs.is_classifier):
        outputs = replace(outputs, takes_offset=False)
    call = _Call(scorer.function, scorer.name, feed, sample, is_mirrored)
    call.require_independent_rows()
    with suppress(Exception), _lock_of(scorer.function):  # it may hold a lock or a connection
        twin = replace(call, function=copy.deepcopy(scorer.function))
        twin.require_unchanged()
        call = twin
    width, count = 1 if is_mirrored else sample[0].size, feed.probe.n_columns
    has_axis = width > 1 or (sample.ndim == 2 and outputs.names is None)
    inputs = InputSchema(
        count=count,
        encode=call,
        sources=np.full(width, count),
        names=NamesInDoubtfulOrder(feed.names or ()) if call.goes_by_position() else feed.names,
        spell_name=feed.spell_name,
        combinations=(Derivation(tuple(range(count)), scorer.name, is_certain=True),),
    )
    return Reading(
        form=LinearModel(np.eye(width) if has_axis else np.ones(1)),
        inputs=inputs,
        outputs=outputs,
        own_output=_OwnOutput(call, has_axis),
        precision=np.float32,  # it may compute in that type, whichever one it returns
        calls_model=True,
    )


@dataclass(frozen=True, eq=False)
class _Call:
    """The encoder, whose columns are the function's outputs.

    Attributes:
        sample: What the function returned for the probe.
        is_mirrored: Whether the first of its two outputs is dropped, as 1 minus the second.
    """

    function: Callable[[Any], Any]
    name: str
    feed: Feed
    sample: Floats
    is_mirrored: bool

    fingerprinted = ("function",)  # the rest depends on the example rows

    def __call__(self, table: Table) -> Floats:
        outputs = self._outputs(table) if table.n_rows else np.empty((0, self.sample[0].size))
        return np.ascontiguousarray(outputs[:, 1:]) if self.is_mirrored else outputs

    def _outputs(self, table: Table) -> Floats:
        rows, width = self.feed(table), self.sample[0].size
        with _lock_of(self.function):  # it may reuse the array that it returns, so that is copied
            outputs = _checked_outputs(self.function(rows), table.n_rows, self.name, width)
        return outputs.reshape(table.n_rows, width)

    def _repeats(self, rows: slice) -> bool:
        """Whether these rows of the probe get the outputs that they first got."""
        expected = self.sample.reshape(len(self.sample), -1)
        gaps = abs(self._outputs(self.feed.probe.rows(rows)) - expected[rows])
        return bool((gaps <= _BATCH_ROUNDING * abs(expected).max()).all())

    def goes_by_position(self) -> bool:
        """Whether the background's names hide that the function depends on the columns' order."""
        probe, names = self.feed.probe, self.feed.names
        if names is None or self.feed.knows_order:
            return False

        def repeats_for(table: Table, names: tuple[str, ...]) -> bool:
            feed = Feed(as_table(as_input(table, names)), names)
            with suppress(Exception), np.errstate(all="ignore"):
                return replace(self, feed=feed)._repeats(slice(None))
            return False

        others = tuple(f"column_{at}" for at in range(len(names)))
        moved = probe.select(np.roll(np.arange(len(names)), 1))
        return repeats_for(probe, others) and not repeats_for(moved, others)

    def require_independent_rows(self) -> None:
        half = len(self.sample) // 2
        parts = [slice(half), slice(half, None)] if half else [slice(None)]
        if not all(map(self._repeats, parts)):
            raise UnsupportedModelError(
                f"What {self.name} returns for a row depends on the other rows in the batch, or "
                f"on chance, so a row has no output of its own. Learn means, ranks and the like "
                f"beforehand, and switch off dropout and other noise."
            )

    def require_unchanged(self) -> None:
        if not self._repeats(slice(None)):
            raise ValueError(
                f"{self.name} no longer returns what it did when this explainer was built, as "
                f"after a new fit of a model that could not be copied. Build a new explainer."
            )


@dataclass(frozen=True, eq=False)
class _OwnOutput:
    """`own_output`, which refuses a model that has changed, since outputs are cached."""

    call: _Call
    has_axis: bool

    def __call__(self, table: Table) -> Floats:
        self.call.require_unchanged()
        return self.call(table) if self.has_axis else self.call(table)[:, 0]


def _checked_outputs(returned: Any, n_rows: int, name: str, width: int | None = None) -> Floats:
    """A new (n_rows,) or (n_rows, k) array of finite numbers, or an error that names the fault."""
    if isinstance(returned, list) and returned and np.ndim(returned[0]) == 2:
        returned = np.column_stack(returned)  # the probabilities of several targets
    array = np.asarray(as_dense(returned))
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must return numbers, such as probabilities, but it returned "
            f"{array.ravel()[:1].tolist()}. Class labels cannot be explained."
        )
    if n_rows == 1 and array.ndim < 2 and array.size == (width or 1):  # it was squeezed
        array = array.reshape((1, -1) if array.size > 1 else 1)
    is_shaped = array.ndim in (1, 2) and len(array) == n_rows and array.size > 0
    if not is_shaped or width not in (None, array[0].size):
        raise ValueError(
            f"{name} must return shape (n,) or (n, k), with the same k each time, but for n = "
            f"{n_rows} it returned {array.shape}."
        )
    if not np.isfinite(array).all():
        raise ValueError(
            f"{name} returned NaN or infinity for a row, so there is nothing to share among the "
            f"features. Look for missing values, or values outside the range that it takes."
        )
    return array.astype(np.float64)


def _lock_of(function: Any) -> Any:
    """One lock for each model in this process, however many explainers call it."""
    model = getattr(function, "__self__", function)
    with _locks_lock:
        return _locks.setdefault(id(model), threading.RLock())
