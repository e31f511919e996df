from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.text import Text
from numpy.testing import assert_allclose

import shapquad as sq
from shapquad import plots
from tests.results import examples
from tests.results.examples import VALUES, applicants, as_sparse, crowd, explanation, with_classes

pytestmark = pytest.mark.filterwarnings("error")

EVERY_PLOT = {
    "waterfall": lambda ax=None, **fields: plots.waterfall(applicants(**fields), ax=ax),
    "bar": lambda ax=None, **fields: plots.bar(applicants(**fields), ax=ax),
    "pair bar": lambda ax=None, **fields: plots.bar(examples.pairs(**fields), ax=ax),
    "beeswarm": lambda ax=None, **fields: plots.beeswarm(applicants(**fields), ax=ax),
    "dependence": lambda ax=None, **f: plots.dependence(applicants(**f), 0, color=1, ax=ax),
    "heatmap": lambda ax=None, **f: plots.interaction_heatmap(examples.pairs(**f), ax=ax),
    "curve": lambda ax=None, **fields: plots.credit_curve(examples.curve(**fields), ax=ax),
}


def words(ax):
    ax.figure.draw_without_rendering()
    return " ".join(" ".join(text.get_text().split()) for text in ax.figure.findobj(Text))


def labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def dots(ax):
    return np.vstack([c.get_offsets() for c in ax.collections if isinstance(c, PathCollection)])


@pytest.mark.parametrize("plot", EVERY_PLOT)
def test_plots_use_the_given_axes_and_say_what_they_show(plot):
    settings = dict(matplotlib.rcParams)
    figure, (ax, other) = pyplot.subplots(1, 2)
    fields = {"scale": "log-odds", "output_names": ["bad"], "is_classifier": True}
    assert EVERY_PLOT[plot](ax, inexact_reason="it is sampled", **fields) is ax
    assert "log-odds, class bad" in words(ax)
    assert "Not exact: it is sampled" in words(ax)
    assert pyplot.get_fignums() == [figure.number]
    assert not other.has_data()
    assert dict(matplotlib.rcParams) == settings


@pytest.mark.parametrize("plot", EVERY_PLOT)
def test_awkward_names_survive_and_fit(plot):
    names = ["$\\bad{$ in $", "_x $^$", "a very long name " * 20 + "THE END"]
    ax = EVERY_PLOT[plot](feature_names=names, output_names=["$\\worse$"])
    assert "$\\bad{$ in $" in words(ax)  # as TeX, this would not even draw
    assert "_x $^$" in words(ax)
    assert plot == "dependence" or "THE END" in words(ax)
    drawn, page = ax.get_tightbbox(), ax.figure.bbox.padded(1)
    assert page.contains(*drawn.min)
    assert page.contains(*drawn.max)


@pytest.mark.parametrize("store", [np.asarray, as_sparse])
def test_waterfall_steps_from_base_to_output(store):
    ax = plots.waterfall(applicants(values=store(VALUES)), 0, top=1)
    assert labels(ax.yaxis) == ["Base value", "Job = freelance", "2 other features", "Output"]
    assert [(bar.get_x(), bar.get_width()) for bar in ax.patches] == [(10, -2), (8, 1.5)]
    assert "9.50" in words(ax)
    assert "Row 40" in ax.get_title("left")


@pytest.mark.parametrize("store", [np.asarray, as_sparse])
def test_waterfall_of_relativities_multiplies_up_to_the_output(store):
    result = applicants(values=store(VALUES), standard_errors=store(abs(VALUES) / 20))
    ax = plots.waterfall(result.with_scale("$\\log{$"), relativities=True)
    ends = [bar.get_x() + bar.get_width() for bar in ax.patches]
    assert_allclose(ends, np.exp([8, 9, 9.5]))
    assert ax.get_xscale() == "log"
    for text in ("\N{MULTIPLICATION SIGN}2.718", "13,360", "exp($\\log{$)", "standard error"):
        assert text in words(ax)
    with pytest.raises(ValueError, match="need a log scale"):
        plots.waterfall(applicants(log_rate=0.0), relativities=True)


def test_waterfall_of_some_features_still_ends_at_the_output():
    ax = plots.waterfall(applicants()[0, "Age"])
    assert [(bar.get_x(), bar.get_width()) for bar in ax.patches] == [(10, 1), (11, -1.5)]


def test_waterfall_claims_no_output_that_it_does_not_know():
    assert "Output" not in labels(plots.waterfall(applicants(index=sq.Banzhaf())).yaxis)
    assert "standard error" in words(plots.waterfall(applicants(standard_errors=VALUES**2)))


