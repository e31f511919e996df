"""The chosen rule meets its tolerance, whether Python or a compiled loop asks for it."""

import numpy as np
import pytest

import shapquad as sq
from shapquad.jit.compiling import in_numpy
from shapquad.products.factors import KERNEL_CODES, add_distance
from shapquad.products.node_counts import RuleChooser, smallest_rule


@pytest.mark.parametrize("loss", [1e-4, 0.01, 0.5])
def test_the_rule_meets_its_tolerance_with_few_nodes(loss):
    rule = RuleChooser(sq.Shapley(), 1e-10, 400).rule_for(400 * loss, 0.0)
    exact = (1 - (1 - loss) ** 400) / (400 * loss)
    assert abs(rule.weights @ (1 - loss * rule.nodes) ** 399 - exact) < 1e-10
    assert len(rule.nodes) < 60


def test_a_tolerance_of_zero_takes_the_exact_rule():
    assert len(RuleChooser(sq.Shapley(), 0.0, 400).rule_for(0.1, 0.0).nodes) == 200


def test_a_loop_resumes_with_larger_rules_where_it_stopped():
    spreads, done = [0.1, 90.0, 0.1], []

    def loop(rules, position, most_operations):
        if in_numpy(smallest_rule)(rules, 399, spreads[position], 0.0) < 0:
            return position, True
        done.append(position)
        return position + 1, False

    RuleChooser(sq.Shapley(), 1e-10, 400).run(loop, len(spreads))
    assert done == [0, 1, 2]


@pytest.mark.parametrize(
    ("kernel", "expected"), [("rbf", [1, 19]), ("laplacian", [1, 7]), ("chi2", [1, 4.6])]
)
def test_distances_can_be_taken_in_numpy(kernel, expected):
    rows, centres = np.array([0.0, 4.0]), np.array([0.0, 1.0])
    found = in_numpy(add_distance)(1.0, KERNEL_CODES[kernel], 2.0, rows, centres)
    np.testing.assert_allclose(found, expected)
