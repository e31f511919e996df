"""Which booster answers the guard: the caller's at first, and later one of our own."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from shapquad.models.reading import may_borrow

# Enough for a background, its hybrids and the first rows, so that most explainers load no booster.
# An explainer that is kept longer lets go of the caller's, which may be trained further, and which
# predicts with the caller's number of threads.
_CALLS_TO_BORROW = 3


class BorrowedBooster:
    """Gives the caller's booster while `may_borrow` allows it, and from then on a loaded one.

    Races between threads only change which one they get.
    """

    def __init__(self, booster: Any) -> None:
        """`booster` is None if the model came from a file or a pickle."""
        self._borrowed, self._own = booster, None
        self._process, self._n_calls = os.getpid(), 0

    def get(self, load: Callable[[], Any]) -> Any:
        borrowed, self._n_calls = self._borrowed, self._n_calls + 1
        is_forked = os.getpid() != self._process  # its thread pool has then not survived
        is_over = self._n_calls > _CALLS_TO_BORROW or is_forked or not may_borrow.get()
        if borrowed is not None and not is_over:
            return borrowed
        if self._own is None:
            self._own, self._borrowed = load(), None
        return self._own
