"""Reads the results of statsmodels' linear and generalised linear models, with formulas or not."""

from __future__ import annotations

import ast
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.models.heads import Chain
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import CLASS_SCORES, OutputSchema
from shapquad.readers.common.containers import as_dense_numbers
from shapquad.readers.common.formulas import Design, FormulaTerm, formulaic_terms, read_formula
from shapquad.readers.common.generalised import (
    LINKS,
    outputs_of,
    outputs_of_family,
    with_exact_mean,
)
from shapquad.readers.common.refusals import no_reader

# The classes go by their exact names, since many of their subclasses predict in other ways.
_LINEAR = ("OLS", "WLS", "GLS", "GLSAR", "QuantReg", "RLM", "MixedLM")
_COUNTS = ("Poisson", "NegativeBinomial", "NegativeBinomialP", "GeneralizedPoisson")
_OTHERS = ("GLM", "GEE", "Logit", "Probit", "MNLogit")


def read(results: Any) -> Reading:
    """The raw output is the linear predictor, without an offset or an exposure."""
    if hasattr(results, "fit") and hasattr(results, "endog_names"):
        raise ValueError(
            f"This {type(results).__name__} holds no coefficients. Pass the results that its fit "
            f"method returns."
        )
    model: Any = getattr(results, "model", None)
    kind, is_own = type(model).__name__, type(model).__module__.startswith("statsmodels.")
    if not is_own or kind not in _LINEAR + _COUNTS + _OTHERS:
        raise no_reader(results)
    coefficients = np.asarray(getattr(results, "fe_params", results.params), np.float64)
    options: dict[str, Any] = {} if kind in _LINEAR else {"which": "linear"}
    if kind in _COUNTS:  # they end in a dispersion, and some would reuse the offsets of training
        coefficients = coefficients[: len(coefficients) - getattr(model, "k_extra", 0)]
        options |= {"offset": 0.0, "exposure": 1.0}
    elif kind == "MNLogit":  # the first class is the reference
        coefficients = np.column_stack([np.zeros(len(coefficients)), coefficients])
    outputs, predict = _outputs(model, kind), partial(_predict, results, options)
    if (spec := _spec(results)) is not None:
        order = [name for name in model.data.frame if isinstance(name, str)]
        terms = _patsy_terms(spec, order) if _is_patsy(spec) else formulaic_terms(spec)
        design_of = partial(_design, results)
        return read_formula(terms, design_of, coefficients, 0.0, predict, outputs, order)
    form = LinearModel(coefficients)
    has_names = type(model.data).__name__ == "PandasData" and _had_columns(model.data)
    columns = getattr(model.data.orig_exog, "columns", model.exog_names)[: form.n_features]
    names = tuple(map(str, columns)) if has_names else None
    own = Chain(as_dense_numbers, predict)
    return with_exact_mean(Reading.of_plain_numbers(form, names, outputs=outputs, own_output=own))


def _had_columns(data: Any) -> bool:
    """Only the target may have come from pandas. After `remove_data`, only the names tell."""
    if data.orig_exog is not None:
        return not isinstance(data.orig_exog, np.ndarray | list)
    names = map(str, data.xnames or ())
    return not all(name == "const" or name.lstrip("x").isdigit() for name in names)


def _outputs(model: Any, kind: str) -> OutputSchema:
    if kind == "MNLogit":
        classes = list(model._ynames_map.values())
        return CLASS_SCORES.with_classes(classes, len(classes))
    if kind in _COUNTS:
        return OutputSchema.of_log_mean(1.0 if kind == "Poisson" else None)
    if kind in ("GLM", "GEE"):
        return outputs_of_family(model.family, model.family.link)
    return OutputSchema() if kind in _LINEAR else outputs_of(LINKS[kind.lower()], True)


def _predict(results: Any, options: dict[str, Any], rows: Any) -> Floats:
    return np.asarray(results.predict(rows, **options))


def _spec(results: Any) -> Any:
    """The fitted formula. Patsy's cannot be pickled, so we keep the results, which rebuild it."""
    data = results.model.data
    if not hasattr(results.model, "formula"):
        return None
    return data.model_spec if hasattr(data, "model_spec") else data.design_info


def _is_patsy(thing: Any) -> bool:
    return type(thing).__module__.startswith("patsy.")


def _design(results: Any, frame: Any) -> Design:
    if not _is_patsy(spec := _spec(results)):
        return [(np.asarray(spec.get_model_matrix(frame), np.float64), slice(None))]
    return [(_patsy_matrix(spec, frame), slice(None))]


def _patsy_matrix(spec: Any, frame: Any) -> Floats:
    """What `patsy.build_design_matrices` gives, but with NaN in the rows that it would drop.

    That function takes 0.5 ms for each factor, and loops over the rows' labels in Python.
    """
    values = {factor: _patsy_values(info, frame) for factor, info in spec.factor_infos.items()}
    blocks = []  # (columns, rows) for each subterm
    for subterm in chain.from_iterable(spec.term_codings.values()):
        product = np.ones((1, len(frame)))
        for factor in subterm.factors:  # of which the first varies fastest
            own = values[factor]
            if (contrast := subterm.contrast_matrices.get(factor)) is not None:
                of_missing = np.full(contrast.matrix.shape[1], np.nan)  # for the level -1
                own = np.vstack([contrast.matrix, of_missing]).T[:, own]
            product = (own[:, None] * product).reshape(-1, len(frame))
        blocks.append(product)
    return np.concatenate(blocks).T


def _patsy_values(info: Any, frame: Any) -> Any:
    """A factor's numbers, (columns, rows), or each row's level, which is -1 if it is missing."""
    import pandas as pd
    from patsy import NAAction
    from patsy.categorical import categorical_to_int

    values = info.factor.eval(info.state, frame)
    if info.type == "numerical":
        numbers = np.asarray(values).astype(np.float64, casting="same_kind")
        return numbers.reshape(len(frame), info.num_columns).T
    values = values.data if _is_patsy(values) else values  # C(x) gives a box that holds x
    codes, labels = pd.factorize(values if isinstance(values, pd.Series) else np.ravel(values))
    levels = categorical_to_int(np.asarray(labels), info.categories, NAAction(), info.factor)
    return np.append(levels, -1)[codes]


def _patsy_terms(spec: Any, columns: list[str]) -> list[FormulaTerm]:
    def mentioned(factor: Any) -> set[Any]:
        """The names in a factor's code, those quoted as in Q("a b") included."""
        nodes = list(ast.walk(ast.parse(factor.name().strip())))
        calls = [n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") == "Q"]
        quoted = {getattr(argument, "value", None) for call in calls for argument in call.args}
        return quoted | {node.id for node in nodes if isinstance(node, ast.Name)}

    return [
        FormulaTerm(
            term.name(),
            set().union(*map(mentioned, term.factors)).intersection(columns),
            range(own.start, own.stop),
        )
        for term, own in spec.term_slices.items()
    ]
