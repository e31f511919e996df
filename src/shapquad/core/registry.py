"""Which game each form of model is played by. Nothing else asks what kind of model it holds."""

from __future__ import annotations

from shapquad.core.game import Game, GameSpec
from shapquad.errors import UnsupportedModelError
from shapquad.lazy import load
from shapquad.models.form import Form

# For a form's class and a device, the module whose `build_game(form, spec)` makes the game. They
# go by name, so that `import shapquad` loads neither Numba nor CUDA.
GAMES = {
    ("TreeEnsemble", "cpu"): "shapquad.trees.build",
    ("TreeEnsemble", "cuda"): "shapquad.trees.cuda.game",
    ("ProductForm", "cpu"): "shapquad.products.game",
    ("ProductForm", "cuda"): "shapquad.products.cuda.game",
    ("MixedForm", "cpu"): "shapquad.mixing.game",
    ("TableSum", "cpu"): "shapquad.tables",
    ("VaryingSlope", "cpu"): "shapquad.slopes",
    ("FormSum", "cpu"): "shapquad.sums",
    ("FormSum", "cuda"): "shapquad.sums",
}


def module_of(form: Form, device: str) -> str:
    """The entry of the form's class, or of its nearest ancestor that has one."""
    for kind in type(form).__mro__:
        if module := GAMES.get((kind.__name__, device)):
            return module
    raise UnsupportedModelError(f'A {type(form).__name__} has no game on device="{device}".')


def build_game(form: Form, spec: GameSpec) -> Game:
    return load(module_of(form, spec.device)).build_game(form, spec)
