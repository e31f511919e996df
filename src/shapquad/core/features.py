"""From the caller's columns to the model's inputs, and from the game's players to features.

An *input* is a column that the model was fitted on. A *feature* is what gets a value: one input, or
a group of them. The game's *players* are the features in the model's order, followed by the
model's combinations of features, if it has any. Results list features in the caller's order.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from itertools import product
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.core.game import SubsetList
from shapquad.core.subsets import distinct_subsets, find_subsets, regroup
from shapquad.data import Table
from shapquad.data.columns import (
    ColumnMatcher,
    are_default_names,
    match_columns,
    require_same_positions,
)
from shapquad.errors import listing
from shapquad.lazy import RecentlyUsed, cached_property
from shapquad.models.schemas import Derivation, InputSchema

Names = tuple[Hashable, ...]
Groups = Mapping[Any, Any]


def _mistakable_for_positions(names: Names) -> list[Hashable]:
    """The names that are also the position of another column."""
    positions = {str(at): at for at in range(len(names))}
    return [name for at, name in enumerate(names) if positions.get(str(name), at) != at]


class Features:
    """The model's inputs and the groups among them.

    Attributes:
        input_names: The model's names for its inputs, or else those that the caller gave, or None.
        of_input: Each input's feature.
        group_names: The name of each feature that is a group.
        combinations: For each player after the features, those features that share its value.
            A feature is listed once for each of its inputs in the combination.
        of_column: The player of each of the form's columns. For a `derived` one, that is only a
            stand-in until its dependencies are known.
        derived: For each column that may be made from several features, its derivation.
    """

    def __init__(self, schema: InputSchema, groups: Groups | None, names: Names | None) -> None:
        self._schema = schema
        # One layout is for the rows, and one for the background.
        self._layouts = RecentlyUsed[tuple[Names | None, int], ColumnLayout](2)
        self.input_names: Names | None = schema.names or names
        first_member = np.arange(schema.count)
        group_of_first = {}
        for name, members in self._resolve(groups).items():
            first_member[members], group_of_first[min(members)] = min(members), name
        self.first_inputs, self.of_input = np.unique(first_member, return_inverse=True)
        self.count = len(self.first_inputs)
        self.group_names = {int(self.of_input[i]): name for i, name in group_of_first.items()}

        self.combinations: list[list[int]] = []
        further = []
        for inputs in schema.combinations:
            features = self.of_input[list(inputs)].tolist()
            if len(set(features)) == 1 or isinstance(inputs, Derivation):
                further.append(features[0])
            else:
                further.append(self.count + len(self.combinations))
                self.combinations.append(features)
        self.n_players = self.count + len(self.combinations)
        self.of_column = np.concatenate([self.of_input, np.array(further, int)])[schema.sources]
        self.derived: dict[int, Derivation] = {}
        for column in np.flatnonzero(schema.sources >= schema.count).tolist():
            inputs = schema.combinations[schema.sources[column] - schema.count]
            if isinstance(inputs, Derivation) and np.ptp(self.of_input[list(inputs)]):
                self.derived[column] = inputs

    def with_combinations(self, sharers: Mapping[int, frozenset[int]]) -> Features:
        """A copy in which these columns are combinations of these features."""
        more = copy.copy(self)
        more._layouts, more.of_column = RecentlyUsed(2), self.of_column.copy()
        more.combinations = list(self.combinations)
        for column, features in sharers.items():
            if sorted(features) not in more.combinations:
                more.combinations.append(sorted(features))
            more.of_column[column] = self.count + more.combinations.index(sorted(features))
        more.n_players = self.count + len(more.combinations)
        return more

    def _resolve(self, groups: Groups | None) -> dict[Hashable, list[int]]:
        """Each group's inputs. A member is a name or, where no name looks like one, a position."""
        if groups is None:
            return {}
        if not isinstance(groups, Mapping):
            raise TypeError("groups must map each group's name to its columns, as a dict does.")
        group_of: dict[int, Hashable] = {}
        resolved: dict[Hashable, list[int]] = {}
        for name, members in groups.items():
            is_single = isinstance(members, str) or not isinstance(members, Iterable)
            for member in [members] if is_single else members:
                position = self._input_named(member, f"The group {name!r}")
                if group_of.setdefault(position, name) != name:
                    raise ValueError(
                        f"The column {member!r} is in both the groups {group_of[position]!r} "
                        f"and {name!r}. It can be in one only."
                    )
                resolved.setdefault(name, []).append(position)
            if name not in resolved:
                raise ValueError(f"The group {name!r} has no columns.")
        return resolved

    def _input_named(self, member: Any, who: str) -> int:
        is_position = isinstance(member, Integral) and not isinstance(member, bool)
        position = int(member) if is_position and self._takes_positions else -1
        if found := self._matcher.matches(member):
            position = found[-1]
        if not 0 <= position < self._schema.count:
            known = listing(self.input_names or [f"0 to {self._schema.count - 1}"])
            raise ValueError(
                f"{who} names {member!r}, which is not among the model's columns ({known})."
            )
        return position

    @cached_property
    def _matcher(self) -> ColumnMatcher:
        return ColumnMatcher(self.input_names or (), self._schema.spell_name)

    @cached_property
    def _takes_positions(self) -> bool:
        return not _mistakable_for_positions(self.input_names or ())

    def name_of(self, feature: int) -> Hashable:
        first = self.first_inputs[feature]
        own = self.input_names[first] if self.input_names else f"x{first}"
        return self.group_names.get(feature, own)

    def features_named(self, column: str, members: Iterable[Any]) -> list[int]:
        """The features behind a declared column. A member names a feature or an input."""
        known, who = {self.name_of(at): at for at in range(self.count)}, f"The entry {column!r}"
        return [
            known[member] if member in known else int(self.of_input[self._input_named(member, who)])
            for member in members
        ]

    def layout(self, table: Table, what: str = "data") -> ColumnLayout:
        """Match a table's columns to the inputs."""
        key = table.names, table.n_columns
        return self._layouts.get(key, lambda: ColumnLayout(self, *key, self._match(table, what)))

    def _match(self, table: Table, what: str) -> Ints:
        """The caller's column for each input."""
        schema, names, seen = self._schema, table.names, self.input_names
        columns = match_columns(table, schema.count, schema.names, schema.spell_name, what)
        if self.group_names and not seen and (numbers := _mistakable_for_positions(names or ())):
            raise ValueError(
                f"The model has no column names, so the groups hold positions, but the {what} has "
                f"columns named {listing(numbers)} in other positions. Pass feature_names= to "
                f"group by those names, or the {what} as an array to group by position."
            )
        if schema.names is None and names and seen:
            require_same_positions(names, seen, what)
        return columns


