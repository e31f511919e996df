"""Reads CatBoost models, live or saved, from their binary format, whose arrays NumPy can view."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.errors import listing
from shapquad.models.reading import Reading
from shapquad.models.schemas import Derivation, InputSchema
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.readers.catboost.cbm import MAGIC, CbmField, CbmModel, saved_by
from shapquad.readers.catboost.encoder import CatBoostEncoder
from shapquad.readers.catboost.json_files import json_to_cbm
from shapquad.readers.catboost.library import OwnModel
from shapquad.readers.catboost.model_features import ModelFeatures, read_features
from shapquad.readers.catboost.nodes import read_nodes
from shapquad.readers.catboost.objectives import read_objective
from shapquad.readers.common.refusals import check, faults_reported, not_fitted, unsupported
from shapquad.releases import installed


def read(model: Any) -> Reading:
    """Read a CatBoost, CatBoostRegressor, CatBoostClassifier or CatBoostRanker."""
    from catboost import CatBoost, CatBoostClassifier

    if not isinstance(model, CatBoost):
        raise unsupported(model, "it is not one of CatBoost's models")
    if not model.is_fitted():
        raise not_fitted(model)
    with faults_reported("The CatBoost model", "catboost", installed("catboost")):
        # Pickling calls this private method too. The public way would go through a file.
        return _read_cbm(model._serialize_model(), isinstance(model, CatBoostClassifier))


def read_file(path: Path) -> Reading:
    """Read a model that CatBoost saved as .cbm or as JSON."""
    content = path.read_bytes()
    release = saved_by(content)
    data = content if content.startswith(MAGIC) else json_to_cbm(path, release)
    with faults_reported("The CatBoost model", "catboost", release):
        return _read_cbm(data)


def _read_cbm(data: bytes, is_classifier: bool = False) -> Reading:
    model = CbmModel.parse(data)
    features = read_features(model)
    form, used = _read_trees(model, features)
    outputs, predicted = read_objective(model.metadata, form.n_outputs, is_classifier)

    own_model = OwnModel(data, features, predicted)
    encoder, n_inputs = CatBoostEncoder(own_model, used), len(features.positions)
    if encoder.estimated_inputs and not (own_model.is_symmetric and find_spec("catboost")):
        reason = "its text or embedding features can be read only in symmetric trees, by CatBoost"
        instead = 'Install catboost, and fit with grow_policy="SymmetricTree"'
        raise unsupported("CatBoost model", reason, instead)
    combinations = tuple(sorted({members for members in encoder.members if len(members) > 1}))
    combined = {members: n_inputs + number for number, members in enumerate(combinations)}
    return Reading(
        form=form,
        inputs=InputSchema(
            count=n_inputs,
            encode=encoder,
            sources=np.array([combined.get(m, m[0]) for m in encoder.members], np.int64),
            names=features.names,
            labels=encoder.labels,
            combinations=combinations,
            combined={c: Derivation(own, "CTR", True) for c, own in encoder.combined.items()},
        ),
        outputs=outputs,
        own_output=encoder.own_output if find_spec("catboost") else None,
        inexact_reason=_inexact_reason(encoder.mixed_inputs, features.names),
    )


def _read_trees(model: CbmModel, features: ModelFeatures) -> tuple[TreeEnsemble, Ints]:
    """The form, and which of the features' columns are its columns."""
    values, weights, bias = _read_leaves(model)
    nodes = read_nodes(model, weights, len(bias))
    splits = model.vector(CbmField.SPLITS, "<i4")
    is_split = nodes.left != LEAF
    # Leaves are given split 0, so one is added for the model that has none.
    column, border, missing_left = (
        np.append(listed, 0)
        for listed in (features.split_column, features.split_border, features.split_missing_left)
    )
    n_splits = len(features.split_column)
    check(
        ((splits >= 0) & (splits < max(n_splits, 1))).all()
        and (n_splits > 0 or not is_split.any()),
        "a tree has an unknown split",
    )
    is_used = np.bincount(nodes.split[is_split], minlength=len(column)) > 0
    used = np.unique(column[is_used])
    has_output_axis = len(bias) > 1
    form = TreeEnsemble(
        left=nodes.left,
        right=nodes.right,
        feature=(np.searchsorted(used, column) * is_used).take(nodes.split),
        threshold=border.take(nodes.split),
        missing_left=missing_left.astype(bool).take(nodes.split),
        value=(values if has_output_axis else values[:, 0]).take(nodes.leaf, axis=0),
        cover=nodes.cover,
        tree_sizes=nodes.tree_sizes,
        n_features=len(used),
        base_value=bias if has_output_axis else bias[0],
        copy=False,
    )
    return form, used


def _read_leaves(model: CbmModel) -> tuple[Floats, Floats, Floats]:
    """The scaled values and the weights of the leaves, and each output's bias."""
    n_outputs = model.scalar(CbmField.N_OUTPUTS, "<i4")
    values, weights, bias = (
        model.vector(field, "<f8")
        for field in (CbmField.LEAF_VALUES, CbmField.LEAF_WEIGHTS, CbmField.BIASES)
    )
    if len(values) and not len(weights):
        raise unsupported(
            "CatBoost model", "it was saved without the weights of its leaves", "Fit it again"
        )
    check(
        0 < n_outputs <= max(len(values), len(bias), 1)
        and len(values) == n_outputs * len(weights)
        and len(bias) in (0, n_outputs),
        "its leaves do not match its outputs",
    )
    if not len(bias):
        bias = np.full(n_outputs, model.scalar(CbmField.BIAS, "<f8"))
    return values.reshape(-1, n_outputs) * model.scalar(CbmField.SCALE, "<f8", 1), weights, bias


def _inexact_reason(mixed_inputs: list[int], names: tuple[str, ...] | None) -> str | None:
    if not mixed_inputs:
        return None
    listed = listing([names[at] if names else at for at in mixed_inputs])
    return (
        f"The model splits on combinations of columns ({listed}). As in CatBoost's own "
        f"SHAP, a combination is one player, whose value goes in equal parts to its CTR columns "
        f"and not to its numeric or one-hot ones. For exact values, fit with "
        f"max_ctr_complexity=1, or pass a background of up to 1,000 rows."
    )
