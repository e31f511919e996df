"""The device against the CPU: on a GPU, or with NUMBA_ENABLE_CUDASIM=1 in the simulator."""

import pickle
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMRegressor
from numba import cuda
from scipy.sparse import csr_array
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, VotingRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import shapquad as sq
from shapquad import budgets
from shapquad.cli.entry import run as run_command
from shapquad.cuda import launching, running
from shapquad.errors import AdditivityError
from shapquad.models.links import Sigmoid
from shapquad.products.cuda import game as products
from shapquad.readers import read_model
from shapquad.trees import plan, stages
from shapquad.trees.cuda import game as trees
from tests import twins
from tests.cuda.stand_ins import IS_SIMULATED, on_device, simulate
from tests.random_trees import chain, random_ensemble, random_rows

# The simulator computes with NumPy's numbers, which warn where a device's do not.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INDICES = [sq.Shapley(), sq.Banzhaf(0.3), sq.BetaShapley(4, 0.7)]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4)).round(1)
Y = X[:, 0] * X[:, 1] + X[:, 2] - abs(X[:, 3])
WITH_GAPS = np.where(RNG.random(X.shape) < 0.15, np.nan, X)


@pytest.fixture(autouse=True, scope="module")
def machine():
    with pytest.MonkeyPatch.context() as patch:
        if IS_SIMULATED:
            simulate(patch)
        yield


@pytest.fixture
def copied(monkeypatch):
    """The shapes of the arrays that have been copied to the host."""
    shapes, kind = [], type(cuda.device_array(1))
    to_host = kind.copy_to_host
    monkeypatch.setattr(kind, "copy_to_host", lambda a: shapes.append(a.shape) or to_host(a))
    return shapes


def assert_shapley(values, worth, **options):
    """Against the enumeration of every coalition."""
    np.testing.assert_allclose(values, twins.values(worth, **options), rtol=0, atol=1e-10)


def assert_agrees(
    model, rows, background=None, *, index=INDICES[0], order=1, given=None, **options
):
    """`given` is what the device gets in place of `rows`."""
    found = []
    for device, data in (("cpu", rows), ("cuda", rows if given is None else given)):
        explainer = sq.Explainer(model, background, device=device, **options)
        found.append(
            explainer.interactions(data, order, index) if order > 1 else explainer(data, index)
        )
    cpu, gpu = found
    assert order == 1 or gpu.subsets == cpu.subsets
    np.testing.assert_allclose(gpu.values, cpu.values, rtol=0, atol=1e-10, strict=True)
    np.testing.assert_allclose(gpu.base_values, cpu.base_values, rtol=0, atol=1e-10)
    return gpu


def kernel_model(kernel="rbf", n_features=4, n_centres=3, gamma=0.4, outputs=()):
    rng = np.random.default_rng(1)
    centres = rng.random((n_centres, n_features))
    rates = gamma * (0.5 + rng.random(n_features))
    weights = rng.normal(size=(n_centres, *outputs))
    return sq.ProductModel(centres, weights, kernel, gamma=rates, intercept=0.3)


@settings(max_examples=24)
@given(st.integers(0, 1000), st.sampled_from(INDICES), st.integers(1, 3), st.booleans())
def test_random_trees(seed, index, order, has_background):
    model = random_ensemble(seed, n_trees=3, depth=5, width=2 if seed % 3 == 0 else None)
    background = random_rows(seed + 1, 4) if has_background else None
    assert_agrees(model, random_rows(seed, 3), background, index=index, order=order)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("background", [None, random_rows(1, 4)])
def test_float32(order, background):
    model, rows = random_ensemble(3, n_trees=3, depth=5, width=2), random_rows(3, 3)
    on_card = sq.Explainer(model, background, device="cuda", dtype=np.float32)
    found = on_card.interactions(rows, order).values
    expected = sq.Explainer(model, background).interactions(rows, order).values
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * abs(expected).max())


