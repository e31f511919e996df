"""From the options that `explain` and `report` share to an explainer and its rows."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from shapquad.batches import BatchExplainer
from shapquad.cli.model_files import load_model, raw_inputs
from shapquad.cli.options import Options
from shapquad.cli.sources import CsvOptions, DataFile, InputBatch, first_rows
from shapquad.cli.writing import require_not_an_input
from shapquad.errors import UnsupportedModelError
from shapquad.explainer import Explainer
from shapquad.indices import Banzhaf, BetaShapley, Index, Shapley
from shapquad.models.reading import Reading
from shapquad.readers import example_rows, read_model
from shapquad.results.explanation import Explanation
from shapquad.results.origins import name_of
from shapquad.results.relativities import Units
from shapquad.results.selection import by_name
from shapquad.results.storage import load

_INDICES = {"shapley": Shapley, "banzhaf": Banzhaf, "beta": BetaShapley}
# The options that mean something without a model.
_FOR_STORED_RESULTS = ("class_name", "progress", "times", "plus", "scale_name", "relativities")


def prepare(
    path: Path, data: Path, output: Path, given: Options
) -> tuple[BatchExplainer, DataFile]:
    """The job for the model at `path`, still without reasons, and its rows."""
    for own in filter(None, (path, data, given.background)):
        if not (own.is_file() or (own.is_dir() and own != path)):
            raise ValueError(f"{own} {'is not a regular file' if own.exists() else 'is missing'}.")
    require_not_an_input(output, [path, data, given.background])
    index, groups = _index(given.index), _groups(given.group or [])
    if given.decimal not in (None, ".", ","):
        raise ValueError(f"--decimal takes a point or a comma, not {given.decimal!r}.")
    if (given.scale == "log_loss") != (given.target is not None):
        raise ValueError("--scale log_loss and --target COLUMN, the true targets, need each other.")
    options = CsvOptions(given.encoding, given.decimal, given.text or ())
    model = load_model(path, given.allow_pickle, given.trust or ())
    missing = math.nan if given.missing is None else given.missing
    name = name_of(model)
    name = name if isinstance(model, Path) else f"{path.name} ({name})"
    if not given.transformed:
        model = _read(model, given.background or data, given, options, missing)
    schema = raw_inputs(model, given.background is not None) if given.transformed else model.inputs
    classes = getattr(model, "classes_", None) if given.transformed else model.outputs.classes
    how = schema, options, given.keep or (), given.offset, given.target, classes
    source, background = DataFile(data, *how), None
    if given.background is not None:
        background = DataFile(given.background, *how, is_background=True).whole().inputs
    # A model without names gets the file's, so that groups can refer to them.
    needs_names = groups and schema.names is None and not given.transformed

    explainer = Explainer(
        model,
        background,
        output=str(given.scale),
        groups=groups,
        columns="transformed" if given.transformed else "input",
        feature_names=source.no_rows().inputs.column_names if needs_names else None,
        missing=missing if given.transformed else math.nan,
        relative_error=given.relative_error,
        n_jobs=given.threads,
        device=str(given.device),
        progress=given.progress,
        dtype=str(given.dtype),
    )
    explainer.model_name = name
    job = BatchExplainer(explainer, index, source.kept_names, None, 0, "both", given.offset)
    job = replace(job, y=given.target, relativities=given.relativities)
    if given.class_name is not None:
        choices = explanation_of(job, source.no_rows()).output_choices
        job = replace(job, output_name=_output_name(given.class_name, choices))
    if (conversion := (given.times, given.plus, given.scale_name)) != (1, 0, None):
        job = replace(job, convert=partial(_converted, *conversion))
    # An option that does not suit the model is refused before any row is explained.
    Units(explanation_of(job, source.no_rows()), job.relativities)
    return job, source


def _read(model: Any, path: Path, given: Options, options: CsvOptions, missing: float) -> Reading:
    """Read the model. One that records too little of its columns learns them from `path`."""
    try:
        return read_model(model, missing=missing)
    except UnsupportedModelError as refusal:
        if refusal.before_calling_advice is None or isinstance(model, Path):
            raise
    recorded = list(getattr(model, "feature_names_in_", ()))
    others = [*(given.keep or ()), given.offset, given.target]
    set_aside = [name for name in others if name is not None and name not in recorded]
    rows = first_rows(path, options, set_aside, recorded)
    with example_rows(rows, None, may_call=given.background is not None):
        return read_model(model, missing=missing)


def explanation_of(job: BatchExplainer, batch: InputBatch) -> Explanation:
    """The job's explanation of these rows."""
    return job.finished(job.explainer(batch.inputs, job.index, offset=batch.offset, y=batch.y))


def stored_explanation(path: Path, output: Path, given: Options) -> Explanation:
    """The result in a file, converted as the options ask."""
    for field in fields(given):
        if field.name not in _FOR_STORED_RESULTS and getattr(given, field.name) != field.default:
            option = field.name.replace("_", "-")
            raise ValueError(f"--{option} needs a model, and {path} is a stored result.")
    require_not_an_input(output, [path])
    result = load(path)
    if not isinstance(result, Explanation):
        raise ValueError(f"{path} holds interactions, and a report needs an explanation.")
    if given.class_name is not None:
        result = result.select(outputs=_output_name(given.class_name, result.output_choices))
    return _converted(given.times, given.plus, given.scale_name, result)


def _converted(times: float, plus: float, name: str | None, values: Explanation) -> Explanation:
    values = values * times + plus
    return values if name is None else values.with_scale(name)


def _index(text: str) -> Index:
    name, _, parameters = text.lower().partition(":")
    try:
        numbers = [float(number) for number in parameters.split(",")] if parameters else []
        return _INDICES[name](*numbers)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"--index takes shapley, banzhaf, banzhaf:P with P between 0 and 1, or "
            f"beta:ALPHA,BETA with both positive, not {text!r}."
        ) from None


def _groups(texts: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        name, _, columns = text.partition("=")
        if not (name.strip() and columns):
            raise ValueError(f"--group takes NAME=COLUMN,COLUMN, not {text!r}.")
        groups.setdefault(name.strip(), []).extend(map(str.strip, columns.split(",")))
    return groups


def _output_name(text: str, choices: list[Hashable]) -> Hashable:
    if not choices:
        raise ValueError("--class needs a model with classes or with several targets.")
    return choices[by_name(text, [str(name) for name in choices], "class or target")]
