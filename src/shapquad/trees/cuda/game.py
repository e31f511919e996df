"""Trees on the device: walks for the path-dependent game, and tables for the interventional one."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix, runs_within
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.cuda.launching import DeviceArray, free_bytes, upload
from shapquad.cuda.running import ROWS_TO_CHECK, DeviceSolver, Step, refusal, run_steps
from shapquad.cuda.tying import tied
from shapquad.indices import Index
from shapquad.lazy import cached_property
from shapquad.models.trees import TreeEnsemble
from shapquad.quadrature import Rule
from shapquad.trees.cuda.formulas import partner_factors, presence
from shapquad.trees.cuda.loops import add_leaves, look_up, walk_kernel, walk_stack_bytes
from shapquad.trees.cutting import choose_pieces
from shapquad.trees.forest import Forest, Pieces, Terms, piece_sizes, subsets_per_split
from shapquad.trees.game import TreeGame
from shapquad.trees.lookup import Literals
from shapquad.trees.mirroring import mirrored_if_possible
from shapquad.trees.planning import plan
from shapquad.trees.rules import path_rule
from shapquad.trees.splits import MOST_BITS
from shapquad.trees.stages import SPLITS_PER_STAGE, Job
from shapquad.trees.tabulating import TableStage

_MOST_SPLITS_PER_PIECE = 256  # so that even one large tree can be shared among blocks
_MOST_NODES_AT_ONCE = 4
# The driver reserves a whole stack for each thread that the card can hold: 5 kB for the usual
# levels with four nodes at once, and 32 kB for the most levels with one. Between the two, the
# levels go up in powers of two, so that few kernels are compiled.
_USUAL_LEVELS, _MOST_LEVELS = 64, 1024
# The CPU fills the tables and the device looks rows up, so a row counts for less in the plan.
_ROWS_PER_CPU_ROW = 32
_TABLE_LANES = 32  # in which the CPU routes the background
_MOST_TABLE_BYTES = 10**9  # which also bounds the time in which the CPU fills them


def build_game(trees: TreeEnsemble, spec: GameSpec) -> Game:
    given = spec.players, spec.n_players, spec.background, spec.is_guarded
    return tied(lambda: mirrored_if_possible(trees, lambda own: DeviceTreeGame(own, *given)))


class DeviceTreeGame(TreeGame):
    """The CPU's game, with the rows taken through the trees on the device."""

    def __init__(
        self,
        trees: TreeEnsemble,
        players: Ints,
        n_players: int,
        background: Background | None,
        is_guarded: bool,
    ) -> None:
        self._is_guarded = is_guarded
        super().__init__(trees, players, n_players, background)

    def predict(self, rows: Matrix) -> Floats:
        forest, step = self._forest, self._adding_leaves
        leaves = run_steps(lambda _: [step], len(forest.roots), rows, forest.n_outputs)
        return forest.constant + leaves

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        on_cpu = super().solver(index, order, ROWS_TO_CHECK)
        job = Job(self._forest, self._background, index, order, _TABLE_LANES)
        way = _Walks(job, *self._routing) if self._background is None else _Tables(job, n_rows)
        return DeviceSolver(way.run, on_cpu, self.magnitude, self._is_guarded)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        raise refusal("gradients, credit curves or rankings")

    @cached_property
    def _routing(self) -> tuple[DeviceArray, DeviceArray]:
        return upload(self._forest.conditions), _upload_words(self._forest)

    @cached_property
    def _adding_leaves(self) -> Step:
        trees = upload(self._forest.splits), upload(self._forest.roots, np.int64)
        return Step(add_leaves, (*self._routing, *trees), 1.0)


def _upload_words(forest: Forest) -> DeviceArray:
    return upload([0] if forest.words is None else forest.words, np.uint32)


def _count_targets(job: Job) -> int:
    return len(job.forest.subsets(job.order)) * job.forest.n_outputs