def test_float32_beside_a_huge_leaf_that_no_row_reaches():
    many = np.random.default_rng(0).normal(size=(4000, 6))
    target = np.where(np.arange(4000) < 3, 1e7, many.sum(axis=1))
    tree = DecisionTreeRegressor(max_depth=5, random_state=0).fit(many, target)
    found = sq.explain(tree, many[100:106], device="cuda", dtype=np.float32).values
    expected = sq.explain(tree, many[100:106]).values
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("output", ["raw", "probability"])
def test_the_drop_in(output, copied):
    model = XGBClassifier(n_estimators=2, max_depth=3).fit(X, Y > 0)
    cpu, gpu = (
        sq.TreeExplainer(model, X[:5], model_output=output, device=device).shap_values(X[5:8])
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu, cpu, rtol=0, atol=1e-10)
    assert copied or output != "raw"


def test_the_drop_in_walks_in_float32(monkeypatch):
    types, walk_loop = set(), trees.walk_loop
    monkeypatch.setattr(trees, "walk_loop", lambda *sizes: types.add(sizes[3]) or walk_loop(*sizes))
    model = XGBRegressor(n_estimators=2, max_depth=3).fit(X, Y)
    found = sq.TreeExplainer(model, device="cuda", dtype=np.float32).shap_values(X[:3])
    assert (types, found.dtype) == ({np.float32}, np.float32)
    np.testing.assert_allclose(found, sq.explain(model, X[:3]).values, atol=1e-6)


def test_the_command_line(tmp_path, monkeypatch, copied):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = XGBRegressor(n_estimators=2, max_depth=3).fit(frame, Y)
    model.save_model("model.json")
    frame[:3].to_parquet("rows.parquet")
    command = "explain model.json rows.parquet -o out.parquet --device cuda --dtype float32"
    assert run_command(command.split()) == 0
    found = sq.load("out.parquet")
    assert (found.precision, bool(copied)) == ("float32", True)
    np.testing.assert_allclose(found.values, sq.explain(model, frame[:3]).values, atol=1e-6)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(("depth", "n_features"), [(8, 8), (13, 13), (63, 5), (64, 5), (270, 4)])
def test_long_paths_take_their_nodes_in_groups(depth, n_features, order):
    rows = np.ones((2, n_features))
    rows[1, -1] = 0
    assert_agrees(chain(depth, n_features), rows, order=order)


@pytest.mark.parametrize("order", [1, 2])
def test_trees_are_cut_into_pieces(order, monkeypatch):
    monkeypatch.setattr(trees, "_MOST_SPLITS_PER_PIECE", 3)
    monkeypatch.setattr(trees, "_SPLITS_PER_LAUNCH", 120)
    assert_agrees(random_ensemble(4, n_trees=2), random_rows(0, 3), order=order)


@pytest.mark.parametrize("order", [1, 2])
def test_table_stages_with_conditions_of_their_own(order, monkeypatch):
    monkeypatch.setattr(stages, "_MOST_CONDITIONS_TO_SHARE", 0)
    monkeypatch.setattr(plan, "SPLITS_PER_STAGE", 30)
    assert_agrees(random_ensemble(4, n_trees=3), random_rows(0, 3), random_rows(1, 4), order=order)


def test_trees_without_splits_and_calls_without_rows():
    assert_agrees(random_ensemble(0, depth=0), random_rows(0, 2))
    assert_agrees(random_ensemble(0, depth=0), random_rows(0, 2), random_rows(1, 2))
    assert_agrees(chain(2), np.ones((2, 2)), groups={"all": [0, 1]})
    assert_agrees(chain(3), np.ones((0, 3)))
    assert_agrees(kernel_model(), np.ones((0, 4)))


def test_frames_with_labels_groups_and_responses():
    frame = pd.DataFrame(WITH_GAPS, columns=list("abcd"))
    frame["e"] = pd.Categorical(np.array(list("xyz"))[np.digitize(Y, [-1, 0])])
    model = XGBClassifier(n_estimators=2, max_depth=3, enable_categorical=True)
    model.fit(frame, np.digitize(Y + X[:, 0], [-1, 0]))
    rows = frame.iloc[:3, ::-1]
    assert_agrees(model, rows, groups={"ab": ["a", "b"]})
    assert_agrees(model, rows, frame.iloc[5:8], output="response")
    assert_agrees(model, rows, frame.iloc[5:8], background_weights=[1, 2, 3])


