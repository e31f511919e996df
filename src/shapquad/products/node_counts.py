"""Chooses the fewest quadrature nodes that are certain to suffice for a product game.

`quadrature.certificate` bounds a rule's error by two numbers that a loop gets almost for free. With
m = max(|o|, |z|) for each player, they are the *spread*, sum(|o - z| / m), and the *log scale*,
sum(log m). Python asks `RuleChooser.rule_for`. A compiled loop is run by `RuleChooser.run`, and
calls `smallest_rule` for each game.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints
from shapquad.core.threads import finish_step
from shapquad.indices import Index
from shapquad.jit.compiling import in_numpy, inlined
from shapquad.quadrature import Rule, certificate, exact_node_count

# Nine rules cover a spread of up to 3. Most models need no more, and larger rules are slow to make.
_FIRST_LENGTH, _EXTENSION = 9, 3
_EVERY_DEGREE = np.iinfo(np.int64).max
_ROUNDING_OF_A_NODE = 2e-15  # by which a node and its mirror image may miss adding up to 1
_NANOSECONDS_PER_OPERATION = 1.7  # one vector of factors at one node, with AVX-512


class RuleSequence(NamedTuple):
    """Rules of growing size. Rule i is `nodes[starts[i]:starts[i + 1]]`, with its `weights`.

    Rule i is exact up to `degrees[i]`. Beyond that, it is within the tolerance if
    slopes[i] * spread + log scale <= allowances[i].

    For complex factors, a node also stands for its mirror image if the rule has that, as `phases`
    explains. `mirror_weights` are the images' weights, times -(-1)^order.
    """

    starts: Ints
    nodes: Floats
    odds: Floats  # t / (1 - t)
    odds_squared: Floats
    odds_cubed: Floats
    fourth_powers: Floats  # (1 - t)^4
    weights: Floats
    mirror_weights: Floats
    degrees: Ints
    slopes: Floats
    allowances: Floats


@inlined
def smallest_rule(rules: RuleSequence, degree: int, spread: float, log_scale: float) -> int:
    """The first rule that is exact or certified, or -1. A product below 1 counts as 1."""
    excess = log_scale if log_scale > 0.0 else 0.0
    for rule in range(len(rules.degrees)):
        is_certified = rules.slopes[rule] * spread + excess <= rules.allowances[rule]
        if is_certified or degree <= rules.degrees[rule]:
            return rule
    return -1


_smallest_rule_in_python = in_numpy(smallest_rule)


def operations_per_call() -> int:
    """How many times a loop may take a vector through a node before it returns to Python."""
    return max(1, int(budgets.STEP_NANOSECONDS / _NANOSECONDS_PER_OPERATION))


@dataclass(frozen=True)
class RuleChooser:
    """The rules for an index of subsets of size `order`, in games of up to `n_players` players.

    Attributes:
        tolerance: The error allowed in a product of at most 1. With 0, only exact rules are chosen.
    """

    index: Index
    tolerance: float
    n_players: int
    order: int = 1
    has_complex_factors: bool = False

    def is_always_exact(self) -> bool:
        return _sequence(self, 1).degrees[0] >= self.n_players - self.order

    def rule_for(self, spread: float, log_scale: float) -> Rule:
        """The smallest rule that suffices for all games within these bounds."""
        rules, rule = self.search(spread, log_scale)
        chosen = slice(*rules.starts[rule : rule + 2])
        return Rule(rules.nodes[chosen], rules.weights[chosen])

    def search(self, spread: float, log_scale: float) -> tuple[RuleSequence, int]:
        """A sequence that is long enough for these bounds, and the first rule that suffices."""
        length, degree = _FIRST_LENGTH, self.n_players - self.order
        while True:
            rules = _sequence(self, length)
            if (rule := _smallest_rule_in_python(rules, degree, spread, log_scale)) >= 0:
                return rules, rule
            length += _EXTENSION

    def run(self, loop: Callable[[RuleSequence, int, int], tuple[int, bool]], end: int) -> None:
        """Call `loop(rules, position, most_operations)` until it has done positions 0 to `end`.

        The loop returns the position at which it stopped, and whether `smallest_rule` found none.
        In that case the next call gets a longer sequence.
        """
        position, length = 0, _FIRST_LENGTH
        while position < end:
            reached, needs_more = loop(_sequence(self, length), position, operations_per_call())
            finish_step((reached - position) / (end - position))
            position, length = reached, length + _EXTENSION * needs_more


@lru_cache(maxsize=64)
def _sequence(chooser: RuleChooser, length: int) -> RuleSequence:
    """The first `length` rules, or fewer if one of them is exact for every game."""
    index, tolerance = chooser.index, chooser.tolerance
    n_nodes, most_nodes = 0, exact_node_count(chooser.n_players, chooser.order)
    is_one_point = len(index.rule(2).nodes) == 1  # then the rule is the measure
    step = 2 if chooser.has_complex_factors and _is_symmetric(index.rule(2)) else 1
    rules, degrees, certificates = [], [], []
    for _ in range(length):
        # Growing by a sixth wastes at most a sixth of the nodes, and keeps long sequences cheap.
        n_nodes = min(n_nodes + step * max(1, n_nodes // (6 * step)), most_nodes)
        rules.append(_with_mirror_weights(index.rule(n_nodes), chooser))
        degrees.append(_EVERY_DEGREE if is_one_point else 2 * n_nodes - 1)
        given = n_nodes, tolerance, chooser.has_complex_factors
        certificates.append(certificate(*given) if tolerance else (0.0, -np.inf))
        if is_one_point or n_nodes == most_nodes:
            break
    nodes, weights, mirror_weights = np.concatenate(rules, axis=1)
    slopes, allowances = np.array(certificates).T.copy()
    odds = nodes / (1 - nodes)
    return RuleSequence(
        starts=np.cumsum([0] + [rule.shape[1] for rule in rules]),
        nodes=nodes,
        odds=odds,
        odds_squared=odds**2,
        odds_cubed=odds**3,
        fourth_powers=(1 - nodes) ** 4,
        weights=weights,
        mirror_weights=mirror_weights,
        degrees=np.array(degrees),
        slopes=slopes,
        allowances=allowances,
    )


def _is_symmetric(rule: Rule) -> bool:
    return bool(abs(rule.nodes + rule.nodes[::-1] - 1).max() <= _ROUNDING_OF_A_NODE)


def _with_mirror_weights(rule: Rule, chooser: RuleChooser) -> Floats:
    """Nodes, weights and mirror weights. The nodes that others stand for are left out."""
    n_images = len(rule.nodes) // 2 if chooser.has_complex_factors and _is_symmetric(rule) else 0
    mirror_weights = np.zeros(len(rule.nodes))
    mirror_weights[:n_images] = -((-1) ** chooser.order) * rule.weights[::-1][:n_images]
    return np.stack([*rule, mirror_weights])[:, : len(rule.nodes) - n_images]
