"""Reads GPBoost's trees, which it saves in LightGBM's text format. Random effects are left out."""

from __future__ import annotations

import re
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.models.links import NoResponse
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.common import boosters
from shapquad.readers.common.borrowing import BorrowedBooster
from shapquad.readers.common.refusals import faults_reported, no_reader, not_fitted, unsupported
from shapquad.readers.lightgbm.encoder import LightGBMEncoder
from shapquad.readers.lightgbm.reader import read_saved

_FIXED_EFFECT = OutputSchema(
    "fixed effect", NoResponse("its response also depends on the random effects")
)
# GPBoost's own objectives, which LightGBM's reader does not know.
_OBJECTIVES = {
    "tobit": OutputSchema(),
    "mean_scale_regression": OutputSchema(
        "distribution parameter",
        NoResponse("it predicts a mean and a variance"),
        names=("mean", "log variance"),
    ),
}


def read(model: Any) -> Reading:
    """The raw output is `predict(X, pred_latent=True, ignore_gp_model=True)`."""
    import gpboost

    booster = model
    if isinstance(model, gpboost.GPBoostModel):
        booster = model._Booster
    elif not isinstance(model, gpboost.Booster):
        raise no_reader(model)
    if booster is None or not booster.num_trees():
        raise not_fitted(model)
    text = _export(booster)
    if "\nis_linear=1\n" in text:
        raise unsupported(model, "its leaves are linear models", "Fit it with linear_tree=False")
    found = re.search(r"\nobjective=(\w+).*", text)
    outputs = _FIXED_EFFECT if booster.has_gp_model else found and _OBJECTIVES.get(found[1])
    known = text.replace(found[0], "", 1) if found and outputs else text
    with faults_reported(f"The export of this {type(model).__name__}", "lightgbm", ""):
        reading = read_saved(known.encode(), "")
    form, encoder = reading.form, reading.inputs.encode
    assert isinstance(form, TreeEnsemble)
    assert isinstance(encoder, LightGBMEncoder)
    if _parameter(text, "use_nesterov_acc"):
        weights = _momentum_weights(text, form.n_trees // form.n_outputs).repeat(form.n_outputs)
        form.value *= weights.repeat(np.diff(form.tree_starts))[:, None]
    if not outputs:
        outputs = reading.outputs
        if isinstance(model, gpboost.GPBoostClassifier):
            outputs = outputs.with_classes(np.asarray(model.classes_).tolist(), form.n_outputs)
    encoder = _Encoder(**{field.name: getattr(encoder, field.name) for field in fields(encoder)})
    return replace(
        reading,
        inputs=replace(reading.inputs, encode=encoder),
        outputs=outputs,
        own_output=_OwnScore(text, encoder, booster),
    )


def _export(booster: Any) -> str:
    """The trees alone. Exporting the random effects too needs the training rows, and is slow."""
    trees = SimpleNamespace(**vars(booster) | {"has_gp_model": False})
    text = type(booster).model_to_string(trees)
    # The text rounds this rate to 6 digits, but a booster that was not reloaded uses all of them.
    if hasattr(booster, "train_set") and (rate := booster.params.get("nesterov_acc_rate")):
        text = re.sub(r"(?<=\n\[nesterov_acc_rate: )[^\]]*", repr(float(rate)), text)
    return text


def _parameter(text: str, name: str) -> float:
    footer = text.rpartition("\nend of trees\n")[2]
    return float(footer.partition(f"[{name}: ")[2].partition("]")[0] or 0)


def _momentum_weights(text: str, n_rounds: int) -> Floats:
    """What each round's trees count for under Nesterov's acceleration.

    Round i moves the score by its trees plus momentum[i] times the move of round i - 1, so
    weight[i] = 1 + momentum[i + 1] * weight[i + 1].
    """
    rounds, schedule = np.arange(n_rounds), _parameter(text, "momentum_schedule_version")
    rate = 1 - 3 / (6 + rounds) if schedule == 1 else _parameter(text, "nesterov_acc_rate")
    momentum = (rounds >= max(2, _parameter(text, "momentum_offset"))) * (schedule < 2) * rate
    weights = np.ones(n_rounds)
    for later in range(n_rounds - 1, 0, -1):
        weights[later - 1] += momentum[later] * weights[later]
    return weights


class _Encoder(LightGBMEncoder):
    def is_narrowed(self, table: Table) -> bool:
        """GPBoost also rounds a pandas frame to float32, unless its `values` are floats."""
        if not boosters.is_pandas(table):
            return super().is_narrowed(table)
        types = [kind for kind in table.native.dtypes if isinstance(kind, np.dtype)]
        kinds = {kind.kind for kind in types}
        return "b" in kinds or (bool(kinds) and kinds <= {"i", "u"})


class _OwnScore:
    """GPBoost's own raw score, for the model as it was read."""

    def __init__(self, text: str, encoder: _Encoder, booster: Any = None) -> None:
        self.text, self.encoder, self._borrowed = text, encoder, BorrowedBooster(booster)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text, self.encoder)

    def _load(self) -> Any:
        import gpboost

        return gpboost.Booster(model_str=self.text, silent=True)

    def __call__(self, table: Table) -> Any:
        sources, recodings = self.encoder.sources, self.encoder.recodings(table)
        if self.encoder.is_narrowed(table):
            rows = boosters.coded_rows(table, sources, recodings).astype(np.float32)
        elif (rows := boosters.labelled_rows(table, sources, recodings)) is None:
            rows = boosters.coded_rows(table, sources, recodings)
        # The booster's `predict` is this call, but it turns some objectives' scores into a dict.
        predictor = self._borrowed.get(self._load)._to_predictor({"num_threads": 1})
        return predictor.predict(rows, raw_score=True)