def test_a_binary_forest_in_a_pipeline():
    forest = RandomForestClassifier(2, max_depth=3, random_state=0)
    assert_agrees(make_pipeline(StandardScaler(), forest).fit(X, Y > 0), X[:3], order=2)


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "chi2"])
def test_kernels_in_both_games(kernel, index):
    rows = abs(X[:3])
    assert_agrees(kernel_model(kernel), rows, index=index)
    assert_agrees(kernel_model(kernel), rows, rows[1:], index=index, background_weights=[1, 3])


@pytest.mark.parametrize("tolerance", [None, 0])
def test_wide_kernels_take_their_nodes_in_groups(tolerance):
    model = kernel_model(n_features=50, n_centres=2, gamma=2.0)
    assert_agrees(model, RNG.random((2, 50)), tolerance=tolerance)


def test_sums_of_kernels_with_groups_and_far_rows():
    model = kernel_model(outputs=(2,)) + kernel_model("laplacian", outputs=(2,))
    rows = np.array([[0.1, 0.2, 0.3, 0.4], [1e3, 0, 0, 0], [0, 1e200, 0, 1]])
    assert_agrees(model, rows, groups={"odd": [3, 1]})
    assert_agrees(model, rows, rows[::-1], groups={"odd": [3, 1]})


def test_support_vector_machines():
    sparse = csr_array(np.where(abs(X) > 0.7, X, 0)[:8])
    assert_agrees(SVR().fit(sparse, Y[:8]), sparse[:2], sparse[2:4])
    assert_agrees(SVC().fit(X[:7], np.arange(7) % 3), X[:2])


@pytest.mark.parametrize("output", ["raw", "response"])
def test_linear_models(output):
    model = LogisticRegression().fit(X, np.digitize(Y, [-1, 0]))
    options = {"output": output, "groups": {"odd": [3, 0]}, "background_weights": [1, 3]}
    assert_agrees(model, X[:3], X[3:5], given=on_device(X[:3]), **options)
    assert_agrees(model, csr_array(X[:3]), csr_array(X[3:5]), index=INDICES[1], **options)
    assert_agrees(model, X[:3], X[3:5], order=2, **options)


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("n_features", [4, 40])
def test_log_linear_models(index, n_features):
    rng = np.random.default_rng(2)
    rows = rng.normal(size=(60, n_features))
    model = PoissonRegressor().fit(rows, rng.poisson(np.exp(1 + rows[:, 0] / 2)))
    options = {"output": "response", "groups": {"odd": [3, 0]}, "background_weights": [1, 3]}
    assert_agrees(model, 2 * rows[:2], rows[2:4], index=index, **options)


def test_a_log_linear_model_that_overflows_is_an_error():
    model = PoissonRegressor().fit(X, np.exp(X[:, 0]) / 100)
    explainer = sq.Explainer(model, X[:2], output="response", device="cuda", check_additivity=False)
    for call in (explainer, explainer.predict):
        with pytest.raises(ValueError, match="overflows"):
            call([[1e6, 0, 0, 0]])


def test_a_committee_of_every_form():
    members = [("tree", DecisionTreeRegressor(max_depth=2)), ("kernel", SVR()), ("line", Ridge())]
    model = VotingRegressor(members).fit(X[:6], Y[:6])
    assert_agrees(model, X[:2], X[2:4])


@pytest.mark.parametrize("place", [np.asarray, on_device])
@pytest.mark.parametrize("model", [DecisionTreeRegressor(max_depth=3), SVR(), Ridge()])
def test_a_bent_scale_runs_on_the_cpu(model, place, monkeypatch):
    monkeypatch.delattr(running, "launch")
    link, rows, others = Sigmoid(), X[:3], X[3:6]
    reading = replace(read_model(model.fit(X[:9], Y[:9])), link=link)
    explainer = sq.Explainer(reading, place(others), output="response", device="cuda")
    worth = twins.interventional_worth(lambda rows: link(model.predict(rows)), rows, others)
    assert_shapley(explainer(place(rows)).values, worth)
    pairs = explainer.interactions(place(rows))
    assert_shapley(pairs.values, worth, subsets=pairs.subsets)
    np.testing.assert_allclose(explainer.predict(place(rows)), worth[-1], rtol=0, atol=1e-10)


