"""Trees on the device: walks for the path-dependent game, and tables for the interventional one."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats, FloatType, Matrix, runs_within
from shapquad.core.game import Game, GameSpec, Solver
from shapquad.cuda.game import DeviceGame, Solve, refusal
from shapquad.cuda.launching import DeviceArray, free_bytes, upload
from shapquad.cuda.running import Step, run_steps
from shapquad.indices import Index
from shapquad.jit.compiling import in_numpy
from shapquad.lazy import cached_property
from shapquad.models.trees import TreeEnsemble
from shapquad.quadrature import Rule
from shapquad.trees.build import forest_of, mirrored_if_possible
from shapquad.trees.cuda.loops import add_leaves, look_up, walk_loop, walk_stack_bytes
from shapquad.trees.flatten import MOST_BITS
from shapquad.trees.forest import Forest, Pieces, cheapest_cut
from shapquad.trees.game import ForestGame
from shapquad.trees.lookup import PatternTables, TableStage
from shapquad.trees.patterns import Literals
from shapquad.trees.plan import plan_stages
from shapquad.trees.soft_tree import partner_factors, path_rule, presence
from shapquad.trees.stages import MANY_LANES, SPLITS_PER_STAGE, Problem
from shapquad.trees.terms import SplitTerms, piece_sizes, subsets_per_split

_MOST_SPLITS_PER_PIECE = 256  # so that even one large tree can be shared among blocks
_MOST_NODES_AT_ONCE = 4
# Splits times rows. A card with a display ends a launch after two seconds, and at about 60
# operations a split, this takes a third of a second at a laptop's 0.1 teraflops in float64.
_SPLITS_PER_LAUNCH = 2**29
# The driver reserves a whole stack for each thread that the card can hold: 5 kB for the usual
# levels with four nodes at once, and 32 kB for the most levels with one. Between the two, the
# levels go up in powers of two, so that few loops are compiled.
_USUAL_LEVELS, _MOST_LEVELS = 64, 1024
# The CPU fills the tables and the device looks rows up, so the plan counts this many as one.
_ROWS_PER_CPU_ROW = 32
_MOST_TABLE_BYTES = 10**9  # which also bounds the time in which the CPU fills them


def build_game(trees: TreeEnsemble, spec: GameSpec) -> Game:
    return mirrored_if_possible(trees, lambda own: DeviceTreeGame(own, spec))


class DeviceTreeGame(DeviceGame):
    """The CPU's game, with the rows taken through the trees on the device."""

    def __init__(self, trees: TreeEnsemble, spec: GameSpec) -> None:
        self._forest = forest = forest_of(trees, spec)
        self._background = background = spec.background
        # Given a base value, the CPU does not predict the background. The device does so instead.
        super().__init__(ForestGame(forest, background, forest.mean), spec.is_guarded, spec.dtype)
        if background is not None:
            self.on_cpu.base_value = background.weights @ self.predict(background.rows)
            self.base_value = self.on_cpu.base_value

    def predict_on_card(self, rows: Matrix) -> Floats:
        forest, step = self._forest, self._adding_leaves
        leaves = run_steps(lambda _: [step], len(forest.roots), rows, forest.n_outputs)
        return forest.constant + leaves

    def prepare_on_card(self, on_cpu: Solver, index: Index, order: int, n_rows: int) -> Solve:
        problem = Problem(self._forest, self._background, index, order, MANY_LANES)
        if self._background is not None:
            return _DeviceLookups(problem, n_rows).run
        walks: dict[FloatType, _DeviceWalks] = {}

        def walk(rows: Matrix, dtype: FloatType) -> Floats:
            if dtype not in walks:
                walks[dtype] = _DeviceWalks(replace(problem, dtype=dtype), n_rows, *self._routing)
            return walks[dtype].run(rows)

        dtype = self._forest.float_type(index, order)
        return lambda rows: self._forest.solve_accurately(partial(walk, rows), dtype)

    @cached_property
    def _routing(self) -> tuple[DeviceArray, DeviceArray]:
        return upload(self._forest.conditions), _upload_words(self._forest)

    @cached_property
    def _adding_leaves(self) -> Step:
        trees = upload(self._forest.splits), upload(self._forest.roots, np.int64)
        return Step(add_leaves, (*self._routing, *trees), 1.0)


def _upload_words(forest: Forest) -> DeviceArray:
    return upload([0] if forest.words is None else forest.words, np.uint32)