class _Walks:
    """Pieces that take the same rule, and all that does not depend on the rows, on the device."""

    def __init__(self, job: Job, conditions: DeviceArray, words: DeviceArray) -> None:
        self._job, forest = job, job.forest
        splits = forest.splits
        if (depth := forest.depth + 1) >= _MOST_LEVELS:
            raise refusal(f"paths of {_MOST_LEVELS:,} splits or more, and this has {depth:,}")
        players, which = np.unique(splits["most_players"], return_inverse=True)
        rules = [path_rule(job.index, n_players, job.order) for n_players in players.tolist()]
        n_nodes = np.array([len(rule.nodes) for rule in rules], np.int64)[which]
        sizes = piece_sizes(splits)
        cost = np.where(splits["size"] > _MOST_SPLITS_PER_PIECE, np.inf, sizes * (1.0 + n_nodes))
        is_root = np.empty(len(splits), np.bool_)
        choose_pieces(splits, cost, is_root)
        roots = np.flatnonzero(is_root & (splits["most_players"] >= job.order))

        self._steps, self._n_items, self._stack_bytes = [], len(roots), 0
        for count in np.unique(n_nodes[roots]).tolist():
            alike = roots[n_nodes[roots] == count]
            # A launch cannot be interrupted, and its terms and constants pass through the host.
            terms_per_split = subsets_per_split(splits["most_players"][alike] - 1, job.order)
            work = sizes[alike] * np.maximum(1, count * terms_per_split / 8)
            for run in runs_within(work, SPLITS_PER_STAGE):
                kernel, arguments = self._lay_out(forest.cut(alike[run]), rules[which[alike[0]]])
                share = sizes[alike[run]].sum() / sizes[roots].sum()
                self._steps.append(Step(kernel, (conditions, words, *arguments), share))

    def run(self, rows: Matrix, pair_weights: Floats | None) -> Floats:
        steps, n_targets = self._steps, _count_targets(self._job)
        return run_steps(lambda _: steps, self._n_items, rows, n_targets, self._stack_bytes)

    def _lay_out(self, pieces: Pieces, rule: Rule) -> tuple[Any, list[DeviceArray]]:
        forest, order, n_nodes = self._job.forest, self._job.order, len(rule.nodes)
        n_levels = max(_USUAL_LEVELS, 1 << (int(pieces.n_levels) - 1).bit_length())
        n_groups = -(-n_nodes // (_MOST_NODES_AT_ONCE if n_levels == _USUAL_LEVELS else 1))
        width = -(-n_nodes // n_groups)
        self._stack_bytes = max(self._stack_bytes, walk_stack_bytes(width, n_levels))
        spare = (0, n_groups * width - n_nodes)
        t, weights = np.pad(rule.nodes, spare, "edge"), np.pad(rule.weights, spare)

        shares = np.ascontiguousarray(pieces.splits["share"])
        z = pieces.edge_shares(shares)[:, None]
        constants = list(presence(z, t))
        if order > 1:
            constants += [partner_factors(z * w[:, None], t)[0] for w in (shares, 1.0 - shares)]
        terms = Terms.of(pieces.splits, order, forest.n_players)
        return walk_kernel(width, n_levels, order > 1), [
            upload(pieces.splits),
            upload(pieces.starts, np.int64),
            upload([weights, partner_factors(1.0, t)[1]]),
            upload(np.stack(constants, axis=1)),
            upload(terms.starts, np.int64),
            upload(terms.levels, np.int32),
            upload(forest.targets(pieces.splits, terms), np.int64),
        ]


class _Tables:
    """The CPU plans and fills the tables, once, and the device looks the rows up in them."""

    def __init__(self, job: Job, n_rows: int) -> None:
        self._job, self._steps = job, list[Step]()
        stages = plan(job, max(1, n_rows // _ROWS_PER_CPU_ROW), most_to_walk=0)
        self._stages = [stage for stage in stages if isinstance(stage, TableStage)]
        room = min(_MOST_TABLE_BYTES, free_bytes() / 2)
        if len(self._stages) < len(stages) or sum(s.prepared_bytes for s in self._stages) > room:
            raise refusal(
                f"a background for paths as long as this model's, with up to "
                f"{job.forest.most_players} features: their tables do not fit in {MOST_BITS} bits "
                f"and {room / 10**6:,.0f} MB"
            )

    def run(self, rows: Matrix, pair_weights: Floats | None) -> Floats:
        if pair_weights is not None:  # tables sum over the background before the rows arrive
            raise refusal('trees with both a background and another output than "raw"')
        steps = self._steps = self._steps or [self._fill(stage) for stage in self._stages]
        n_items = max((len(stage.pieces) for stage in self._stages), default=0)
        return run_steps(lambda _: steps, n_items, rows, _count_targets(self._job))

    def _fill(self, stage: TableStage) -> Step:
        stage.is_kept = False  # on the host
        tables = stage.prepare()
        arguments = (
            upload(stage.conditions),
            _upload_words(self._job.forest),
            Literals(*(upload(field, np.int64) for field in stage.literals)),
            upload(tables.starts, np.int64),
            upload(tables.targets, np.int64),
            upload(tables.values),
        )
        return Step(look_up, arguments, 1 / len(self._stages))