@pytest.mark.parametrize("place", [np.asarray, on_device])
def test_rows_go_in_chunks_and_batches_that_fit(place, monkeypatch):
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 300)
    monkeypatch.setattr(running, "_SHARE_OF_FREE_MEMORY", 150 / 10**11)
    monkeypatch.setattr(launching, "free_bytes", lambda: 10**11)
    monkeypatch.setattr(products, "FACTORS_PER_LAUNCH", 16)
    assert_agrees(chain(4), X[:7], given=place(X[:7]))
    assert_agrees(kernel_model(), X[:7], X[7:9], given=place(X[:7]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=2, max_depth=3, missing=0.1),
        LGBMRegressor(n_estimators=2, min_child_samples=4, zero_as_missing=True, verbose=-1),
        CatBoostRegressor(2, depth=3, verbose=0, allow_writing_files=False),
        DecisionTreeRegressor(max_depth=4, random_state=0),
        HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=6),
    ],
    ids=lambda model: type(model).__name__,
)
def test_device_arrays_are_read_as_the_model_reads_them(model, dtype):
    model.fit(WITH_GAPS, Y)
    thresholds = sq.Explainer(model).reading.form.threshold
    edges = thresholds[np.isfinite(thresholds) & (abs(thresholds) < 10)][:2, None] * (1 + 1e-9)
    rows = np.vstack([WITH_GAPS[:2], np.array([[0.1], [0], [np.nan], *edges]).repeat(4, axis=1)])
    rows = np.asfortranarray(rows, dtype)
    assert_agrees(model, rows, given=on_device(rows))


def test_device_arrays_hold_category_codes():
    codes = np.column_stack([np.arange(60) % 4, X[:, 1]])
    model = LGBMRegressor(n_estimators=2, min_child_samples=2, min_data_per_group=2, verbose=-1)
    model.fit(codes, codes[:, 0] % 2, categorical_feature=[0])
    rows = np.array([[-0.5, 0], [1.9, 0], [-1, 0], [1e30, 0]])
    assert_agrees(model, rows, given=on_device(rows))


LAYOUTS = {
    "C": (X[:7], lambda whole: whole),
    "Fortran": (np.asfortranarray(X[:7]), lambda whole: whole),
    "Fortran rows": (np.asfortranarray(X, np.float32), lambda whole: whole[3:10]),
    "strided": (X.reshape(20, 12), lambda whole: whole[1::3, 2::3]),
    "repeated": (X[:1], lambda whole: np.broadcast_to(whole, (7, 4))),
    "no rows": (X, lambda whole: whole[:0]),
    "one row": (np.asfortranarray(X), lambda whole: whole[3:4]),
    "flat row": (np.asfortranarray(X), lambda whole: whole[3]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_device_arrays_of_any_layout_go_in_chunks(layout, monkeypatch):
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 250)
    monkeypatch.setattr("shapquad.budgets.TASK_BYTES", 64)
    whole, view = LAYOUTS[layout]
    explained = assert_agrees(chain(4), view(whole), given=on_device(whole, view))
    np.testing.assert_array_equal(explained.data, np.atleast_2d(view(whole)), strict=True)


def test_only_the_rows_that_are_explained_are_copied(copied):
    rows = on_device(np.asfortranarray(X), lambda whole: whole[:3])
    explained = sq.explain(chain(4), rows, device="cuda", check_additivity=False)
    np.testing.assert_array_equal(explained.data, X[:3])
    assert explained.data.base is None  # and no view of all that lies between them
    assert max(shape[0] for shape in copied) == 3


def test_a_result_owns_one_copy_of_a_device_array(copied):
    model, rows = DecisionTreeRegressor(max_depth=2).fit(X, Y), on_device(X[:40])
    explained = assert_agrees(model, X[:40], given=rows, groups={"both": [0, 1]})
    assert copied.count((40, 4)) == 1
    copied.clear()
    rows.owner.copy_to_device(np.zeros((40, 4)))
    np.testing.assert_array_equal(explained.data, X[:40], strict=True)
    np.testing.assert_array_equal(explained[3:5].data, X[3:5])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(explained)).data, X[:40])
    assert not copied


def test_predicting_copies_only_the_guards_sample(copied):
    model = DecisionTreeRegressor(max_depth=2).fit(X, Y)
    outputs = sq.Explainer(model, device="cuda").predict(on_device(X[:40]))
    np.testing.assert_allclose(outputs, model.predict(X[:40]))
    assert [shape for shape in copied if shape[1:] == (4,)] == [(32, 4)]


