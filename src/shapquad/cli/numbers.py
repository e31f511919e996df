"""Read a file's text cells as numbers, whichever decimal mark it uses."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

# How spreadsheets, R, SAS, databases and pandas write a missing value, in lower case.
MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "#na", "#nv", "<na>", "nan", "-nan", "null", "none", "\\n", ".", "?"}
)
_OTHER = {".": ",", ",": "."}
_SPACES = " '\u00a0\u202f\u2019"  # between thousands
# 1.234 and 1,234 are each a fraction in one locale and a thousand in another.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_WHOLE = r"^-?\d{1,18}$"  # fits in 64 bits


class CellError(ValueError):
    """A cell cannot be read. The message follows "row 5, column 'Age' holds 'x', ".

    Attributes:
        is_text_if: When --text is the way out, if it ever is.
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


class Numbers:
    """One file's way of writing numbers.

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
