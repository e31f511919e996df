"""The options that `shapquad explain` and `shapquad report` share."""

# ruff: noqa: RUF009
# (the calls in `Options` return fields, and no shared defaults)

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import StrEnum
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Scale = StrEnum("Scale", "raw response log_loss")
Device = StrEnum("Device", "cpu cuda")
Dtype = StrEnum("Dtype", "float64 float32")


def _option(
    default: Any, help: str, metavar: str | None = None, name: str = "", **more: Any
) -> Any:
    """A field of `Options`. A flag with a `name` gets no negative twin such as --no-transformed."""
    option = Option(*filter(None, [name]), metavar=metavar, help=help, **more)
    return field(default=default, metadata={"option": option})


def _repeatable(help: str, metavar: str) -> Any:
    return _option(None, f"{help} May be repeated.", metavar)


@dataclass(frozen=True)
class Options:
    background: Path | None = _option(None, "Rows whose values an absent feature takes.")
    index: str = _option("shapley", "shapley, banzhaf, banzhaf:P or beta:ALPHA,BETA.")
    scale: Scale = _option(Scale.raw, "The additive scale, the probability or mean, or the loss.")
    class_name: str | None = _option(None, "The one class or target to explain.", name="--class")
    keep: list[str] | None = _repeatable("A column to carry along, such as an id.", "COLUMN")
    offset: str | None = _option(None, "Each row's base_margin or init_score.", "COLUMN")
    target: str | None = _option(None, "The true targets, for --scale log_loss.", "COLUMN")
    relative_error: float = _option(
        0.01,
        "The standard error of sampled values, as a share of the row's largest. 0 is exact.",
        "SHARE",
        min=0,
    )
    times: float = _option(1.0, "Multiplies the values and the base value.", "NUMBER")
    plus: float = _option(0.0, "Is then added to the base value.", "NUMBER")
    scale_name: str | None = _option(None, "What to call the scale, such as points.", "TEXT")
    relativities: bool = _option(
        False, "Show the values of a log scale as factors, exp(value).", name="--relativities"
    )
    group: list[str] | None = _repeatable("Columns that act as one feature.", "NAME=A,B")
    transformed: bool = _option(
        False, "Explain the columns that a pipeline's last step receives.", name="--transformed"
    )
    missing: float | None = _option(
        None, "What marked a missing value when an XGBoost model was trained.", "NUMBER"
    )
    threads: int | None = _option(None, "By default, one for each core.", min=1)
    device: Device = _option(Device.cpu, "Where to compute: the processor or an NVIDIA GPU.")
    dtype: Dtype = _option(Dtype.float64, "The float type of the values.")
    progress: bool | None = _option(None, "Show a bar. By default, in a terminal.")
    encoding: str = _option("utf-8", "The encoding of CSV input, such as cp1252.")
    decimal: str | None = _option(None, "The decimal mark of CSV input, if it is unclear.", "MARK")
    text: list[str] | None = _repeatable("A CSV column to take as text, just as it is.", "COLUMN")
    trust: list[str] | None = _repeatable("A type that a skops file may hold.", "TYPE")
    allow_pickle: bool = _option(
        False, "Load a pickle or joblib file, which can run any code.", name="--allow-pickle"
    )


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Options` in place of a command's first parameter."""
    _, *parameters = signature(command).parameters.values()
    for own in fields(Options):
        kind = Annotated[own.type, own.metadata["option"]]  # type: ignore[name-defined]
        parameters.append(
            Parameter(own.name, Parameter.KEYWORD_ONLY, default=own.default, annotation=kind)
        )

    @functools.wraps(command)
    def run(**given: Any) -> None:
        options = Options(**{own.name: given.pop(own.name) for own in fields(Options)})
        command(options, **given)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