def test_a_binary_classifier_shows_its_positive_class():
    result = with_classes(["no", "yes"])
    for plot in (plots.waterfall, plots.bar, plots.beeswarm, lambda e: plots.dependence(e, "Age")):
        assert "class yes" in words(plot(result))
    assert_allclose([bar.get_width() for bar in plots.bar(result).patches], [2.25, 1.125, 0.75])


def test_several_classes_need_a_name_or_are_stacked():
    result = with_classes(range(1, 11))
    with pytest.raises(ValueError, match="output_name"):
        plots.beeswarm(result)
    assert plots.waterfall(result, output_name=1).patches[0].get_width() == -2
    ax = plots.bar(result)
    assert ax.get_legend().get_texts()[-1].get_text() == "4 others"
    assert max(bar.get_x() + bar.get_width() for bar in ax.patches) == 55 * 1.125


def test_beeswarm_puts_every_value_in_its_row():
    result = crowd()
    ax = plots.beeswarm(result)
    assert labels(ax.yaxis) == result.feature_names
    x, y = dots(ax).T
    for feature in range(4):
        assert_allclose(np.sort(x[np.rint(y) == feature]), np.sort(result.values[:, feature]))
    assert "missing" in words(ax)


def test_beeswarm_colours_follow_the_data():
    data = np.random.default_rng(0).normal(size=(50, 1))
    swarm = plots.beeswarm(explanation(-data, data)).collections[0]
    assert_allclose(swarm.get_array()[swarm.get_offsets()[:, 0].argsort()], np.linspace(1, 0, 50))


def test_beeswarm_colours_many_dates_from_early_to_late():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=50)})
    swarm = plots.beeswarm(explanation(np.arange(50.0)[:, None], days)).collections[0]
    assert_allclose(swarm.get_array()[swarm.get_offsets()[:, 0].argsort()], np.linspace(0, 1, 50))


def test_samples_keep_outliers_and_rare_categories_and_say_so():
    result = crowd(20_000)
    result.data.loc[77, "Job"], result.values[77, 1] = "rare", 0.0
    for ax, axis in (
        (plots.beeswarm(result["Job"], max_points=100), 0),
        (plots.dependence(result, "Job", max_points=100), 1),
    ):
        drawn = dots(ax)[:, axis]
        assert len(drawn) < 300
        assert (drawn.min(), drawn.max()) == (result.values[:, 1].min(), result.values[:, 1].max())
        assert "sample of 100 of the 20,000 rows" in words(ax)
    assert 0.0 in drawn


def test_dependence_gives_missing_values_a_place():
    result = crowd()
    ax = plots.dependence(result, "Income", color="Income")
    x, y = dots(ax).T
    missing = result.data["Income"].isna()
    assert labels(ax.xaxis)[-1] == "missing"
    assert_allclose(np.sort(y[x > result.data["Income"].max()]), np.sort(result.values[missing, 0]))
    assert set(zip(x, y, strict=True)) >= set(
        zip(result.data["Income"][~missing], result.values[~missing, 0], strict=True)
    )


def test_dependence_marks_each_categorys_mean():
    result = crowd()
    ax = plots.dependence(result, "Job")
    means = pd.Series(result.values[:, 1]).groupby(result.data["Job"].fillna("missing")).mean()
    assert labels(ax.xaxis) == ["fixed", "freelance", "part time", "missing"]
    bars = [c.get_segments()[0][0, 1] for c in ax.collections if isinstance(c, LineCollection)]
    assert_allclose(bars, means[labels(ax.xaxis)])


@pytest.mark.parametrize(
    ("column", "last"),
    [
        ([np.nan] * 40, "missing"),
        ([5.0] * 40, "5"),
        ([*range(38), np.inf, -np.inf], "inf"),
        ([f"level {i}" for i in range(40)], "26 others"),
        (pd.Categorical(["low", "high"] * 20, ["low", "high"]), "high"),
    ],
)
def test_odd_columns_lose_no_row(column, last):
    result = explanation(np.zeros((40, 1)), pd.DataFrame({"a": column}))
    ax = plots.dependence(result, 0, color=0)
    assert labels(ax.xaxis)[-1] == last
    assert np.isfinite(dots(ax)).sum() == np.isfinite(dots(plots.beeswarm(result))).sum() == 80


def test_heatmap_tells_zero_from_unknown():
    result = examples.pairs(values=np.tile([[1.0, -3.0]], (4, 1)))
    ax = plots.interaction_heatmap(result)
    assert (labels(ax.xaxis), labels(ax.yaxis)) == (["Job", "Age"], ["Age", "Income"])
    assert ax.collections[0].get_array().tolist() == [[3, None], [1, 0]]
    ax = plots.interaction_heatmap(result.strongest())
    assert ax.collections[0].get_array().tolist() == [[3, None], [1, None]]
    assert "not among the 2 strongest" in words(ax)