def test_offsets_targets_and_weights_may_be_on_the_device():
    model, found = LogisticRegression().fit(X, Y > 0), []
    for place, device in ((np.asarray, "cpu"), (on_device, "cuda")):
        options = {"background_weights": place([1, 3]), "offset": place(Y[:2]), "y": place([1, 0])}
        found.append(sq.explain(model, X[:2], X[2:4], output="log_loss", device=device, **options))
    np.testing.assert_allclose(found[1].values, found[0].values, rtol=0, atol=1e-10)
    np.testing.assert_allclose(found[1].base_values, found[0].base_values, rtol=0, atol=1e-10)


def test_a_background_on_the_device_is_copied():
    cpu = sq.explain(chain(4), X[:2], X[2:5])
    gpu = sq.explain(chain(4), on_device(X[:2]), on_device(X[2:5]), device="cuda")
    np.testing.assert_allclose(gpu.values, cpu.values, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        (DecisionTreeRegressor(max_depth=1).fit(X, X[:, 0]), 1e39, "too large for float32"),
        (kernel_model(), np.nan, "NaN or infinity"),
        (kernel_model("chi2"), -1.0, "negative"),
    ],
)
def test_device_arrays_that_the_model_cannot_read(model, value, message):
    rows = np.ones((3, 4))
    rows[1, 3] = value
    with pytest.raises(ValueError, match=message):
        sq.explain(model, on_device(rows), device="cuda", check_additivity=False)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), Ridge()),
        VotingRegressor([("tree", DecisionTreeRegressor(max_depth=2)), ("line", Ridge())]),
        HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=6, categorical_features=[0]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_models_that_prepare_their_inputs_take_them_on_the_host(model):
    rows = np.column_stack([np.arange(60) % 3, X[:, 1:]])
    explainer = sq.Explainer(model.fit(rows, Y + rows[:, 0]), rows[2:4], device="cuda")
    with pytest.raises(ValueError, match="Pass the rows as a NumPy array or a data frame"):
        explainer(on_device(rows[:2]))
    worth = twins.interventional_worth(model.predict, rows[:2], rows[2:4])
    assert_shapley(explainer(rows[:2]).values, worth)
    assert_shapley(explainer(pd.DataFrame(rows[:2])).values, worth)


def test_transformed_columns_take_a_numpy_array():
    model = make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=3)).fit(X, Y)
    explainer = sq.Explainer(model, columns="transformed", device="cuda")
    with pytest.raises(ValueError, match="Pass a NumPy array"):
        explainer(on_device(X[:2]))
    worth = twins.path_dependent_worth(model[-1], model[0].transform(X[:2]))
    assert_shapley(explainer(X[:2]).values, worth)


def test_integers_are_converted_or_passed_on_the_host():
    explainer, rows = sq.Explainer(chain(2), device="cuda"), np.array([[1, 1], [1, 0]])
    with pytest.raises(TypeError, match="Convert it to float64, or pass it as a NumPy array"):
        explainer(on_device(rows))
    for each in (on_device(rows.astype(np.float64)), rows):
        assert_shapley(explainer(each).values, twins.path_dependent_worth(chain(2), rows))


def test_a_reversed_view_is_copied():
    explainer = sq.Explainer(chain(4), device="cuda")
    with pytest.raises(ValueError, match=r"reversed view. Pass a copy"):
        explainer(on_device(X[:3], lambda whole: whole[::-1]))
    worth = twins.path_dependent_worth(chain(4), X[2::-1])
    assert_shapley(explainer(on_device(X[2::-1].copy())).values, worth)


def test_masked_cells_become_nan():
    model = DecisionTreeRegressor(max_depth=4).fit(WITH_GAPS, Y)
    explainer, rows, is_valid = sq.Explainer(model, device="cuda"), on_device(X[:3]), X[:3] < 0
    rows.__cuda_array_interface__["mask"] = on_device(is_valid)
    with pytest.raises(ValueError, match="NaN in the masked cells"):
        explainer(rows)
    filled = np.where(is_valid, X[:3], np.nan)
    assert_shapley(explainer(on_device(filled)).values, twins.path_dependent_worth(model, filled))


