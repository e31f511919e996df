import os
import re
from decimal import Decimal

import cloudpickle
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from lightgbm import LGBMRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import shapquad as sq
from shapquad import batches
from shapquad.distributed import explain_dask
from tests.cli.loans import FEATURES, explained, fitted, loans, saved, wide_classifier
from tests.cli.own_code import KINDS, ROWS, model_of


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # Without a dashboard the scheduler still serves health checks, by default on port 8787.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_it_matches_the_command_line(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = loans().set_axis(np.arange(240) * 3)
    rows.to_parquet("data.parquet")
    expected = explained(saved("pipeline"), "data.parquet", "--keep", "id", "--reasons", "2")
    frame = dd.from_pandas(rows.iloc[:, ::-1], npartitions=5)
    lazy = explain_dask(sq.Explainer(fitted("pipeline")), frame, keep="id", reasons=2)
    result = client.compute(lazy).result()
    assert lazy.divisions == frame.divisions
    assert lazy.dtypes.to_dict() == result.dtypes.to_dict()
    pd.testing.assert_frame_equal(result, expected.set_axis(rows.index), check_dtype=False)


def test_it_is_lazy_but_checks_at_once():
    explainer = sq.Explainer(fitted("xgboost"))
    frame = dd.from_pandas(loans(), npartitions=2)
    unreadable = frame.map_partitions(lambda rows: 1 / 0, meta=loans()[:0])
    assert list(explain_dask(explainer, unreadable).columns) == [*FEATURES, "base_value", "output"]
    with pytest.raises(ValueError, match=r"missing columns.*'Age'"):
        explain_dask(explainer, frame.drop(columns="Age"))
    with pytest.raises(ValueError, match="no column 'name'"):
        explain_dask(explainer, frame, keep=["name"])
    with pytest.raises(TypeError, match="Dask DataFrame"):
        explain_dask(explainer, loans())


def test_empty_partitions_and_another_index():
    X = loans()[FEATURES]
    frame = dd.from_pandas(X, npartitions=4)
    explainer = sq.Explainer(fitted("xgboost"), X[:10])
    lazy = explain_dask(
        explainer, frame.map_partitions(lambda rows: rows.loc[100:]), index=sq.Banzhaf()
    )
    result = lazy.compute(scheduler="sync")
    np.testing.assert_allclose(result[FEATURES], explainer(X[100:], sq.Banzhaf()), atol=1e-12)
    np.testing.assert_allclose(result["output"], fitted("xgboost").predict(X[100:]), atol=1e-5)


def test_one_task_of_the_graph_holds_the_explainer():
    explainer = sq.Explainer(fitted("xgboost"))
    explainer.ballast = np.random.default_rng(0).bytes(10**6)
    graph = explain_dask(explainer, dd.from_pandas(loans(), npartitions=8)).optimize().dask
    assert sum(len(cloudpickle.dumps(task)) > 10**6 for task in dict(graph).values()) == 1


def test_each_worker_unpacks_once_and_may_die(client, tmp_path):
    log, died = tmp_path / "unpacked", tmp_path / "died"

    def note_unpacking():
        with log.open("a") as file:
            print(os.getpid(), file=file)

    class Witness:
        def __reduce__(self):
            return note_unpacking, ()

    def die_once(rows):
        """Ends the worker that has just explained the middle partition."""
        if 120 in rows.index and not died.exists():
            died.write_text(str(os.getpid()))
            os._exit(1)
        return rows

    X = loans()[FEATURES]
    explainer = sq.Explainer(fitted("xgboost"))
    explainer.witness = Witness()
    lazy = explain_dask(explainer, dd.from_pandas(X, npartitions=12))
    result = client.compute(lazy.map_partitions(die_once, meta=lazy._meta)).result(timeout=120)
    pd.testing.assert_frame_equal(result, explainer(X).to_frame(), rtol=0, atol=1e-12)
    processes = log.read_text().split()
    assert died.read_text() in processes
    assert 2 <= len(processes) == len(set(processes))


