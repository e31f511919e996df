import os

import cloudpickle
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import shapquad as sq
from shapquad.distributed import explain_dask
from tests.cli.loans import FEATURES, explained, fitted, loans, saved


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


def test_offsets_come_from_a_column():
    rows = loans().assign(margin=np.arange(240.0))
    lazy = explain_dask(sq.Explainer(fitted("xgboost")), dd.from_pandas(rows, 2), offset="margin")
    expected = fitted("xgboost").predict(rows[FEATURES], base_margin=rows["margin"])
    np.testing.assert_allclose(lazy.compute(scheduler="sync")["output"], expected, atol=1e-4)
