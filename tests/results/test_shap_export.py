import matplotlib
import numpy as np
import pytest
import shap
from matplotlib import pyplot
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from tests.results.examples import CONTAINERS, applicants, crowd, explanation, pairs, with_classes

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("ignore")

PLOTS = {
    "waterfall": lambda e: shap.plots.waterfall(e[0], show=False),
    "bar": lambda e: shap.plots.bar(e, show=False),
    "bar of a row": lambda e: shap.plots.bar(e[0], show=False),
    "beeswarm": lambda e: shap.plots.beeswarm(e, show=False),
    "violin": lambda e: shap.plots.violin(e, show=False),
    "heatmap": lambda e: shap.plots.heatmap(e, show=False),
    "scatter": lambda e: [shap.plots.scatter(e[:, j], color=e, show=False) for j in range(4)],
    "force": lambda e: shap.plots.force(e[0], matplotlib=True, show=False),
    "decision": lambda e: shap.plots.decision(e.base_values[0], e.values, e.data, show=False),
}


def sparse_example():
    values = sparse.random_array((30, 4), density=0.5, format="csr", rng=0)
    return explanation(values, values)


@pytest.mark.parametrize("make", [lambda: crowd(30), sparse_example], ids=["frame", "sparse"])
@pytest.mark.parametrize("plot", PLOTS)
def test_shaps_plots_draw_it(make, plot):
    PLOTS[plot](make().to_shap())
    assert any(ax.has_data() for ax in pyplot.gcf().axes)
    pyplot.close("all")


@pytest.mark.parametrize("container", CONTAINERS)
def test_text_is_shown_and_numbers_are_kept(container):
    exported = applicants(container).to_shap()
    assert type(exported) is shap.Explanation
    assert exported.display_data[:, 1].tolist() == ["freelance", "fixed", "missing", "fixed"]
    assert_array_equal(exported.data[:, 0], [129, np.nan, 1234567.8, 0.25])
    assert "Job" in shap.plots.force(exported).html()


@pytest.mark.parametrize("labels", ["ab", "abc", "abcd"])
def test_classes_and_features_keep_their_axes_whatever_the_shape(labels):
    result = with_classes(labels)[:3]
    exported = result.to_shap()
    assert_array_equal(exported[:, :, "b"].values, result.values[:, :, 1])
    assert_array_equal(exported[:, "Job"].values, result.values[:, 1])


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_interactions(outputs):
    result = pairs(outputs)
    exported = result.to_shap()
    assert_array_equal(exported.values, result.to_matrix())
    assert_array_equal(exported[1].base_values, result.base_values[1])


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_slice_of_the_features_still_adds_up(outputs):
    rows = np.random.default_rng(0).normal(size=(30, 4))
    model = DecisionTreeRegressor().fit(rows, (rows[:, :outputs] + rows[:, 3:]).squeeze())
    whole = sq.explain(model, rows)
    exported = whole[:, [2, 0]].to_shap()
    assert exported.feature_names == ["x2", "x0", "Other features"]
    np.testing.assert_array_equal(exported.values[:, :2], whole.values[:, [2, 0]])
    np.testing.assert_array_equal(exported.base_values, whole.base_values)
    np.testing.assert_allclose(exported.base_values + exported.values.sum(1), model.predict(rows))