def on_the_cpu_as_advised(message, request, model, rows, background=None, **options):
    """What `request(explainer, rows)` gives on the CPU, once the GPU has refused it."""
    rows = on_device(rows)
    with pytest.raises(ValueError, match=f'does not cover .*{message}.* Use device="cpu"'):
        request(sq.Explainer(model, background, device="cuda", **options), rows)
    return request(sq.Explainer(model, background, device="cpu", **options), rows)


def test_the_cpu_covers_kernels_that_are_functions():
    model = sq.ProductModel(X[:2], [1, 2], lambda row, centres: row * centres)
    found = on_the_cpu_as_advised("Python function", sq.Explainer.__call__, model, X[:2], X[2:4])
    worth = twins.interventional_worth(
        lambda rows: (rows[:, None] * X[:2]).prod(axis=2) @ [1, 2], X[:2], X[2:4]
    )
    assert_shapley(found.values, worth)


def test_the_cpu_covers_the_interactions_of_kernels():
    model, request = SVR().fit(X[:6], Y[:6]), sq.Explainer.interactions
    found = on_the_cpu_as_advised("interactions of kernel", request, model, X[:2], X[2:4])
    worth = twins.interventional_worth(model.predict, X[:2], X[2:4])
    assert_shapley(found.values, worth, subsets=found.subsets)


@pytest.mark.parametrize("model", [DecisionTreeRegressor(max_depth=3), SVR(), Ridge()])
def test_the_cpu_covers_gradients_curves_and_rankings(model):
    """Each starts from the gradient at one half, which is Banzhaf's values."""
    worth = twins.interventional_worth(model.fit(X[:9], Y[:9]).predict, X[:2], X[2:4])
    requests = {
        "gradients": lambda explainer, rows: explainer.gradient(rows).values,
        "curves": lambda explainer, rows: explainer.credit_curve(rows, points=3).values[..., 1],
        "rankings": lambda explainer, rows: explainer.rank(rows, steps=1).values,
    }
    for message, request in requests.items():
        found = on_the_cpu_as_advised(message, request, model, X[:2], X[2:4])
        assert_shapley(found, worth, index=sq.Banzhaf())


def test_the_cpu_covers_the_longest_paths():
    model, rows = chain(1024, 4), np.array([[1.0, 1, 0, 1]])
    found = on_the_cpu_as_advised("this has 1,024", sq.Explainer.__call__, model, rows)
    assert_shapley(found.values, twins.path_dependent_worth(model, rows))


def test_the_cpu_covers_a_background_for_many_features():
    model, rows, other = chain(30), np.ones((1, 30)), np.ones((1, 30))
    other[0, -2:] = 0  # so the first 28 features take no part, and can count as one
    found = on_the_cpu_as_advised("up to 30 features", sq.Explainer.__call__, model, rows, other)
    players = np.maximum(0, np.arange(30) - 27)
    worth = twins.interventional_worth(partial(twins.predict, model), rows, other, None, players)
    assert_shapley(found.values[:, -3:], worth)


def test_dropped_arrays_count_as_free_memory(monkeypatch):
    dropped = [10**8, 10**8]
    card = SimpleNamespace(
        memory_manager=SimpleNamespace(deallocations=dropped),
        get_memory_info=lambda: SimpleNamespace(free=10**9 - sum(dropped)),
    )
    monkeypatch.setattr(cuda, "current_context", lambda: card)
    assert launching.free_bytes() == 10**9


def test_the_guard_catches_values_that_add_up_but_are_wrong(monkeypatch):
    collect = running.collect
    monkeypatch.setattr(running, "collect", lambda sums: collect(sums)[:, ::-1])
    with pytest.raises(AdditivityError, match=r'differ from the CPU.* Use device="cpu"'):
        sq.explain(chain(4), X[:3], device="cuda")
    values = sq.explain(chain(4), X[:3], device="cpu").values
    assert_shapley(values, twins.path_dependent_worth(chain(4), X[:3]))


def test_the_guard_compares_with_the_model():
    reading = replace(read_model(chain(4)), own_output=lambda table: table.native[:, 0])
    with pytest.raises(AdditivityError, match="model's own"):
        sq.explain(reading, on_device(X[:3]), device="cuda")


def test_an_explainer_pickles_and_repeats_its_bits():
    explainer, rows = sq.Explainer(random_ensemble(1, depth=3), device="cuda"), random_rows(0, 2)
    values = explainer(rows).values
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(explainer))(rows).values, values)
