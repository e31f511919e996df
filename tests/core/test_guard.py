"""A model that does something we did not read must raise, whatever is asked of it."""

from dataclasses import replace

import numpy as np
import pytest

import shapquad as sq
from tests import twins
from tests.random_trees import random_ensemble, random_rows

TREES, ROWS = random_ensemble(0), random_rows(0, 500)


def model(error=0.0, seen=None, **fields):
    def own_output(table):
        if seen is not None:
            seen.append(table.n_rows)
        return twins.predict(TREES, table) + error

    return replace(sq.read_model(TREES), own_output=own_output, **fields)


@pytest.mark.parametrize("error", [1e-6, np.nan])
@pytest.mark.parametrize(
    "call",
    [
        lambda e: e(ROWS),
        lambda e: e(ROWS[0]),
        lambda e: e(ROWS, sq.Banzhaf()),
        lambda e: e.interactions(ROWS, 3),
        lambda e: e.strongest_interactions(ROWS),
        lambda e: e.gradient(ROWS),
        lambda e: e.predict(ROWS),
    ],
)
def test_a_mismatch_raises_every_time(error, call):
    call(sq.Explainer(model()))
    explainer = sq.Explainer(model(error))
    for _ in range(2):
        with pytest.raises(sq.AdditivityError, match="does not add up"):
            call(explainer)


def test_the_background_is_checked_too():
    with pytest.raises(sq.AdditivityError):
        sq.Explainer(model(1.0), ROWS)


def test_the_tolerance_fits_the_float_width():
    assert sq.explain(model(1e-6, precision=np.float32), ROWS).exact
    with pytest.raises(sq.AdditivityError):
        sq.explain(model(1e-3, precision=np.float32), ROWS)


def test_the_sample_is_bounded_and_small_calls_stay_watched():
    seen = []
    explainer = sq.Explainer(model(seen=seen))
    explainer(ROWS)
    assert seen == [32]
    for row in ROWS[:300]:
        explainer(row)
    assert seen == [32, 1, 1, 1]
    explainer(ROWS[0].astype(np.float32))  # another kind of input is not trusted yet
    assert len(seen) == 5


def test_it_can_be_turned_off():
    found = sq.explain(model(1.0), ROWS, check_additivity=False)
    np.testing.assert_array_equal(found.values, sq.explain(TREES, ROWS).values)


def test_a_registered_reader_reads_subclasses_too():
    class Library:
        pass

    class Fitted(Library):
        pass

    sq.register_reader(Library, lambda fitted: TREES)
    np.testing.assert_array_equal(sq.explain(Fitted(), ROWS).values, sq.explain(TREES, ROWS).values)