def test_curve_shows_nodes_and_values():
    curve = examples.curve()
    ax = plots.credit_curve(curve, 0, features=["Job"])
    assert_allclose(ax.lines[-1].get_ydata(), -6 * curve.t**2)
    assert_allclose(dots(ax), np.column_stack([curve.nodes, -6 * curve.nodes**2]))
    assert "2.00 Job = freelance" in words(ax)


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: plots.bar(VALUES), TypeError, "not numpy.ndarray. Pass what sq.explain"),
        (lambda: plots.beeswarm(applicants()[:0]), ValueError, "no rows"),
        (lambda: plots.bar(applicants(), top=0), ValueError, "top must be"),
        (lambda: plots.waterfall(applicants(), [0, 1]), ValueError, "one row"),
        (lambda: plots.dependence(crowd(), "Place"), ValueError, "group of columns"),
        (lambda: plots.interaction_heatmap(examples.triples()), ValueError, "plots.bar"),
        (
            lambda: plots.dependence(replace(applicants(), feature_names=[2, 1, 0]), 0),
            ValueError,
            "a name or a position",
        ),
    ],
)
def test_refusals_leave_no_figure(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
    assert not pyplot.get_fignums()


def test_amounts_get_separators_and_a_callers_log_axis_stays():
    result = applicants(values=1e5 * VALUES)
    ax = plots.bar(result, ax=plots.bar(result))
    assert "100,000" in labels(ax.xaxis)
    _, ax = pyplot.subplots(subplot_kw={"xscale": "log"})
    data = np.logspace(0, 6, 20)[:, None]
    assert "10^{2}" in words(plots.dependence(explanation(data, data), 0, ax=ax))


def test_bars_side_by_side_show_the_tables_numbers():
    segments = crowd().split("Owner")
    ax = plots.bar(segments, weights=np.arange(300), confidence=0.9, top=3)
    table = sq.compare(segments, weights=np.arange(300), confidence=0.9)[:3]
    assert labels(ax.yaxis) == table["feature"].tolist()
    assert_allclose([bar.get_width() for bar in ax.patches], [*table["False"], *table["True"]])
    whiskers = np.array(ax.collections[1].get_segments())[:, :, 0]
    assert_allclose(whiskers, table[["True_lower", "True_upper"]])
    for text in ("Weighted mean", "90% confidence", f"True ({len(segments[True])} rows)"):
        assert text in words(ax)
    assert "90% confidence" in words(plots.bar(with_classes("abc"), confidence=0.9))


def test_dependence_picks_the_feature_that_modifies_the_effect():
    x, noise, modifier = np.random.default_rng(0).normal(size=(3, 500))
    data = pd.DataFrame({"x0": x, "x1": x + noise / 5, "x2": modifier > 0, "x3": noise})
    additive = explanation(np.column_stack([np.floor(2 * x), x, x, x]), data)
    assert not plots.dependence(additive, 0).child_axes
    assert plots.dependence(additive, 0).get_legend() is None
    modified = replace(additive, values=additive.values * (1 + 0.3 * (modifier > 0))[:, None])
    assert plots.dependence(modified, 0).get_legend().get_title().get_text() == "x2"
    assert plots.dependence(modified, 0, color=None).get_legend() is None


def test_dependence_of_a_pair():
    pairs = examples.pairs(values=np.array([[1.0, 5], [2, 6], [3, 7], [4, 8]]))
    for ax in (plots.dependence(pairs, ("Job", "Age")), plots.dependence(pairs, "Job")):
        assert sorted(dots(ax)[:, 1]) == [5, 6, 7, 8]
        assert "Interaction of Job and Age" in words(ax)
    assert sorted(dots(plots.dependence(pairs, "Job", color="Income"))[:, 1]) == [1, 2, 3, 4]


def test_dependence_keeps_the_rare_risky_end():
    def shown(n_levels, ordered):
        levels = [f"g{n_levels - at}" for at in range(n_levels)]
        codes = np.repeat(np.arange(n_levels), np.arange(n_levels, 0, -1))
        data = pd.DataFrame({"a": pd.Categorical.from_codes(codes, levels, ordered)})
        return levels, labels(plots.dependence(explanation(codes[:, None] * 1.0, data), 0).xaxis)

    levels, names = shown(35, True)
    assert names == levels
    assert shown(45, True)[1][::14] == ["g45 to g43", "g3 to g1"]
    assert shown(45, False)[1][-3:] == ["g2", "g1", "31 others"]
