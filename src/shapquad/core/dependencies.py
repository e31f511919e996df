"""Which features each column depends on, where the user's own code makes the columns."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.core.donors import made_up_donors
from shapquad.core.features import ColumnLayout, Features
from shapquad.core.guard import ROWS_PER_CHECK
from shapquad.core.pair_games import LANE_BITS
from shapquad.core.probing import Claims, IsOpen, Prober, breaches, encode_with
from shapquad.data import Table
from shapquad.data.hybrids import encoding_stand_ins
from shapquad.data.repeats import without_repeats
from shapquad.errors import AdditivityError, UnsupportedModelError, listing
from shapquad.models.encoders import describe
from shapquad.models.mixed import encoding_sharers
from shapquad.models.schemas import Derivation, InputSchema

Declared = Mapping[str, Any]
_DECLARE = "say what it is made from, as in dependencies={{{name!r}: [...]}}"
_ROWS_TO_SHOW_A_BATCH_STEP = 2048
_PAIRS_WORTH_MERGING = 2048
_ROUNDING_BETWEEN_BATCHES = 1e-5  # as a share of a number. One batch may be float32, and one not.


class Dependencies:
    """What is known so far. It never changes: `found_in` gives a new one if rows show more.

    Args:
        shares_combinations: Whether each of CatBoost's combinations is an extra player, whose value
            its labels share. If not, it is a column of several players like any other.

    Attributes:
        claims: For each derived column, the features that it is taken to depend on.
        makes_combinations_exact: Whether there are combinations, and they are not shared.
    """

    def __init__(
        self,
        schema: InputSchema,
        features: Features,
        declared: Declared | None,
        shares_combinations: bool,
    ) -> None:
        self._schema, self._features = schema, features
        extra = np.flatnonzero(features.of_column >= features.count).tolist()
        combined = {
            column: Derivation(tuple(schema.combinations[source - schema.count]), "", True)
            for column, source in zip(extra, schema.sources[extra], strict=True)
        } | dict(schema.combined)
        self._shared = set(combined if shares_combinations else ())
        self.makes_combinations_exact = bool(combined) and not shares_combinations
        self._derived = features.derived | ({} if shares_combinations else combined)
        self._unlisted = {column for column, own in combined.items() if own.is_certain}
        self._candidates = {
            column: frozenset(features.of_input[list(derivation)].tolist())
            for column, derivation in self._derived.items()
        }
        self._declared = self._resolve(declared)
        certain = {c: own for c, own in self._candidates.items() if self._derived[c].is_certain}
        self.claims: Claims = (
            dict.fromkeys(self._candidates, frozenset()) | certain | self._declared
        )
        self._searched = self.claims.keys() - certain.keys() - self._declared.keys()
        self._varied = np.zeros(features.count, bool)

    def _resolve(self, declared: Declared | None) -> Claims:
        if not isinstance(declared or {}, Mapping):
            raise TypeError("dependencies must map a made column's name to the columns behind it.")
        features, claims = self._features, Claims()
        names = {c: own.name for c, own in self._derived.items() if c not in self._unlisted}
        # What was found with a background may be declared without one, and the reverse.
        unused = {own.name for own in (*features.derived.values(), *self._schema.combined.values())}
        for name, members in (declared or {}).items():
            columns = [column for column, own in names.items() if own == name]
            if not columns and name not in unused:
                known = listing([*dict.fromkeys(names.values())])
                raise ValueError(
                    f"dependencies names {name!r}, but the columns that the model reads and whose "
                    f"sources are unknown are: {known or 'none'}."
                )
            is_single = isinstance(members, str) or not isinstance(members, Iterable)
            own = features.features_named(name, [members] if is_single else members)
            claims |= dict.fromkeys(columns, frozenset(own))
        return claims

    def features(self) -> Features:
        """The features, with a player for each shared combination that probing has placed."""
        found = {c: own for c, own in self.claims.items() if c in self._shared and len(own) > 1}
        return self._features.with_combinations(found) if found else self._features

    @property
    def of_column(self) -> Ints:
        """Each column's player, or any one of them if it has several or none."""
        players = self.features().of_column.copy()
        for column, own in self.claims.items():
            if column not in self._shared or len(own) < 2:
                players[column] = min(own or self._candidates[column], default=0)
        return players

    def mixed(self) -> dict[int, tuple[int, ...]]:
        """The players of each column that has several."""
        return {c: tuple(sorted(own)) for c, own in self._mixed(self.claims).items()}

    def _mixed(self, claims: Claims) -> Claims:
        return {c: own for c, own in claims.items() if len(own) > 1 and c not in self._shared}

    def by_name(self, layout: ColumnLayout) -> dict[str, tuple[Hashable, ...]] | None:
        """As a result lists them, and as the caller may declare them."""
        if not self.claims:
            return None
        merged: dict[str, set[int]] = {}
        for column, own in self.claims.items():
            if column not in self._unlisted:
                places = layout.place[list(own)].tolist()
                merged.setdefault(self._derived[column].name, set()).update(places)
        names = layout.feature_names
        listed = {name: tuple(names[at] for at in sorted(own)) for name, own in merged.items()}
        return {name: own for name, own in listed.items() if own} if merged else None

    def found_in(self, rows: Table, background: Table | None) -> Dependencies:
        """Tries every one of these rows. Without a background, other rows are the donors."""
        if not (self._searched and rows.n_rows):
            return self

        def is_open(column: int, own: frozenset[int]) -> bool:
            is_refused_if_mixed = background is None and column not in self._shared
            is_few = len(own) <= (1 if is_refused_if_mixed else LANE_BITS)
            return is_few and not own >= self._candidates[column]

        # Stand-ins may show more players. Only without a background could that cause a refusal.
        prober = self._prober(is_open, takes_stand_ins=background is not None)
        claims = {column: self.claims[column] for column in sorted(self._searched)}
        prober.varied |= self._varied | (background is not None)  # which then does not matter
        prober.suspects = np.array(sorted(set().union(*(self._candidates[c] for c in claims))), int)
        try:
            if background is not None and background is not rows:
                claims = prober.widen_thoroughly(claims, *self._distinct(prober, rows, background))
            elif rows.n_rows > 1:
                claims = prober.widen_thoroughly(claims, rows, rows, are_background=False)
            if background is None:
                claims = self._settle(prober, claims, rows)
        except Exception:
            self._schema.encode(rows)  # a fault of the rows themselves is the plainer one to report
            raise
        # A column of so many players is called for every coalition, so none of them is left out.
        closed = {c: own | self._candidates[c] for c, own in claims.items() if len(own) > LANE_BITS}
        if closed or (background is None and self._mixed(claims)):
            # A step that reads other rows seems to depend on everyone. The encoder refuses it.
            self._schema.encode(rows.rows(slice(_ROWS_TO_SHOW_A_BATCH_STEP)))
        found = copy.copy(self)
        found.claims, found._varied = self.claims | claims | closed, prober.varied
        found._searched = self._searched - closed.keys()
        return found

    def _distinct(self, prober: Prober, rows: Table, donors: Table) -> tuple[Table, Table]:
        """One of each kind. A few rows cost less to try than to compare."""
        if rows.n_rows * donors.n_rows < _PAIRS_WORTH_MERGING:
            return rows, donors
        inputs = np.flatnonzero(np.isin(self._features.of_input, prober.suspects))
        return without_repeats(rows, inputs), without_repeats(donors, inputs)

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
                if not (prober.varied[player] or self._mixed(claims)):
                    claims = self._with_made_up_donors(prober, claims, few, [player])
        if self._mixed(claims):
            return claims
        for column, own in claims.items():
            claims[column] = own or self._named_after(column)
            untried = [each for each in self._candidates[column] if not prober.varied[each]]
            if untried or not claims[column]:
                name = self._derived[column].name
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
                    claims = prober.widen(claims, rows, donors)
        return claims

    def _named_after(self, column: int) -> frozenset[int]:
        """The feature whose name starts that of the column, as "Job" does "Job_freelance"."""
        features = self._features
        name, inputs = self._derived[column].name.split("__")[-1], self._derived[column]
        names = {str(features.input_names[i]): i for i in inputs} if features.input_names else {}
        fitting = [own for own in names if name == own or name.startswith(f"{own}_")]
        return frozenset([int(features.of_input[names[max(fitting, key=len)]])] if fitting else [])

    def require_single_players(self) -> None:
        """The games without a background give each column to one player."""
        for column, players in self.mixed().items():
            raise UnsupportedModelError(
                f"The model's column {self._derived[column].name!r} is made from several features "
                f"({self._listing(players)}), so explaining it needs a background. Pass the "
                f"training rows or a sample of them, as in sq.explain(model, X, background), or "
                f"put those features in one group, with groups=. To explain the columns that a "
                f'pipeline makes instead, pass columns="transformed".'
            )

    def check(self, rows: Table, donors: Table) -> Table | None:
        """Raise if these few rows break what was declared or read. Returns hybrids of them."""
        skipped, prober = self.claims.keys() | self._shared, self._prober()
        own = enumerate(self._features.of_column.tolist())
        claims = {column: frozenset([player]) for column, player in own if column not in skipped}
        claims |= {c: self.claims[c] for c in self._unlisted - self._shared} | self._declared
        try:
            with np.errstate(all="ignore"):
                found, hybrids = prober.widen(claims, rows, donors), prober.sample(rows, donors)
        except Exception:  # the game will meet no such row, or will report it
            return None
        self._require_unchanged(claims, found)
        return hybrids

    def check_pairs(self, rows: Table, others: Table, columns: Floats, coalitions: Bools) -> None:
        """Raise if the hybrids that a game has made of all these pairs break a claim.

        `columns` is as in `Mixtures`, and `coalitions` are those beside the empty and the full one.
        """
        claims = {c: self.claims[c] for c in sorted(self._searched | self._declared.keys())}
        if not claims:
            return
        given = [np.moveaxis(columns, 2, 0)[list(claims), :, None]], coalitions[:, None]
        for _, pair, *_ in breaches(*given, list(claims.values()), _ROUNDING_BETWEEN_BATCHES):
            row, other = np.divmod([pair], others.n_rows)
            found = self._prober().widen(claims, rows.rows(row), others.rows(other))
            self._require_unchanged(claims, found)

    def _require_unchanged(self, claims: Claims, found: Claims) -> None:
        for column in (column for column in claims if found[column] != claims[column]):
            name = self._derived[column].name if column in self._derived else column
            advice = "Correct its reader"
            if column in self._searched or column in self._declared:
                advice = f"Pass dependencies={{{name!r}: [{self._listing(found[column])}]}}"
            raise AdditivityError(
                f"The model's column {name!r} was taken to depend on "
                f"{self._listing(claims[column]) or 'no feature'}, but it also changes with "
                f"{self._listing(found[column] - claims[column])}, so credit would go to the wrong "
                f"features. {advice}."
            )

    def _prober(
        self, is_open: IsOpen = lambda column, claim: True, takes_stand_ins: bool = False
    ) -> Prober:
        encode = self._schema.encode
        encode = partial(encode_with, encoding_sharers, encode) if self._shared else encode
        encode = partial(encode_with, encoding_stand_ins, encode) if takes_stand_ins else encode
        return Prober(encode, self._features.of_input, len(self._schema.sources), is_open)

    def _listing(self, players: Iterable[int]) -> str:
        return listing([self._features.name_of(player) for player in sorted(players)])
