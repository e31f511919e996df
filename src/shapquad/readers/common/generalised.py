"""What the readers of generalised linear models share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from shapquad.data import Table
from shapquad.models.heads import Chain
from shapquad.models.links import Exp, FunctionLink, Identity, Link, Sigmoid
from shapquad.models.products import LinearModel, LogLinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema

LINKS: dict[str, Link] = {"identity": Identity(), "logit": Sigmoid(), "probit": FunctionLink(ndtr)}
_VARIANCE_POWERS = {"Poisson": 1.0, "Gamma": 2.0, "InverseGaussian": 3.0}


def outputs_of_family(family: Any, link: Any) -> OutputSchema:
    """For a family and a link of statsmodels or of glum, whose classes have much the same names."""
    kind = type(family).__name__.removesuffix("Distribution")
    is_known = type(link).__module__.startswith(("statsmodels.", "glum."))
    name = type(link).__name__.lower().removesuffix("link") if is_known else ""
    ours = LINKS.get(name, FunctionLink(link.inverse))
    if name == "log" or (name == "tweedie" and link.power == 1):
        power = getattr(family, "var_power", getattr(family, "power", _VARIANCE_POWERS.get(kind)))
        ours = Exp(variance_power=power or None)
    return outputs_of(ours, kind == "Binomial")


def outputs_of(link: Link, is_binary: bool) -> OutputSchema:
    """A linear predictor that `link` turns into a mean, or into the probability of a 1."""
    scales = {Identity: "prediction", Sigmoid: "log-odds", Exp: "log of the mean"}
    scale = scales.get(type(link), "linear predictor")
    if is_binary:
        return OutputSchema.of_classifier(scale, link).with_classes((0, 1), 1)
    return OutputSchema(scale, link, "prediction" if link == Identity() else "mean")


def with_exact_mean(reading: Reading, own_mean: Callable[[Table], Any] | None = None) -> Reading:
    """Under a log link, the mean is a product with one factor for each input, unless they mix.

    `own_mean` is the library's. By default it is the exponential of the library's raw output.
    """
    form, outputs = reading.form, reading.outputs
    is_product = isinstance(outputs.link, Exp) and not reading.inputs.combinations
    if not (is_product and isinstance(form, LinearModel) and form.n_outputs == 1):
        return reading
    mean = replace(
        reading,
        form=LogLinearModel(form),
        outputs=replace(outputs, scale=outputs.response_scale, link=Identity()),
        own_output=own_mean or (reading.own_output and Chain(reading.own_output, np.exp)),
    )
    return replace(reading, exact_response=mean)
