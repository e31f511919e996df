"""Parse a file's text cells as numbers, with either decimal mark, or as a model's labels."""

from __future__ import annotations

import unicodedata
from collections.abc import Container, Hashable, Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from numbers import Real

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapquad.batches import as_categories
from shapquad.data.cells import is_missing
from shapquad.data.columns import normalised

# How spreadsheets, R, SAS, databases and pandas write a missing value, in lower case.
MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "#na", "#nv", "<na>", "nan", "-nan", "null", "none", "\\n", ".", "?"}
)
_OTHER = {".": ",", ",": "."}
_SPACES = " '\u00a0\u202f\u2019"  # between thousands
# 1.234 and 1,234 are each a fraction in one locale and a thousand in another.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_WHOLE = r"^-?\d{1,18}$"  # fits in 64 bits
# What a missing value becomes when labels are turned into text before training.
_MISSING_AS_TEXT = ("", "nan", "None", "NA", "NaN", "<NA>")
_USUAL_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_LABELS_TO_REMEMBER = 2**16  # so that a column of ids does not fill the memory


class CellError(ValueError):
    """A cell cannot be read. The message follows "row 5, column 'Age' holds 'x', ".

    Attributes:
        is_text_if: The condition under which the message should advise --text, or None.
    """

    def __init__(self, row: int, message: str, is_text_if: str | None = None) -> None:
        super().__init__(message)
        self.row, self.is_text_if = row, is_text_if


def _pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER[mark]}{_SPACES}]\d{{3}})+)"
    return rf"^[+-]?(({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"


def _tidied(cells: pa.Array) -> pa.Array:
    """In lower case and without padding, with 1 and 0 for flags and nulls for missing values."""
    cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\u2212", "-")
    for flag, number in (("true", "1"), ("false", "0")):
        cells = pc.if_else(pc.equal(cells, flag), number, cells)
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells)


def are_numbers(cells: list[str]) -> list[bool | None]:
    """Whether each cell is a number, with either decimal mark. None for a missing value."""
    either = "|".join(map(_pattern, ".,"))
    return pc.match_substring_regex(_tidied(pa.array(cells, pa.string())), either).to_pylist()


def _first(flags: pa.Array) -> int | None:
    position = pc.index(flags, True).as_py()
    return None if position < 0 else position


class NumberParser:
    """Parses one file's numbers.

    Attributes:
        mark: The decimal mark, once the user or the cells have told it.
    """

    def __init__(self, mark: str | None, delimiter: str) -> None:
        self.mark = mark
        self._has_comma_delimiter = delimiter == ","

    def learn(self, columns: Iterable[pa.Array]) -> None:
        """Take the mark from the first cell that is a number with only one of them."""
        for cells in columns if self.mark is None else ():
            marked = _tidied(cells.filter(pc.match_substring_regex(cells, "[.,]")))
            with_point, with_comma = (pc.match_substring_regex(marked, _pattern(m)) for m in ".,")
            if (row := _first(pc.xor(with_point, with_comma))) is not None:
                self.mark = "." if with_point[row].as_py() else ","
                return

    def __call__(self, cells: pa.Array) -> pa.Array | None:
        """Integers if all are written so, else floats. None if there is only text."""
        numbers = None
        if self.mark != "," and (self.mark or self._has_comma_delimiter):
            with suppress(pa.ArrowInvalid):  # clean cells need no more
                numbers = cells.cast(pa.float64())
        if numbers is None:
            cells = self._with_points(_tidied(cells))
            if cells is None:
                return None
            numbers = cells.cast(pa.float64())
        # As in pandas, for the steps of a pipeline that tell 1 from 1.0.
        if not numbers.null_count and all(map(_are_whole, (cells[:1], cells))):
            return cells.cast(pa.int64())
        return numbers

    def _with_points(self, cells: pa.Array) -> pa.Array | None:
        mark = self.mark or "."
        if self.mark is None:
            is_unclear = pc.match_substring_regex(cells, _AMBIGUOUS)
            if self._has_comma_delimiter:
                is_unclear = pc.and_(is_unclear, pc.match_substring(cells, ","))
            if (row := _first(is_unclear)) is not None:
                raise CellError(
                    row, "which may be a fraction or thousands. Give --decimal . or --decimal ,"
                )
        is_number = pc.match_substring_regex(cells, _pattern(mark))
        if (row := _first(pc.invert(is_number))) is not None:
            if pc.match_substring_regex(cells[row], _pattern(_OTHER[mark])).as_py():
                raise CellError(row, f"but the file's decimal mark is {mark!r}. Use one only.")
            if _first(is_number) is None:
                return None
            raise CellError(row, "which is no number.", "the model was fitted with text there")
        cells = pc.replace_substring_regex(cells, f"[{_OTHER[mark]}{_SPACES}]", "")
        return pc.replace_substring(cells, ",", ".")


def _are_whole(cells: pa.Array) -> bool:
    return pc.all(pc.match_substring_regex(cells, _WHOLE)).as_py()


class LabelParser:
    """Parses one column's labels. `known` is an entry of `InputSchema.labels`."""

    def __init__(self, known: Container[Hashable], numbers: NumberParser) -> None:
        self._numbers, self._is_hashed = numbers, not isinstance(known, Iterable)
        given = known if isinstance(known, Iterable) else ()
        listed = [k.item() if isinstance(k, np.generic) else k for k in given if not is_missing(k)]
        self.are_numbers = bool(listed) and all(isinstance(label, Real) for label in listed)
        self._type = pa.array(listed[:1]).type if listed else pa.string()
        self._by_text = {str(label): label for label in listed}
        self._by_canonical = {_canonical(text): text for text in self._by_text}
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
            # A model with hashed labels takes no missing values, so it was trained on such text.
            known = [marker for marker in _MISSING_AS_TEXT if marker in self._known]
            return known[0] if len(known) == 1 else text or None
        if (similar := self._similar(text)) is not None:
            raise ValueError(
                f"which the model does not know, though it knows {similar!r}. Correct the file."
            )
        return text

    def _similar(self, text: str) -> str | None:
        """A known label that a spreadsheet or a typist may have turned into `text`."""
        canonical = _canonical(text)
        if not self._is_hashed:
            return self._by_canonical.get(canonical)
        guesses = [text.rstrip("."), text.lower(), text.upper(), text.title()]
        if (
            isinstance(canonical, Decimal)
            and abs(canonical) < 10**18
            and canonical == int(canonical)
        ):
            guesses += [
                f"{int(canonical)}.0",
                *(f"{int(canonical):0{width}}" for width in range(10)),
            ]
        return next((guess for guess in guesses if guess in self._known), None)


def as_text(cells: pa.Array) -> pa.Array:
    """A column that the model knows no labels for, with nulls for the usual missing markers."""
    return pc.if_else(pc.is_in(cells, pa.array(_USUAL_MISSING)), None, cells)


def _canonical(text: str) -> Hashable:
    """The same for 7, 007 and 7,0, and for Rent, RENT and rent."""
    text = normalised(text)
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text, text.replace(",", ".")))
    except InvalidOperation:
        return text.rstrip(".")
    return number if number.is_finite() and "_" not in text else text
