"""Follows each raw column through a pipeline's fitted steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Ints
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.sklearn.pipelines.naming import output_names
from shapquad.readers.sklearn.pipelines.presentation import InputNeeds
from shapquad.readers.sklearn.pipelines.steps import active_steps, origins, plain_class, unwrap

CONSTANT = -1  # the source of a column that depends on no raw column
FIRST_MIXED = -2  # FIRST_MIXED - i is the source of a column made from `Lineage.mixers[i]`
# Each output of these steps depends on every input, so there is nothing to find out by probing.
_MIX_EVERYTHING = (
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FactorAnalysis", "FastICA", "NMF"),
    *("CCA", "PLSCanonical", "PLSRegression", "PLSSVD", "LinearDiscriminantAnalysis"),
    *("KernelPCA", "Nystroem", "RBFSampler", "GaussianRandomProjection"),
    *("KMeans", "MiniBatchKMeans", "Normalizer"),
)


class Mixer(NamedTuple):
    """The raw columns that reach a step, and whether its output is known to depend on them all."""

    raw: tuple[int, ...]
    is_certain: bool


class Lineage:
    """Traces *sources*: for each column, the raw column that it is made from.

    An array without axes stands for any number of columns with the same source, since a step that
    we do not know need not say how many it makes.

    Attributes:
        needs: What the steps expect of each raw column.
        mixers: One for each step, or each product, that may mix raw columns.
        reads: By the id of each step, the sources of the columns that it reads.
    """

    def __init__(self, n_inputs: int) -> None:
        self.needs = InputNeeds(n_inputs)
        self.mixers: list[Mixer] = []
        self.reads: dict[int, Ints] = {}

    def through_steps(
        self, steps: list[tuple[str, Any]], sources: Ints, width: int | None, path: str = ""
    ) -> Ints:
        """The sources after these steps, which make `width` columns if that is known."""
        widths = [getattr(step, "n_features_in_", None) for _, step in steps[1:]]
        for (name, step), step_width in zip(steps, [*widths, width], strict=False):
            sources = self._through(step, sources, step_width, path + name)
        return sources

    def _through(self, step: Any, sources: Ints, width: int | None, path: str) -> Ints:
        step = unwrap(step)
        kind = plain_class(step)
        self.reads[id(step)] = sources
        if kind == "Pipeline":
            return self.through_steps(active_steps(step), sources, width, f"{path}__")
        if not sources.ndim:
            made = sources
        elif kind == "ColumnTransformer":
            made = self._through_columns(step, sources, path)
        elif kind == "FeatureUnion":
            made = self._through_union(step, sources, width, path)
        elif kind == "PolynomialFeatures":
            made = self._through_products(step, sources)
        elif (positions := origins(step, kind)) is not None:
            self.needs.add_step(step, kind, sources)
            made = sources[positions]
        else:
            self.needs.add_unknown_step(sources)
            made = np.array(self._merge(sources.tolist(), kind in _MIX_EVERYTHING))
        if width is not None and made.ndim and len(made) != width:
            raise unsupported(
                step,
                f"by its fitted attributes the step {path!r} makes {len(made)} columns, but the "
                f"next one reads {width}",
                "Fit the pipeline again as a whole",
            )
        return made if width is None else np.broadcast_to(made, width)

    def _through_columns(self, step: Any, sources: Ints, path: str) -> Ints:
        made = np.empty(max(where.stop for where in step.output_indices_.values()), np.int64)
        for name, member, _ in step.transformers_:
            where = step.output_indices_[name]
            if where.stop > where.start:
                # scikit-learn has resolved every kind of selector to positions here.
                selected = sources[step._transformer_to_input_indices[name]]
                made[where] = self._through(
                    member, selected, where.stop - where.start, f"{path}__{name}"
                )
        return made

    def _through_union(self, step: Any, sources: Ints, width: int | None, path: str) -> Ints:
        parts = []
        for name, member in step.transformer_list:
            if member == "passthrough":
                parts.append(sources)
            elif member != "drop":
                part = self._through(member, sources, None, f"{path}__{name}")
                if not part.ndim and (names := output_names([member])) is not None:
                    part = np.full(len(names), part)
                parts.append(part)
        n_unsized = sum(not part.ndim for part in parts)
        if n_unsized > 1 or (n_unsized and width is None):  # no telling where each part begins
            return np.array(self._merge(np.hstack(parts).tolist(), False))
        rest = max(0, (width or 0) - sum(len(part) for part in parts if part.ndim))
        return np.concatenate([sources[:0], *(p if p.ndim else np.full(rest, p) for p in parts)])

    def _through_products(self, step: Any, sources: Ints) -> Ints:
        self.needs.add_step(step, "PolynomialFeatures", sources)
        # The public powers_ is a dense table of outputs by inputs, too large for wide data.
        products = step._combinations(
            len(sources),
            step._min_degree,
            step._max_degree,
            step.interaction_only,
            step.include_bias,
        )
        source_of = sources.tolist()
        made = [self._merge((source_of[f] for f in factors), True) for factors in products]
        return np.array(made, np.int64)

    def _merge(self, sources: Iterable[int], is_certain: bool) -> int:
        """The source of a column that is made from columns with these sources."""
        distinct = set(sources) - {CONSTANT}
        if len(distinct) <= 1:
            return min(distinct, default=CONSTANT)
        raw = tuple(sorted({column for source in distinct for column in self.raw_columns(source)}))
        self.mixers.append(Mixer(raw, is_certain and all(map(self.is_certain, distinct))))
        return FIRST_MIXED - (len(self.mixers) - 1)

    def is_certain(self, source: int) -> bool:
        """Whether a column with this source is known to depend on all its `raw_columns`."""
        return source > FIRST_MIXED or self.mixers[FIRST_MIXED - source].is_certain

    def raw_columns(self, source: int) -> tuple[int, ...]:
        """Those that a column with this source may depend on."""
        if source <= FIRST_MIXED:
            return self.mixers[FIRST_MIXED - source].raw
        return () if source == CONSTANT else (source,)
