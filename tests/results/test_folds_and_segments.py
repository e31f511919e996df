"""Joining folds, splitting into segments, and importance with weights and intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import shapquad as sq
from shapquad.data.convert import as_dense
from shapquad.results.origins import Origin
from tests.results import examples
from tests.results.examples import VALUES, applicants, as_sparse, crowd, explanation, with_classes
from tests.results.test_storage import assert_same

FOLDS = [np.array([3, 0]), np.array([2]), np.array([1])]


@pytest.mark.parametrize("container", examples.CONTAINERS)
@pytest.mark.parametrize("store", [np.asarray, as_sparse])
def test_folds_make_the_whole_again(container, store):
    whole = with_classes("abc", container)
    whole = replace(whole, values=store(whole.values.astype(np.float32)))
    joined = sq.concat([whole[rows] for rows in FOLDS], positions=FOLDS)
    assert_same(joined, whole[np.arange(4)])


def test_rows_keep_their_labels_base_values_and_models():
    first = applicants(origins=(Origin("A", "1"),))
    second = replace(first + 1, scale=first.scale, origins=(Origin("B", "2"),))
    joined = sq.concat([first[[3, 0]], second[[2, 1], ::-1], first[:0]]).reindex(first.row_index)
    assert_array_equal(joined.values, VALUES)
    pd.testing.assert_frame_equal(joined.data, first.data)
    assert joined.base_values.tolist() == [10, 11, 11, 10]
    assert [joined.origins[at].model_name for at in joined.row_origins] == list("ABBA")
    assert (joined.model_name, joined[1].model_name, joined[1].row_origins) == (
        "A and B",
        "B",
        None,
    )
    assert (joined - first)[1].model_name == "B and A"
    with pytest.raises(ValueError, match="No row has the label 7"):
        joined.reindex([7])
    with pytest.raises(ValueError, match="Several rows have the label 40"):
        sq.concat([first, first]).reindex([40])


def test_the_worst_accuracy_is_carried():
    def sampled(share):
        reason = f"sampled, with standard errors of up to {share}% of a row's largest value"
        fields = {"inexact_reason": reason, "method": "sampling", "error_bound": None}
        return applicants(standard_errors=abs(VALUES), **fields)

    joined = sq.concat([applicants(), sampled(9), sampled(12), sampled(0.5)])
    assert (joined.inexact_reason, joined.method) == (sampled(12).inexact_reason, "sampling")
    assert joined.error_bound is None
    assert_array_equal(joined.standard_errors[:8], np.vstack([0 * VALUES, abs(VALUES)]))


def test_categories_of_different_folds_keep_their_order():
    def fold(levels):
        data = pd.DataFrame({"x0": pd.Categorical(levels, levels, ordered=True)})
        return explanation(np.zeros((len(levels), 1)), data)

    grades = sq.concat([fold(["low", "high"]), fold(["low", "middle", "high"])]).data["x0"]
    assert (list(grades.cat.categories), grades.cat.ordered) == (["low", "middle", "high"], True)


def test_models_may_have_different_pairs():
    first, second = examples.pairs(), examples.pairs(subsets=[(0, 2), (1, 2)])
    joined = sq.concat([first, second])
    assert joined.subsets == [(0, 1), (0, 2), (1, 2)]
    assert_allclose(joined.to_matrix(), np.vstack([first.to_matrix(), second.to_matrix()]))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (applicants(scale="probability"), "scales: prediction and probability"),
        (applicants(index=sq.Banzhaf()), "indices: Shapley and Banzhaf"),
        (applicants(game="interventional"), "games"),
        (applicants()[:, :2], r"features: only one has \['Age'\]"),
        (applicants(output_names=["bad"]), "classes or targets"),
        (with_classes("ab"), "classes or targets"),
        (applicants("polars"), "kinds of data: pandas.DataFrame and polars.DataFrame"),
        (applicants(values=VALUES.astype(np.float32)), "precisions"),
        (examples.pairs(), "kinds"),
    ],
)
def test_unlike_results_are_refused_with_the_cause(other, cause):
    with pytest.raises(ValueError, match=f"results 0 and 1, with different {cause}"):
        sq.concat([applicants(), other])


@pytest.mark.parametrize("store", [np.asarray, as_sparse])
def test_float32_stays(store):
    values = store(VALUES.astype(np.float32))
    result = applicants(values=values, standard_errors=abs(values))
    changed = [result[1:, :2], np.float64(2) * result + 1, result - result, result + applicants()]
    assert {own.precision for own in changed} == {"float32"}
    assert {own.standard_errors.dtype.name for own in changed} == {"float32"}


@pytest.mark.parametrize("store", [np.asarray, as_sparse])
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_importance_and_its_interval_follow_their_definitions(store, outputs):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 2, *outputs)) * (rng.random((60, 2, *outputs)) < 0.7)
    result, weights = explanation(store(values)), rng.gamma(2, size=60)
    sizes = abs(as_dense(values)).reshape(60, 2, -1).sum(axis=2)

    table = result.importance(confidence=0.9).sort_values("feature")
    bounds = stats.t.interval(0.9, 59, sizes.mean(axis=0), stats.sem(sizes))
    assert_allclose(table[["lower", "upper"]].T, bounds)

    table = result.importance(weights=weights, confidence=0.9).sort_values("feature")
    means, count = np.average(sizes, 0, weights), weights.sum() ** 2 / (weights**2).sum()
    variance = (weights**2) @ (sizes - means) ** 2 / weights.sum() ** 2 * count / (count - 1)
    assert_allclose(table["importance"], means)
    assert_allclose(
        table[["lower", "upper"]].T, stats.t.interval(0.9, count - 1, means, variance**0.5)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "one entry for each of the 4 rows"),
        ({"weights": [1, -1, 1, 1]}, "position 1 is -1"),
        ({"weights": "Income"}, "position 1 is nan"),
        ({"weights": [0] * 4}, "all zero"),
        ({"weights": "Job"}, "must be numbers"),
        ({"weights": "exposure"}, r"as in frame\['exposure'\]"),
        ({"weights": pd.Series(1, [10, 20, 30, 40])}, "reindex"),
        ({"confidence": 95}, "such as 0.95"),
    ],
)
def test_bad_weights_and_levels_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        applicants().importance(**options)


@pytest.mark.parametrize("container", examples.CONTAINERS)
def test_split_by_a_column_of_the_data(container):
    result = applicants(container)

    def rows(*arguments):
        return [(label, own.tolist()) for label, own in result.split(*arguments).rows.items()]

    assert rows("Job") == [("fixed", [1, 3]), ("freelance", [0]), ("missing", [2])]
    assert rows("Age", [30, 50]) == [
        ("under 30", [3]),
        ("30 to under 50", [0, 2]),
        ("50 and over", [1]),
    ]
    assert rows("Age", 2) == [("under 46", [0, 3]), ("46 and over", [1, 2])]
    assert rows([True, False, True, True]) == [(False, [1]), (True, [0, 2, 3])]
    assert rows(pd.Categorical(list("abab"), list("cba"))) == [("b", [1, 3]), ("a", [0, 2])]
    assert_array_equal(result.split("Job")["fixed"].values, VALUES[[1, 3]])


def test_an_amount_needs_bins():
    with pytest.raises(ValueError, match="bins=4"):
        crowd().split("Income")


def test_segments_side_by_side_take_the_weights_of_the_whole():
    result = crowd()
    exposure = result.data["lat"].abs()
    table = sq.compare(result.split("Owner"), weights=exposure, confidence=0.95)
    owners = result.data["Owner"]
    alone = result[owners].importance(weights=exposure[owners], confidence=0.95)
    assert list(table) == [
        "feature",
        *(f"{o}{e}" for o in (False, True) for e in ("", "_lower", "_upper")),
    ]
    assert_allclose(table.iloc[:, 4:], alone.iloc[:, 1:])


def test_models_side_by_side_may_read_different_features():
    small = explanation(VALUES[:, :1], feature_names=["Age"])
    table = sq.compare({"all": applicants(), "small": small, "cut": applicants()[:, ["Job"]]})
    table = table.set_index("feature")
    assert table["small"].to_dict() == {"Age": 1.125, "Income": 0, "Job": 0}
    assert table["cut"].isna().to_dict() == {"Age": True, "Income": True, "Job": False}
    with pytest.raises(ValueError, match=r"Cannot compare 'a'.*prediction.*'b'.*probability"):
        sq.compare({"a": applicants(), "b": applicants(scale="probability")})