def computed(model, frame, **options):
    lazy = explain_dask(sq.Explainer(model, **options), frame)
    return lazy.compute(scheduler="sync")["output"]


def encoded_tree(X, *before):
    encode = OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(*before, encode, DecisionTreeRegressor()).fit(X, np.arange(len(X)) % 3)


def follow(error, pattern, **names):
    """Runs the code that a refusal advises."""
    told = " ".join([str(error.value), *getattr(error.value, "__notes__", ())])
    exec(re.search(pattern, told)[0], names)


@pytest.fixture
def own_settings():
    with dask.config.set({"dataframe.convert-string": None}):
        yield


def test_offsets_come_from_a_column_batch_by_batch(monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 50)
    rows = loans().assign(margin=np.arange(240.0))
    lazy = explain_dask(sq.Explainer(fitted("xgboost")), dd.from_pandas(rows, 2), offset="margin")
    expected = fitted("xgboost").predict(rows[FEATURES], base_margin=rows["margin"])
    np.testing.assert_allclose(lazy.compute(scheduler="sync")["output"], expected, atol=1e-4)


@pytest.mark.parametrize("gap", [None, np.nan])
@pytest.mark.parametrize("source", ["pandas", "csv", "parquet"])
def test_truth_values_with_gaps(source, gap, tmp_path):
    X = pd.DataFrame({"owns": [True, gap, False] * 30})
    frame = dd.from_pandas(X, npartitions=2)
    if source != "pandas":
        getattr(X.assign(id=1), f"to_{source}")(tmp_path / "data")
        frame = getattr(dd, f"read_{source}")(tmp_path / "data")
    np.testing.assert_allclose(computed(encoded_tree(X), frame), np.arange(90) % 3, atol=1e-12)


def test_text_that_looks_like_truth_values_stays_text():
    X = pd.DataFrame({"owns": ["True", None, "False"] * 30})
    result = computed(encoded_tree(X), dd.from_pandas(X, npartitions=2))
    np.testing.assert_allclose(result, np.arange(90) % 3, atol=1e-12)


@pytest.mark.parametrize(
    ("cells", "make"),
    [
        ([1, None, 5], encoded_tree),
        ([True, None, np.nan], encoded_tree),
        ([True, None, False], lambda X: encoded_tree(X, FunctionTransformer(pd.DataFrame.copy))),
        ([True, None, False], lambda X: DecisionTreeRegressor().fit(X, np.arange(90) % 3)),
        ([Decimal(1), Decimal(2), Decimal(3)], lambda X: DecisionTreeRegressor().fit(X, X["c"])),
    ],
)
def test_other_objects_need_dasks_conversion_off(cells, make, own_settings):
    X = pd.DataFrame({"c": cells * 30}, dtype=object)
    model = make(X)
    with pytest.raises(ValueError, match="'c'") as error:
        computed(model, dd.from_pandas(X, npartitions=2))
    follow(error, r"dask\.config\.set\(.*?\)", dask=dask)
    result = computed(model, dd.from_pandas(X, npartitions=2))
    np.testing.assert_allclose(result, model.predict(X), atol=1e-12)


@pytest.mark.parametrize("kind", ["xgboost", "lightgbm", "histogram", "pipeline"])
@pytest.mark.parametrize(("column", "wrong"), [("Grade", str), ("Branch", float)])
def test_labels_of_another_type_are_refused_by_name(kind, column, wrong):
    with pytest.raises(ValueError, match=repr(column)):
        computed(fitted(kind), dd.from_pandas(loans().astype({column: wrong}), npartitions=2))


def unknown_categories(levels):
    """Each of three partitions lacks a level, and one has a single level."""
    a, b, c = levels
    X = pd.DataFrame({"c": [b, c] * 15 + [a, c] * 15 + [b] * 30})
    return X.astype("category"), dd.from_pandas(X, npartitions=3).astype("category")


