import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shapquad.jit import vectors
from shapquad.jit.vector_maths import decay
from shapquad.jit.vectors import add_where, load, store


@numba.njit
def decays(y):
    kept, lost = np.empty_like(y), np.empty_like(y)
    for at in range(0, len(y), 8):
        first, second = decay(load(y, at, 8))
        store(kept, at, first)
        store(lost, at, second)
    return kept, lost


def test_decay_is_as_accurate_as_its_argument():
    y = np.r_[
        np.geomspace(1e-300, 700, 4000), np.linspace(-700, 700, 4000), np.linspace(0, 3, 8000)
    ]
    kept, lost = decays(y)
    allowed = np.finfo(float).eps * (2 + abs(y))
    assert (abs(kept / np.exp(-y) - 1) <= allowed).all()
    assert (abs(lost + np.expm1(-y)) <= allowed * abs(lost)).all()


def test_decay_at_its_ends():
    kept, lost = decays(np.array([0, 710, 1e4, 1e300, np.inf, np.nan, 708, 1e-320]))
    assert_array_equal(kept[:6], [1, 0, 0, 0, 0, 0])
    assert_array_equal(lost, [0, 1, 1, 1, 1, 1, 1, 1e-320])
    assert_allclose(kept[6], np.exp(-708), rtol=1e-13)


@pytest.mark.parametrize("doubles", [4, 8])
def test_add_where_is_the_same_with_and_without_masks(monkeypatch, doubles):
    monkeypatch.setattr(vectors, "doubles_per_register", lambda: doubles)

    @numba.njit
    def add(mask, totals, addends):
        store(totals, 0, add_where(mask, load(totals, 0, 64), load(addends, 0, 64)))
        store(totals, 0, add_where(mask >> 32, load(totals, 0, 32), 0.5))

    totals, addends = np.random.default_rng(0).normal(size=(2, 64))
    bits = (mask := -0x123456789ABCDEF1) >> np.arange(64) & 1
    expected = totals + bits * addends + 0.5 * np.append(bits[32:], np.zeros(32))
    add(mask, totals, addends)
    assert_array_equal(totals, expected)
