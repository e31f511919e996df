"""Arrow's newest types, of which its own compute functions cannot take rows."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shapquad as sq

LAYOUTS = {
    "views": lambda labels: pa.array(labels, pa.string_view()),
    "runs": lambda labels: pc.run_end_encode(pa.array(labels)),
    "from polars": lambda labels: pl.Series(labels, dtype=pl.Categorical).to_arrow(
        compat_level=pl.CompatLevel.newest()
    ),
}


@pytest.mark.parametrize("n_rows", [1, 200])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_in_any_layout_are_explained_and_kept(layout, n_rows):
    rng = np.random.default_rng(0)
    labels = rng.choice(np.array(["a", "b", None]), 200).tolist()
    frame = pd.DataFrame({"x": rng.normal(size=200), "job": pd.Categorical(labels)})
    model = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1)
    model.fit(frame, frame.x + 3 * (frame.job == "a"))
    table = pa.table({"x": frame.x, "job": LAYOUTS[layout](labels)})[:n_rows]

    result = sq.explain(model, table)

    np.testing.assert_allclose(result.values, sq.explain(model, frame[:n_rows]).values)
    assert result.data["job"].to_pylist() == labels[:n_rows]
    assert result[[0]].data["job"].to_pylist() == labels[:1]