@pytest.mark.parametrize("levels", [["x", "y", "z"], [3, 4, 8]])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_model_of_codes_needs_the_levels_of_training(library, levels):
    X, frame = unknown_categories(levels)
    codes = X["c"].cat.codes.to_numpy(float)[:, None]
    if library == "xgboost":
        model = XGBRegressor(n_estimators=5, enable_categorical=True, feature_types=["c"])
        model.fit(codes, codes[:, 0])
    else:
        model = LGBMRegressor(n_estimators=5, min_child_samples=3, min_data_per_group=2, verbose=-1)
        model.fit(codes, codes[:, 0], categorical_feature=[0])
    for part in range(3):
        with pytest.raises(ValueError, match=r"codes.*'c'") as error:
            computed(model, frame.partitions[part])
    follow(error, r"frame\[.*", frame=frame, levels=levels)
    np.testing.assert_allclose(computed(model, frame), model.predict(codes), atol=1e-6)


@pytest.mark.parametrize("levels", [["x", "y", "z"], [3, 4, 8]])
@pytest.mark.parametrize("kind", ["xgboost", "ordered", "own step", "transformed"])
def test_a_model_of_labels_takes_unknown_categories(kind, levels):
    X, frame = unknown_categories(levels)
    y = X["c"].cat.codes
    if kind == "xgboost":
        model = XGBRegressor(n_estimators=5, enable_categorical=True).fit(X, y)
    elif kind == "ordered":
        X["c"] = X["c"].cat.as_ordered()
        model = LGBMRegressor(n_estimators=5, min_child_samples=3, verbose=-1).fit(X, y)
    else:
        model = encoded_tree(X, FunctionTransformer(pd.DataFrame.copy))
    result = computed(model, frame, columns="transformed" if kind == "transformed" else "input")
    np.testing.assert_allclose(result, model.predict(X), atol=1e-6)


def test_a_sampled_loss_does_not_depend_on_the_partitions():
    model, X, y = wide_classifier()
    frame = dd.from_pandas(X[:4].assign(y=y[:4]), npartitions=2)
    explainer = sq.Explainer(model, X[4:8], output="log_loss", relative_error=0.2)
    with pytest.raises(ValueError, match="Name its column with y="):
        explain_dask(explainer, frame)
    lazy = explain_dask(explainer, frame, y="y")
    expected = explainer(X[:4], y=y[:4]).to_frame()
    assert list(lazy.columns) == list(expected)
    pd.testing.assert_frame_equal(lazy.compute(scheduler="sync"), expected, rtol=0, atol=1e-12)


def test_points_are_made_on_the_workers(client):
    X, model = loans()[FEATURES], fitted("pipeline")
    frame, explainer = dd.from_pandas(X, npartitions=2), sq.Explainer(model)
    lazy = explain_dask(
        explainer, frame, output_name="bad", convert=lambda e: (600 - 20 * e).with_scale("points")
    )
    result = client.compute(lazy).result()
    np.testing.assert_allclose(result["output"], 600 - 20 * model.predict_proba(X)[:, 0])
    assert set(result["scale"]) == {"points"}
    with pytest.raises(ValueError, match="need a log scale"):
        explain_dask(explainer, frame, relativities=True)


def test_plain_numbers_for_labels_need_the_category_type():
    X, model = loans()[FEATURES], fitted("xgboost")
    frame = dd.from_pandas(X.astype({"Grade": int}), npartitions=2)
    with pytest.raises(ValueError, match=r"'Grade'.*category type"):
        computed(model, frame)
    result = computed(model, frame.astype({"Grade": "category"}))
    np.testing.assert_allclose(result, model.predict(X), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_columns_and_called_models(client, kind):
    explainer = sq.Explainer(model_of(kind)[0], ROWS[-6:])
    lazy = explain_dask(explainer, dd.from_pandas(ROWS[:8], npartitions=2), reasons=1)
    result = client.compute(lazy).result()
    expected = explainer(ROWS[:8])
    np.testing.assert_allclose(result[list(ROWS)], expected.values, atol=1e-12)
    assert list(result["reason_1"]) == list(expected.reasons(1)["reason_1"])
