"""Turn what a caller writes between brackets into positions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral, Number
from typing import Any, TypeAlias

import numpy as np

from shapquad.arrays import Ints
from shapquad.errors import listing

Positions: TypeAlias = "slice | Ints"
ALL = slice(None)


class Position(int):
    """A position that is never taken for a name, even where the names are integers."""


def by_position(key: Any, size: int, what: str) -> Positions:
    """An integer, slice, mask or list of integers, as a slice or an array of positions."""
    if isinstance(key, slice):
        if not all(end is None or _is_integer(end) for end in (key.start, key.stop, key.step)):
            raise TypeError(f"A slice of {what}s goes by position, not {key}. List the {what}s.")
        return key
    chosen = np.asarray(key)
    if chosen.dtype == bool and chosen.ndim == 1:
        if len(chosen) != size:
            raise ValueError(f"The mask has {len(chosen)} entries, but there are {size} {what}s.")
        return np.flatnonzero(chosen)
    if chosen.ndim > 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError(
            f"Choose {what}s by position: an integer, slice, list of integers or mask without "
            f"gaps, not {key!r:.80}."
        )
    outside = chosen[(chosen < -size) | (chosen >= size)] if chosen.size else chosen
    if outside.size:
        raise PositionError(f"There is no {what} at position {outside[0]}: there are {size}.")
    return np.atleast_1d(chosen).astype(np.intp) % max(size, 1)


def rows_by_position(key: Any, size: int, row_index: Any) -> Positions:
    """As `by_position`, but the index of a pandas mask must be `row_index`, if there is one.

    A gap in a pandas or polars mask leaves the row out, as it does in those libraries.
    """
    if str(getattr(key, "dtype", "")).lower().startswith("bool"):
        fill = getattr(key, "fillna", None) or getattr(key, "fill_null", None)
        key = key if fill is None else fill(False)
    rows = by_position(key, size, "row")
    labelled = row_index is not None and hasattr(key, "reindex")  # a pandas Series
    if labelled and key.dtype.kind == "b" and not key.index.equals(row_index):
        raise ValueError("The mask's index is not the rows' index. Reindex it by theirs.")
    return rows


def by_name(key: Any, names: Sequence[Hashable], what: str) -> Any:
    """The position of a name, or a list of positions for a list of names."""
    lookup = {name: position for position, name in enumerate(names)}
    wanted = list(key) if _is_list(key, lookup) else [key]
    for name in wanted:
        if name not in lookup:
            raise ValueError(unknown_name(name, names, what))
    return [lookup[name] for name in wanted] if _is_list(key, lookup) else lookup[key]


def unknown_name(name: Hashable, names: Sequence[Hashable], what: str) -> str:
    """The message for a name that is not among `names`, with the closest one that is."""
    from difflib import get_close_matches

    close = get_close_matches(str(name), [str(known) for known in names], n=1)
    hint = [f" Did you mean {known!r}?" for known in names if str(known) in close]
    return f"There is no {what} {name!r} among [{listing(names)}].{''.join(hint[:1])}"


def by_name_or_position(key: Any, names: Sequence[Hashable], what: str) -> Any:
    """Names as positions; integers, slices and masks as they are.

    Where some names are numbers, an integer is read as a name, and only if it cannot also be the
    position of another one.
    """
    if isinstance(key, slice | Position):
        return key
    is_list = _is_list(key, names)
    items = list(key) if is_list else [key]
    has_flags = any(map(_is_flag, names))
    if is_list and not has_flags and all(map(_is_flag, items)):
        return items
    if not (has_flags or any(isinstance(name, Number) for name in names)):
        named = iter(by_name([item for item in items if not _is_integer(item)], names, what))
        positions = [item if _is_integer(item) else next(named) for item in items]
        return positions if is_list else positions[0]
    for item in items:
        if _is_integer(item) and -len(names) <= item < len(names) and names[item] != item:
            raise ValueError(
                f"{item} could be a name or a position among the {what}s [{listing(names)}]. "
                f"Use .select({what}s={item}) for the name, or .take({what}s={item}) for the "
                "position."
            )
    return by_name(key, names, what)


def pick(items: Sequence[Any], positions: Positions) -> list[Any]:
    """The items at these positions."""
    if isinstance(positions, slice):
        return list(items[positions])
    return [items[position] for position in positions]


def require_count(name: str, count: object) -> None:
    """Raise unless `count` is a positive integer."""
    if not _is_integer(count) or count < 1:  # type: ignore[operator]
        raise ValueError(f"{name} must be a positive integer, not {count!r}.")


class PositionError(IndexError, ValueError):
    """A position is out of range. As an IndexError, it also ends a loop over a result's rows."""


def _is_list(key: Any, names: Iterable[Hashable]) -> bool:
    if isinstance(key, tuple):  # the names of pandas' MultiIndex columns are tuples
        return not any(isinstance(name, tuple) for name in names)
    return isinstance(key, Iterable) and not isinstance(key, str | bytes)


def _is_flag(item: object) -> bool:
    return isinstance(item, bool | np.bool_)


def _is_integer(item: object) -> bool:
    return isinstance(item, Integral) and not _is_flag(item)