class _DeviceWalks:
    """Groups the pieces by their number of nodes, and uploads all that does not depend on rows."""

    def __init__(self, problem: Problem, n_rows: int, *routing: DeviceArray) -> None:
        self.problem, forest, splits = problem, problem.forest, problem.forest.splits
        if (depth := forest.depth + 1) >= _MOST_LEVELS:
            raise refusal(f"paths of {_MOST_LEVELS:,} splits or more, and this has {depth:,}")
        players, which = np.unique(splits["most_players"], return_inverse=True)
        rules = [
            path_rule(problem.index, n_players, problem.order) for n_players in players.tolist()
        ]
        n_nodes = np.array([len(rule.nodes) for rule in rules], np.int64)[which]
        sizes = piece_sizes(splits)
        cost = np.where(splits["size"] > _MOST_SPLITS_PER_PIECE, np.inf, sizes * (1.0 + n_nodes))
        roots = np.flatnonzero(
            cheapest_cut(splits, cost) & (splits["most_players"] >= problem.order)
        )

        self._steps, self._n_items, self._stack_bytes = [], len(roots), 0
        for count in np.unique(n_nodes[roots]).tolist():
            alike = roots[n_nodes[roots] == count]
            # A launch must be short, and its terms and constants pass through the host.
            terms_per_split = subsets_per_split(splits["most_players"][alike] - 1, problem.order)
            work = sizes[alike] * np.maximum(1, count * terms_per_split / 8)
            for run in runs_within(work, min(SPLITS_PER_STAGE, _SPLITS_PER_LAUNCH / n_rows)):
                loop, arguments = self._lay_out(forest.cut(alike[run]), rules[which[alike[0]]])
                share = sizes[alike[run]].sum() / sizes[roots].sum()
                self._steps.append(Step(loop, (*routing, *arguments), share))

    def run(self, rows: Matrix) -> Floats:
        steps, n_targets = self._steps, self.problem.n_targets
        return run_steps(lambda _: steps, self._n_items, rows, n_targets, self._stack_bytes)

    def _lay_out(self, pieces: Pieces, rule: Rule) -> tuple[Any, list[DeviceArray]]:
        forest, order, n_nodes = self.problem.forest, self.problem.order, len(rule.nodes)
        dtype: Any = self.problem.dtype
        splits = pieces.splits
        n_levels = max(_USUAL_LEVELS, 1 << (int(pieces.n_levels) - 1).bit_length())
        n_groups = -(-n_nodes // (_MOST_NODES_AT_ONCE if n_levels == _USUAL_LEVELS else 1))
        width = -(-n_nodes // n_groups)
        self._stack_bytes = max(self._stack_bytes, walk_stack_bytes(width, n_levels, dtype))
        spare = (0, n_groups * width - n_nodes)
        t, weights = np.pad(rule.nodes, spare, "edge"), np.pad(rule.weights, spare)

        shares = np.ascontiguousarray(splits["share"])
        z = pieces.edge_shares(shares)[:, None]
        constants = list(in_numpy(presence)(z, t))
        factors = in_numpy(partner_factors)
        if order > 1:
            constants += [factors(z * w[:, None], t)[0] for w in (shares, 1.0 - shares)]
        terms = SplitTerms.of(splits, order, forest.n_players)
        return walk_loop(width, n_levels, order > 1, dtype), [
            upload(splits),
            upload(np.column_stack([shares, splits["left_value"], splits["right_value"]]), dtype),
            upload(pieces.starts, np.int64),
            upload([weights, factors(1.0, t)[1]], dtype),
            upload(np.stack(constants, axis=1), dtype),
            upload(terms.starts, np.int64),
            upload(terms.levels, np.int32),
            upload(forest.targets(splits, terms), np.int64),
        ]


class _DeviceLookups:
    """The CPU plans and fills the tables, once, and the device looks the rows up in them."""

    def __init__(self, problem: Problem, n_rows: int) -> None:
        self.problem, self._steps, self._most_bundles = problem, list[Step](), 0
        stages = plan_stages(problem, max(1, n_rows // _ROWS_PER_CPU_ROW), most_to_walk=0)
        self._stages = [stage for stage in stages if isinstance(stage, TableStage)]
        room = min(_MOST_TABLE_BYTES, free_bytes() / 2)
        if len(self._stages) < len(stages) or sum(s.prepared_bytes for s in self._stages) > room:
            raise refusal(
                f"a background for paths as long as this model's, with up to "
                f"{problem.forest.most_players} features: their tables do not fit in "
                f"{MOST_BITS} bits and {room / 10**6:,.0f} MB"
            )

    def run(self, rows: Matrix) -> Floats:
        steps = self._steps = self._steps or [self._fill(stage) for stage in self._stages]
        return run_steps(lambda _: steps, self._most_bundles, rows, self.problem.n_targets)

    def _fill(self, stage: TableStage) -> Step:
        stage.is_kept = False  # the host drops its copy
        tables = stage.prepare()
        self._most_bundles = max(self._most_bundles, len(tables.targets))
        arguments = (
            upload(stage.conditions),
            _upload_words(self.problem.forest),
            Literals(*(upload(field, np.int64) for field in stage.literals)),
            PatternTables(*map(upload, tables)),
        )
        return Step(look_up, arguments, 1 / len(self._stages))
