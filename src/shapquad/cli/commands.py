"""The commands and their options."""

from collections.abc import Hashable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from shapquad.batches import BatchExplainer
from shapquad.cli import say
from shapquad.cli.demo import run_demo
from shapquad.cli.models import load_model
from shapquad.cli.outputs import SUFFIXES, require_not_an_input
from shapquad.cli.sources import CsvOptions, Source
from shapquad.cli.streaming import explain_file
from shapquad.explainers.explainer import Explainer
from shapquad.indices import Banzhaf, BetaShapley, Index, Shapley
from shapquad.plots.report import report as write_report
from shapquad.readers.reading import Reading
from shapquad.results import wording
from shapquad.results.keys import by_name

app = typer.Typer(
    help="Exact Shapley values for tree ensembles and kernel models. Try: shapquad demo",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_INDICES = {"shapley": Shapley, "banzhaf": Banzhaf, "beta": BetaShapley}


class Scale(StrEnum):
    raw = "raw"
    response = "response"


class Direction(StrEnum):
    both = "both"
    up = "up"
    down = "down"


Model = Annotated[
    Path, Argument(metavar="MODEL", help="An XGBoost, LightGBM, CatBoost or skops file.")
]
Data = Annotated[Path, Argument(metavar="DATA", help="A CSV or Parquet file.")]
Page = Annotated[Path, Option("--output", "-o", help="The HTML file to write.")]
Background = Annotated[Path | None, Option(help="Rows whose values an absent feature takes.")]
IndexName = Annotated[str, Option(help="shapley, banzhaf, banzhaf:P or beta:ALPHA,BETA.")]
OnScale = Annotated[Scale, Option(help="The model's additive scale, or its probability or mean.")]
Class = Annotated[str | None, Option("--class", help="The one class or target to explain.")]
Keep = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="A column to carry along, such as an id. May be repeated."),
]
Threads = Annotated[int | None, Option(min=1, help="By default, one for each core.")]
Progress = Annotated[bool | None, Option(help="Show a bar. By default, in a terminal.")]
Encoding = Annotated[str, Option(help="The encoding of CSV input, such as cp1252.")]
DecimalMark = Annotated[
    str | None, Option(metavar="MARK", help="The decimal mark of CSV input, if it is unclear.")
]
Text = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="A CSV column to take as text, just as it is. May be repeated."),
]
Trust = Annotated[
    list[str] | None,
    Option(metavar="TYPE", help="A type that a skops file may hold. May be repeated."),
]
AllowPickle = Annotated[
    bool, Option("--allow-pickle", help="Load a pickle or joblib file, which can run any code.")
]


@app.command()
def explain(
    model: Model,
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="A .parquet, .csv or .tsv file.")],
    background: Background = None,
    index: IndexName = "shapley",
    scale: OnScale = Scale.raw,
    class_name: Class = None,
    keep: Keep = None,
    reasons: Annotated[int, Option(min=0, help="How many top reasons to add to each row.")] = 0,
    direction: Annotated[Direction, Option(help="Which way reasons push.")] = Direction.both,
    threads: Threads = None,
    progress: Progress = None,
    encoding: Encoding = "utf-8",
    decimal: DecimalMark = None,
    text: Text = None,
    trust: Trust = None,
    allow_pickle: AllowPickle = False,
) -> None:
    """Write each feature's value in each row, with the base value and the model's output."""
    if output.suffix.lower() not in SUFFIXES:
        raise ValueError(f"The output must end in one of {', '.join(SUFFIXES)}, unlike {output}.")
    _check_paths(output, model, data, background)
    weighting, options = _index(index), _csv_options(encoding, decimal, text)
    reading = load_model(model, allow_pickle, trust or ())
    source = Source(data, reading, options, keep or ())
    explainer = _explainer(reading, background, options, keep, scale, threads, False)
    way: Any = direction.value
    output_name = _output_name(explainer, class_name)
    job = BatchExplainer(explainer, weighting, source.kept_names, output_name, reasons, way)
    n_rows = explain_file(job, source, output, progress)

    about = explainer([], weighting)
    about = about if output_name is None else about.single_output(output_name)
    left_out = wording.count(source.file.n_empty, "empty row")
    say(
        f"wrote {wording.count(n_rows, 'row')} to {output}: {wording.index_name(weighting)} "
        f"values ({wording.measure(about)})."
        + (f" Left out {left_out}." if source.file.n_empty else "")
    )
    for caveat in wording.caveats(about):
        say(f"warning: {caveat}.")


@app.command()
def report(
    model: Model,
    data: Data,
    output: Page = Path("report.html"),
    background: Background = None,
    index: IndexName = "shapley",
    scale: OnScale = Scale.raw,
    class_name: Class = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column that is no input of a model without names."),
    ] = None,
    row: Annotated[
        list[int] | None, Option(help="A row to draw, counted from 0. May be repeated.")
    ] = None,
    title: Annotated[str, Option(help="The page's heading.")] = "Model explanation",
    threads: Threads = None,
    progress: Progress = None,
    encoding: Encoding = "utf-8",
    decimal: DecimalMark = None,
    text: Text = None,
    trust: Trust = None,
    allow_pickle: AllowPickle = False,
) -> None:
    """Write one HTML page of plots that works offline."""
    _check_paths(output, model, data, background)
    weighting, options = _index(index), _csv_options(encoding, decimal, text)
    reading = load_model(model, allow_pickle, trust or ())
    source = Source(data, reading, options, keep or ())
    explainer = _explainer(reading, background, options, keep, scale, threads, progress)
    write_report(
        explainer,
        source.whole(),
        output,
        rows=row or None,
        title=title,
        output_name=_output_name(explainer, class_name),
        index=weighting,
    )
    say(f"wrote {output}.")


@app.command()
def demo(output: Page = Path("shapquad-demo.html")) -> None:
    """Explain a real model on real data. It needs no files and no network."""
    run_demo(output)


def _check_paths(output: Path, *inputs: Path | None) -> None:
    for path in inputs:
        if path is not None and not path.is_file():
            raise ValueError(
                f"{path} {'is not a regular file' if path.exists() else 'is missing'}."
            )
    require_not_an_input(output, inputs)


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


def _csv_options(encoding: str, decimal: str | None, text: list[str] | None) -> CsvOptions:
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal takes a point or a comma, not {decimal!r}.")
    return CsvOptions(encoding, decimal, text or ())


def _explainer(
    reading: Reading,
    background: Path | None,
    options: CsvOptions,
    keep: list[str] | None,
    scale: Scale,
    threads: int | None,
    progress: bool | None,
) -> Explainer:
    rows = None
    if background is not None:
        rows = Source(background, reading, options, keep or (), needs_kept=False).whole()
    return Explainer(reading, rows, output=scale.value, n_jobs=threads, progress=progress)


def _output_name(explainer: Explainer, text: str | None) -> Hashable | None:
    if text is None:
        return None
    names = explainer([]).output_axis or explainer.output_names
    if not names:
        raise ValueError("--class needs a model with classes or with several targets.")
    return names[by_name(text, [str(name) for name in names], "explained class or target")]
