"""The progress bar of one call."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# Work that ends sooner than this needs no bar, and never pays for importing tqdm.
_SECONDS_BEFORE_BAR = 1.0
# Set by a caller that has one bar for many calls. A call then opens no bar, and tells this function
# the title and the count that its bar would show.
listener = ContextVar[Callable[[str, int], None] | None]("listener", default=None)


class Progress:
    """Counts rows. If `is_shown` is None, a bar appears on long work in a terminal or notebook."""

    def __init__(self, n_rows: int, is_shown: bool | None, title: str = "") -> None:
        self._title, self._listener = title, listener.get() if is_shown else None
        self._n_rows, self._is_shown, self._n_done = n_rows, is_shown, 0.0
        self._show_at = time.monotonic() + (0.0 if is_shown else _SECONDS_BEFORE_BAR)
        self._lock = threading.Lock()
        self._bar: Any = None

    def add(self, n_rows: float) -> None:
        """Count work that is worth so many whole rows as done."""
        if self._is_shown is False:
            return
        with self._lock:
            self._n_done += n_rows
            if self._listener is not None:
                self._listener(self._title, min(round(self._n_done), self._n_rows))
            elif self._bar is None and time.monotonic() >= self._show_at:
                self._open()
            if self._bar is not None:
                self._bar.update(min(round(self._n_done), self._n_rows) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _open(self) -> None:
        in_terminal = sys.stderr is not None and sys.stderr.isatty()
        if self._is_shown or in_terminal or "ipykernel" in sys.modules:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._n_rows, desc=self._title, unit=" rows")
        else:
            self._is_shown = False