class ColumnLayout:
    """Where inputs and features stand among one caller's columns. Extra columns are left out.

    Attributes:
        feature_names: In the caller's order.
        feature_columns: Each feature's columns among those that are kept; None without groups.
        place: Each feature's place in the caller's order.
    """

    def __init__(
        self, features: Features, names: Names | None, n_columns: int, columns: Ints
    ) -> None:
        self._features = features
        self._placements: WeakKeyDictionary[SubsetList, Placement] = WeakKeyDictionary()
        kept = np.sort(columns)
        self._kept = None if len(kept) == n_columns else kept
        self._inputs = None if np.array_equal(columns, np.arange(n_columns)) else columns
        among_kept = np.searchsorted(kept, columns)
        first_column = np.full(features.count, n_columns)
        np.minimum.at(first_column, features.of_input, among_kept)
        in_order = np.argsort(first_column)
        self.place = np.argsort(in_order)

        firsts = features.first_inputs[in_order]
        self.feature_names: list[Hashable]
        if names is not None and (features.input_names is None or not are_default_names(names)):
            self.feature_names = [names[column] for column in columns[firsts].tolist()]
        elif features.input_names is not None:
            self.feature_names = [features.input_names[first] for first in firsts.tolist()]
        else:
            self.feature_names = [f"x{first}" for first in firsts.tolist()]
        self.feature_columns: list[tuple[int, ...]] | None = None
        if features.group_names:
            self._name_groups(among_kept)

    def _name_groups(self, among_kept: Ints) -> None:
        for feature, name in self._features.group_names.items():
            self.feature_names[self.place[feature]] = name
        counts = Counter(self.feature_names)
        for name in self._features.group_names.values():
            if counts[name] > 1:
                raise ValueError(f"The group {name!r} has the name of a column outside it.")
        members: list[list[int]] = [[] for _ in self.feature_names]
        for place, column in zip(self.place[self._features.of_input], among_kept, strict=True):
            members[place].append(int(column))
        self.feature_columns = [tuple(sorted(columns)) for columns in members]

    def inputs(self, table: Table) -> Table:
        """The model's inputs, in its order."""
        return table if self._inputs is None else table.select(self._inputs)

    def data(self, table: Table) -> Any:
        """A snapshot of the explained columns, in the caller's order and container."""
        kept = table if self._kept is None else table.select(self._kept)
        return (kept if table.is_borrowed else kept.snapshot()).native

    def of_players(self, by_feature: Floats) -> Floats:
        """Reorder numbers by feature into (n, players). A combination gets its features' mean."""
        own = by_feature[:, self.place]
        further = [own[:, features].mean(axis=1) for features in self._features.combinations]
        return np.column_stack([own, *further])

    def placement(self, solver: SubsetList) -> Placement:
        """Where a solver's values go, kept for as long as the solver is."""
        if solver not in self._placements:
            self._placements[solver] = self.placement_of(solver.subsets)
        return self._placements[solver]

    def placement_of(self, subsets: Ints) -> Placement:
        """Where subsets of players go among subsets of the caller's features."""
        features = self._features
        if not features.combinations:
            return Placement(np.sort(self.place[subsets], axis=1), features.count)
        members = [[feature] for feature in range(features.count)] + features.combinations
        sources, targets, shares = [], [], []
        for source, players in enumerate(subsets.tolist()):
            choices = list(product(*(members[player] for player in players)))
            for choice in (choice for choice in choices if len(set(choice)) == len(choice)):
                sources.append(source)
                targets.append(sorted(self.place[list(choice)]))
                shares.append(1 / len(choices))
        listed = np.array(targets, np.int64).reshape(-1, subsets.shape[1])
        return Placement(listed, features.count, np.array(sources, np.int64), np.array(shares))


class Placement:
    """Moves a solver's values to their subsets of features.

    Attributes:
        subsets: The distinct ones among `targets`, in lexical order.
    """

    def __init__(
        self,
        targets: Ints,
        n_features: int,
        sources: Ints | None = None,
        shares: Floats | None = None,
    ) -> None:
        self.subsets = distinct_subsets(targets, n_features)
        self._target = find_subsets(self.subsets, targets, n_features)
        self._sources, self._shares = sources, shares
        self._moves = bool((self._target != np.arange(len(targets))).any())

    def __call__(self, values: Floats) -> Floats:
        if self._sources is not None and self._shares is not None:
            return regroup(values, self._sources, self._target, self._shares, len(self.subsets))
        return values[:, np.argsort(self._target)] if self._moves else values
