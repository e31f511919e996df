"""The games on an NVIDIA GPU. They plan as the CPU's do, and hand the rows to `backends.cuda`.

CUDA is loaded by the modules below, which these functions import on first use.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from shapquad.arrays import Ints, Matrix
from shapquad.explainers.cuda.tying import TiedGame
from shapquad.explainers.forms import build_sum
from shapquad.explainers.game import Background, Game
from shapquad.explainers.workers import Workers
from shapquad.models.sums import FormSum
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.reading import Encoder, Form
from shapquad.tables import Table
from shapquad.tables.device import DeviceView, current_card, on_card, require_cuda


def refusal(what: str) -> ValueError:
    return ValueError(f'device="cuda" does not cover {what}. Use device="cpu".')


def build_game(
    form: Form,
    players: Ints,
    n_players: int,
    background: Background | None,
    tolerance: float | None,
    workers: Workers,
    is_guarded: bool,
) -> Game:
    """As `forms.build_game`, on this thread's card, where it then stays.

    If it `is_guarded`, a few rows are also solved on the CPU.
    """
    require_cuda()
    with on_card(card := current_card()):
        game = _build(form, players, n_players, background, tolerance, workers, is_guarded)
    return TiedGame(game, card)


def _build(
    form: Form,
    players: Ints,
    n_players: int,
    background: Background | None,
    tolerance: float | None,
    workers: Workers,
    is_guarded: bool,
) -> Game:
    if isinstance(form, TreeEnsemble):
        from shapquad.explainers.cuda.trees import DeviceTreeGame
        from shapquad.explainers.trees.mirroring import mirrored_if_possible

        return mirrored_if_possible(
            form,
            lambda own: DeviceTreeGame(own, players, n_players, background, workers, is_guarded),
        )
    if isinstance(form, FormSum):
        build_part = partial(_build, workers=workers, is_guarded=is_guarded)
        return build_sum(form, players, n_players, background, tolerance, build_part)
    from shapquad.explainers.cuda import products

    return products.build_game(form, players, n_players, background, tolerance, is_guarded)


def as_device_table(data: Any) -> Table:
    """View a two-dimensional array on the device as a table that stays there."""
    from shapquad.explainers.cuda.inputs import DeviceTable

    return DeviceTable(DeviceView(data))


def encode(table: Table, encoder: Encoder) -> Matrix:
    """`encoder(table)` for a table on the device, in a form that only the games here can read."""
    from shapquad.explainers.cuda.inputs import DeviceRows, DeviceTable, recipe_of

    assert isinstance(table, DeviceTable)
    return DeviceRows(table, encoder, recipe_of(encoder, table.n_columns))
