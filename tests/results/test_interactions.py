import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.results.examples import pairs, triples


@pytest.mark.parametrize("outputs", [(), (3,)])
@pytest.mark.parametrize("aggregated", [False, True])
def test_matrix_follows_its_definition(outputs, aggregated):
    result = pairs(outputs, aggregated)
    expected = np.zeros((4, 3, 3, *outputs))
    for place, subset in enumerate(result.subsets):
        expected[:, subset[0], subset[-1]] = result.values[:, place] / len(subset)
        expected[:, subset[-1], subset[0]] = result.values[:, place] / len(subset)
    for j in range(0 if aggregated else 3):
        expected[:, j, j] = result.feature_values[:, j] - expected[:, j].sum(axis=1)
    assert_allclose(result.to_matrix(), expected)


def test_matrix_without_any_pair_is_diagonal():
    result = pairs(subsets=[], values=np.zeros((4, 0)))
    assert_array_equal(result.to_matrix(), result.feature_values[:, :, None] * np.eye(3))


def test_matrix_refusals():
    with pytest.raises(ValueError, match=r"\(4, 1000000, 1000000\).* 32,000.0 GB"):
        pairs(feature_names=range(10**6)).to_matrix()
    with pytest.raises(ValueError, match="order=2"):
        triples().to_matrix()


def test_slicing_by_row_and_class():
    result = pairs((3,), output_names=list("abc"))
    assert_array_equal(result[1:3, :, "c"].to_matrix(), result.to_matrix()[1:3, :, :, 2])


def test_subsets_by_name():
    result = pairs()
    assert result.subset_names == [("Income", "Job"), ("Job", "Age")]
    assert_array_equal(result.of("Age", "Job"), result.values[:, 1])
    assert_array_equal(result.of("Age", "Income"), np.zeros(4))
    for names in (["Age"], ["Age", "Age"]):
        with pytest.raises(ValueError, match="2 distinct features"):
            result.of(*names)


def test_strongest_sums_outputs_and_skips_smaller_subsets():
    result = pairs((2,), aggregated=True)
    sizes = np.abs(result.values[:, 3:]).mean(axis=0).sum(axis=1)
    frame = result.strongest().to_frame()
    assert_allclose(frame["strength"], sorted(sizes, reverse=True))
    assert tuple(frame.iloc[0, :2]) == result.subset_names[3 + sizes.argmax()]


def test_a_binary_classifier_is_not_counted_twice():
    result = pairs((2,), output_names=["no", "yes"], is_classifier=True)
    assert result.strongest().output_names == ["yes"]
    assert_allclose(result.strongest(1).strengths, np.abs(result.values[:, :, 1]).mean(0).max())


def test_frames():
    result = pairs((2,), aggregated=True, output_names=["a", "b"])
    assert_array_equal(result.to_frame()["Job & Age_b"], result.values[:, 4, 1])
    long = result.to_frame(long=True)
    line = long.query("feature_1 == 'Job' and feature_2.isna() and output_name == 'b'")
    assert line["value"].to_dict() == dict(
        zip(result.row_index, result.values[:, 1, 1], strict=True)
    )
