"""Which features each column depends on, where the user's own code makes the columns."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.core.donors import made_up_donors
from shapquad.core.features import ColumnLayout, Features
from shapquad.core.guard import ROWS_PER_CHECK
from shapquad.core.pair_games import LANE_BITS
from shapquad.core.probing import Claims, Prober
from shapquad.data import Table
from shapquad.errors import AdditivityError, UnsupportedModelError, listing
from shapquad.models.encoders import describe
from shapquad.models.schemas import InputSchema

Declared = Mapping[str, Any]
_DECLARE = "say what it is made from, as in dependencies={{{name!r}: [...]}}"
_ROWS_TO_SHOW_A_BATCH_STEP = 2048


class Dependencies:
    """What is known so far. It never changes: `found_in` gives a new one if rows show more.

    Attributes:
        claims: For each derived column, the features that it is taken to depend on.
    """

    def __init__(self, schema: InputSchema, features: Features, declared: Declared | None) -> None:
        self._schema, self._features = schema, features
        self._candidates = {
            column: frozenset(features.of_input[list(derivation)].tolist())
            for column, derivation in features.derived.items()
        }
        self._declared = self._resolve(declared)
        certain = {c: own for c, own in self._candidates.items() if features.derived[c].is_certain}
        self.claims: Claims = (
            dict.fromkeys(self._candidates, frozenset()) | certain | self._declared
        )
        self._searched = self.claims.keys() - certain.keys() - self._declared.keys()
        self._varied = np.zeros(features.count, bool)

    def _resolve(self, declared: Declared | None) -> Claims:
        if not isinstance(declared or {}, Mapping):
            raise TypeError("dependencies must map a made column's name to the columns behind it.")
        features = self._features
        claims: Claims = {}
        for name, members in (declared or {}).items():
            columns = [column for column, own in features.derived.items() if own.name == name]
            if not columns:
                known = listing([*dict.fromkeys(own.name for own in features.derived.values())])
                raise ValueError(
                    f"dependencies names {name!r}, but the columns that the model reads and whose "
                    f"sources are unknown are: {known or 'none'}."
                )
            is_single = isinstance(members, str) or not isinstance(members, Iterable)
            own = features.features_named(name, [members] if is_single else members)
            claims |= dict.fromkeys(columns, frozenset(own))
        return claims

    @property
    def of_column(self) -> Ints:
        """Each column's player, or any one of them if it has several or none."""
        players = self._features.of_column.copy()
        for column, own in self.claims.items():
            players[column] = min(own or self._candidates[column])
        return players

    def mixed(self, with_combinations: bool) -> dict[int, tuple[int, ...]]:
        """The players of each column that has several, and perhaps of CatBoost's combinations."""
        mixed = {column: tuple(sorted(own)) for column, own in self.claims.items() if len(own) > 1}
        return mixed | self._combined() if mixed or with_combinations else mixed

    def _combined(self) -> dict[int, tuple[int, ...]]:
        extra = self._features.of_column - self._features.count
        return {
            column: tuple(sorted(set(self._features.combinations[extra[column]])))
            for column in np.flatnonzero(extra >= 0).tolist()
        }

    def by_name(self, layout: ColumnLayout) -> dict[str, tuple[Hashable, ...]] | None:
        """As a result lists them, and as the caller may declare them."""
        merged: dict[str, set[int]] = {}
        for column, own in self.claims.items():
            if own:
                name = self._features.derived[column].name
                merged.setdefault(name, set()).update(layout.place[list(own)].tolist())
        names = layout.feature_names
        listed = {name: tuple(names[at] for at in sorted(own)) for name, own in merged.items()}
        return listed if self.claims else None

    def found_in(self, rows: Table, background: Table | None) -> Dependencies:
        """Tries every one of these rows. Without a background, other rows are the donors."""
        if not (self._searched and rows.n_rows):
            return self
        prober, claims = self._prober(), {c: self.claims[c] for c in sorted(self._searched)}
        prober.varied |= self._varied
        most = 1 if background is None else LANE_BITS
        try:
            if background is not None or rows.n_rows > 1:
                donors = rows if background is None else background
                claims = prober.widen(claims, rows, donors, most)
            if background is not None and background is not rows:
                claims = prober.widen_on_rare(claims, rows, background, most)
                if rows.n_rows > 1:  # one row has met most of a small background already
                    claims = prober.widen_on_rare(claims, background, rows, most)
            if background is None:
                claims = self._settle(prober, claims, rows)
        except Exception:
            self._schema.encode(rows)  # a fault of the rows themselves is the plainer one to report
            raise
        if any(len(own) > most for own in claims.values()):
            # A step that reads other rows seems to depend on everyone. The encoder refuses it.
            self._schema.encode(rows.rows(slice(_ROWS_TO_SHOW_A_BATCH_STEP)))
        # A column of so many players is called for every coalition, so none of them is left out.
        closed = {c: own | self._candidates[c] for c, own in claims.items() if len(own) > LANE_BITS}
        found = copy.copy(self)
        found.claims, found._varied = self.claims | claims | closed, prober.varied
        found._searched = self._searched - closed.keys()
        return found

    def _settle(self, prober: Prober, claims: Claims, rows: Table) -> Claims:
        """Without a background a column matters even if it is constant, so it needs an owner."""
        candidates = sorted(frozenset().union(*(self._candidates[column] for column in claims)))
        few = rows.rows(slice(ROWS_PER_CHECK))
        if few.n_rows < ROWS_PER_CHECK or not (
            all(claims.values()) and prober.varied[candidates].all()
        ):
            claims = self._with_made_up_donors(prober, claims, few, candidates)
            # The steps may have refused those donors for the sake of a single column.
            for player in candidates:
                if not prober.varied[player] and all(len(own) < 2 for own in claims.values()):
                    claims = self._with_made_up_donors(prober, claims, few, [player])
        if any(len(own) > 1 for own in claims.values()):
            return claims
        for column, own in claims.items():
            claims[column] = own or self._named_after(column)
            untried = [each for each in self._candidates[column] if not prober.varied[each]]
            if untried or not claims[column]:
                name = self._features.derived[column].name
                cause = f" (they do not differ in {self._listing(untried)})" if untried else ""
                raise UnsupportedModelError(
                    f"These rows are too alike{cause} to tell which features the column {name!r} "
                    f"is made from. Explain more rows at once, pass a background, or "
                    f"{_DECLARE.format(name=name)}."
                )
        return claims

    def _with_made_up_donors(
        self, prober: Prober, claims: Claims, rows: Table, players: list[int]
    ) -> Claims:
        inputs = np.flatnonzero(np.isin(self._features.of_input, players))
        labels = describe(self._schema.encode).likely_labels()
        for make_donors in made_up_donors(rows, inputs.tolist(), labels):
            with suppress(Exception), np.errstate(all="ignore"):  # they may be no valid rows
                if (donors := make_donors()) is not None:
                    claims = prober.widen(claims, rows, donors, 1)
        return claims

    def _named_after(self, column: int) -> frozenset[int]:
        """The feature whose name starts that of the column, as "Job" does "Job_freelance"."""
        features = self._features
        name, inputs = features.derived[column].name.split("__")[-1], features.derived[column]
        names = {str(features.input_names[i]): i for i in inputs} if features.input_names else {}
        fitting = [own for own in names if name == own or name.startswith(f"{own}_")]
        return frozenset([int(features.of_input[names[max(fitting, key=len)]])] if fitting else [])

    def require_single_players(self) -> None:
        """The games without a background give each column to one player."""
        for column, players in self.mixed(False).items():
            if column in self.claims:
                raise UnsupportedModelError(
                    f"The model's column {self._features.derived[column].name!r} is made from "
                    f"several features ({self._listing(players)}), so explaining it needs a "
                    f"background. Pass the training rows or a sample of them, as in "
                    f"sq.explain(model, X, background), or put those features in one group, with "
                    f"groups=. To explain the columns that a pipeline makes instead, pass "
                    f'columns="transformed".'
                )

    def check(self, rows: Table, donors: Table) -> Table | None:
        """Raise if these few rows break what was declared or read. Returns hybrids of them."""
        own = enumerate(self._features.of_column.tolist())
        claims = {
            column: frozenset([player]) for column, player in own if column not in self.claims
        }
        claims |= {
            c: frozenset(players) for c, players in self._combined().items()
        } | self._declared
        prober = self._prober()
        try:
            with np.errstate(all="ignore"):
                found = prober.widen(claims, rows, donors, self._features.count - 1)
                hybrids = prober.sample(rows, donors)
        except Exception:  # the game will meet no such row, or will report it
            return None
        for column in (column for column in claims if found[column] != claims[column]):
            derivation = self._features.derived.get(column)
            raise AdditivityError(
                f"The model's column {derivation.name if derivation else column!r} was taken to "
                f"depend on {self._listing(claims[column])}, but it also changes with "
                f"{self._listing(found[column] - claims[column])}, so credit would go to the wrong "
                f"features. Correct {'dependencies=' if derivation else 'its reader'}."
            )
        return hybrids

    def _prober(self) -> Prober:
        return Prober(self._schema.encode, self._features.of_input, len(self._schema.sources))

    def _listing(self, players: Iterable[int]) -> str:
        return listing([self._features.name_of(player) for player in sorted(players)])
