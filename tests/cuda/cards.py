"""Several cards, and cards that are nearly full. Runs with NUMBA_ENABLE_CUDASIM=1."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda
from scipy.sparse import csr_array
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import Ridge
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad import budgets
from shapquad.cuda import launching
from shapquad.data import device
from shapquad.errors import TooLargeError
from shapquad.products.cuda import game as products
from tests import twins
from tests.cuda.stand_ins import on_device, simulate
from tests.random_trees import chain

# The simulator computes with NumPy's numbers, which warn where a device's do not.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = np.random.default_rng(0).normal(0.5, size=(8, 4))
Y = X[:, 0] * X[:, 1] + X[:, 2]
MEMBERS = {"tree": DecisionTreeRegressor(max_depth=2), "kernel": SVR(), "line": Ridge()}
MODELS = {name: model.fit(X, Y) for name, model in MEMBERS.items()}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    return simulate(monkeypatch)


def assert_right(explained, model, rows, background=None):
    if background is None:
        worth = twins.path_dependent_worth(model, rows)
    else:
        worth = twins.interventional_worth(model.predict, rows, background)
    np.testing.assert_allclose(explained.values, twins.values(worth), rtol=0, atol=1e-10)


def host_with(n_free):
    """Stands in for `require_memory`."""

    def require(n_bytes, what, way_out):
        if n_bytes > n_free:
            raise TooLargeError(f"{what} does not fit. {way_out}.")

    return require


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize("name", [*MODELS, "committee"])
def test_an_explainer_stays_on_its_card(name, machine):
    model = MODELS.get(name) or VotingRegressor(list(MEMBERS.items())).fit(X, Y)
    with cuda.gpus[1]:
        explainer = sq.Explainer(model, X[3:5], device="cuda")
    assert_right(in_another_thread(explainer, X[:3]), model, X[:3], X[3:5])
    np.testing.assert_allclose(explainer.predict(X), model.predict(X))
    assert machine.current.id == 0
    assert not machine.cards[0].launches


@pytest.mark.parametrize(("own", "of_rows"), [(0, 1), (1, 0), (1, 1)])
def test_rows_may_be_on_any_card(own, of_rows, machine, monkeypatch):
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 300)
    with cuda.gpus[own]:
        explainer = sq.Explainer(chain(4), device="cuda")
    with cuda.gpus[of_rows]:
        rows = on_device(np.asfortranarray(X))
    explained = in_another_thread(explainer, rows)
    assert_right(explained, chain(4), X)
    np.testing.assert_array_equal(explained.data, X)
    assert {name for name, _ in machine.cards[1 - own].launches} <= {"take_rows"}
    assert ("encode" in dict(machine.cards[own].launches)) == (own == of_rows)


def test_rows_are_read_after_all_queued_work_on_their_card(machine, monkeypatch):
    with cuda.gpus[1]:
        rows = on_device(np.zeros_like(X))

    def finish_queued_work():
        if machine.current.id == 1:
            rows.owner.copy_to_device(X)

    monkeypatch.setattr(cuda, "synchronize", finish_queued_work)
    np.testing.assert_array_equal(device.on_host(rows), X)


def test_an_unpickled_explainer_takes_the_card_of_its_first_call(machine):
    explainer = pickle.loads(pickle.dumps(sq.Explainer(chain(4), device="cuda")))
    with cuda.gpus[1]:
        explainer.predict(X)
    assert_right(explainer(X), chain(4), X)
    assert not machine.cards[0].launches


def test_a_refusal_gives_the_thread_its_card_back(machine):
    with cuda.gpus[1]:
        explainer = sq.Explainer(MODELS["kernel"], device="cuda")
    with pytest.raises(ValueError, match="does not cover"):
        explainer.interactions(X)
    assert machine.current.id == 0


def test_stacks_that_do_not_fit_are_refused_before_any_launch(machine):
    model, rows, card = chain(70, 4), np.ones((1, 4)), machine.cards[0]
    explainer, card.free = sq.Explainer(model, device="cuda"), 3 * 10**6
    with pytest.raises(TooLargeError, match=r'local memory .* 4 MB. Free some .* device="cpu"'):
        explainer(rows)
    assert not card.launches
    assert_right(sq.explain(model, rows, device="cpu"), model, rows)
    card.free = 5 * 10**6
    assert_right(explainer(rows), model, rows)


def test_stacks_count_towards_batches_once_on_each_card(machine):
    def batches(card, free):
        card.free, card.launches = free, []
        with cuda.gpus[card.id]:
            assert_right(sq.explain(chain(2), X[:, :2], device="cuda"), chain(2), X[:, :2])
        return [arguments[0].shape[1] for name, arguments in card.launches if name == "walk"]

    # Each of 1,000 threads has 64 levels of 32 bytes, and 16 more. A row takes 32 bytes.
    stacks, three_rows = 1000 * (64 * 32 + 16), 4 * 3 * 32
    assert batches(machine.cards[0], stacks + three_rows) == [3, 3, 2]
    assert batches(machine.cards[0], three_rows) == [3, 3, 2]  # the driver has kept the stacks
    assert batches(machine.cards[1], stacks + three_rows) == [3, 3, 2]


def test_arrays_that_do_not_fit_are_refused(machine, monkeypatch):
    monkeypatch.setattr(launching, "_ALWAYS_FITS", 0)
    model, card = MODELS["kernel"], machine.cards[0]
    card.free = 100
    with pytest.raises(TooLargeError, match=r'next array .* Free some .* device="cpu"'):
        sq.Explainer(model, X[3:5], device="cuda")
    assert_right(sq.explain(model, X[:2], X[3:5], device="cpu"), model, X[:2], X[3:5])
    card.free = 10**4
    assert_right(sq.explain(model, X[:2], X[3:5], device="cuda"), model, X[:2], X[3:5])


@pytest.mark.parametrize("function", ["to_device", "synchronize"])
def test_memory_that_another_process_took_meanwhile(function, monkeypatch):
    def fail(*_):
        raise RuntimeError("Call results in CUDA_ERROR_OUT_OF_MEMORY")

    explainer = sq.Explainer(chain(4), device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(cuda, function, fail)
        with pytest.raises(TooLargeError, match=r"ran out of memory. Free some"):
            explainer(X)
    assert_right(explainer(X), chain(4), X)


def test_sparse_centres_that_do_not_fit_as_dense_ones(monkeypatch):
    rows = csr_array(np.pad(X, [(0, 0), (0, 10**4)]))
    model = SVR(gamma=0.3).fit(rows, Y)
    monkeypatch.setattr(products, "require_memory", host_with(3 * 10**5))
    with pytest.raises(TooLargeError, match=r'dense copy .* Use device="cpu"'):
        sq.Explainer(model, rows[3:5], device="cuda")
    values = sq.explain(model, rows[:1], rows[3:5], device="cpu").values
    worth = twins.interventional_worth(SVR(gamma=0.3).fit(X, Y).predict, X[:1], X[3:5])
    np.testing.assert_allclose(values[:, :4], twins.values(worth), rtol=0, atol=1e-10)


@pytest.mark.parametrize("step", [1, 2])
def test_a_copy_that_does_not_fit_on_the_host(step, monkeypatch):
    def explain(n_rows):
        rows = on_device(X[:n_rows].repeat(step, axis=1), lambda whole: whole[:, ::step])
        return sq.explain(model, rows, device="cuda", groups={"all": [0, 1, 2, 3]})

    model = MODELS["tree"]
    monkeypatch.setattr(device, "require_memory", host_with(X.nbytes - 1))
    with pytest.raises(TooLargeError, match=r"host's copy .* Pass fewer rows"):
        explain(8)
    np.testing.assert_allclose(explain(4).values[:, 0], model.predict(X[:4]) - Y.mean())
