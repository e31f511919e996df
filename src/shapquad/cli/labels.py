"""Read a file's text cells as the labels that a model knows."""

from __future__ import annotations

import unicodedata
from collections.abc import Container, Hashable, Iterable
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from numbers import Real

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapquad.batches import as_categories
from shapquad.cli.header import plain
from shapquad.cli.numbers import MISSING, CellError, Numbers
from shapquad.data.cells import is_missing

# What a gap becomes when labels are turned into text before training.
_GAPS_AS_TEXT = ("", "nan", "None", "NA", "NaN", "<NA>")
_PLAIN_GAPS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_LABELS_TO_REMEMBER = 2**16


class Labels:
    """One column's labels. `known` is an entry of `Reading.labels`."""

    def __init__(self, known: Container[Hashable], numbers: Numbers) -> None:
        self._numbers, self._is_hashed = numbers, not isinstance(known, Iterable)
        given = known if isinstance(known, Iterable) else ()
        listed = [k.item() if isinstance(k, np.generic) else k for k in given if not is_missing(k)]
        self.are_numbers = bool(listed) and all(isinstance(label, Real) for label in listed)
        self._type = pa.array(listed[:1]).type if listed else pa.string()
        self._by_text = {str(label): label for label in listed}
        self._by_gist = {_gist(text): text for text in self._by_text}
        self._known = known if self._is_hashed else self._by_text
        self._read = lru_cache(_LABELS_TO_REMEMBER)(self._label)

    def __call__(self, cells: pa.Array) -> pa.Array:
        if self.are_numbers:
            return self._as_numbers(cells)
        encoded = cells.fill_null("").dictionary_encode()
        labels = []
        for cell in encoded.dictionary.to_pylist():
            try:
                labels.append(self._read(cell))
            except ValueError as error:
                row = pc.index(cells, cell).as_py()
                raise CellError(row, str(error), "it is a new label") from None
        return as_categories(pa.array(labels, self._type)).take(encoded.indices)

    def _as_numbers(self, cells: pa.Array) -> pa.Array:
        try:
            numbers = self._numbers(cells)
        except CellError as error:
            error.is_text_if = None  # the model would refuse text in this column
            raise
        if numbers is None:
            example = next(iter(self._by_text))
            row = pc.index(cells.is_valid(), True).as_py()
            raise CellError(row, f"but the model's labels there are numbers, such as {example}.")
        numbers = pc.if_else(pc.is_nan(numbers), None, numbers)
        are_whole = pc.all(pc.equal(pc.floor(numbers), numbers), min_count=0).as_py()
        if pa.types.is_integer(self._type) and are_whole:
            return numbers.cast(pa.int64())
        return numbers

    def _label(self, cell: str) -> Hashable:
        text = cell.strip()
        for spelling in (cell, text, unicodedata.normalize("NFKC", text)):
            if spelling in self._known:
                return self._by_text.get(spelling, spelling)
        if text.casefold() in MISSING:
            if not self._is_hashed:
                return None
            # Such a model takes no missing values, so it met them as one of these.
            gaps = [gap for gap in _GAPS_AS_TEXT if gap in self._known]
            return gaps[0] if len(gaps) == 1 else text or None
        if (similar := self._similar(text)) is not None:
            raise ValueError(
                f"which the model does not know, though it knows {similar!r}. Correct the file."
            )
        return text

    def _similar(self, text: str) -> str | None:
        """A known label that a spreadsheet or a typist may have turned into `text`."""
        gist = _gist(text)
        if not self._is_hashed:
            return self._by_gist.get(gist)
        guesses = [text.rstrip("."), text.lower(), text.upper(), text.title()]
        if isinstance(gist, Decimal) and abs(gist) < 10**18 and gist == int(gist):
            guesses += [f"{int(gist)}.0", *(f"{int(gist):0{width}}" for width in range(10))]
        return next((guess for guess in guesses if guess in self._known), None)


def as_text(cells: pa.Array) -> pa.Array:
    """A column of which the model tells nothing: as it is, but for the plainest gaps."""
    return pc.if_else(pc.is_in(cells, pa.array(_PLAIN_GAPS)), None, cells)


def _gist(text: str) -> Hashable:
    """The same for 7, 007 and 7,0, and for Rent, RENT and rent."""
    text = plain(text)
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text, text.replace(",", ".")))
    except InvalidOperation:
        return text.rstrip(".")
    return number if number.is_finite() and "_" not in text else text
