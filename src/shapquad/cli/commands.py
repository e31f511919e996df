"""The commands and their options."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer
from typer import Argument, Option

from shapquad.cli.demo import run_demo
from shapquad.cli.jobs import explanation_of, prepare, stored_explanation
from shapquad.cli.messages import for_the_command, say
from shapquad.cli.writing import PARQUET_SUFFIXES, SUFFIXES, explain_file
from shapquad.data import as_table
from shapquad.plots.report import report as write_report
from shapquad.results import display
from shapquad.results.storage.reading import is_parquet

app = typer.Typer(
    help="Exact Shapley values for tree ensembles and kernel models. Try: shapquad demo",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class ScaleChoice(StrEnum):
    raw = "raw"
    response = "response"
    log_loss = "log_loss"


class DeviceChoice(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class DtypeChoice(StrEnum):
    float64 = "float64"
    float32 = "float32"


class DirectionChoice(StrEnum):
    both = "both"
    up = "up"
    down = "down"


Model = Annotated[
    Path, Argument(metavar="MODEL", help="An XGBoost, LightGBM, CatBoost, ONNX or skops file.")
]
Data = Annotated[
    Path, Argument(metavar="DATA", help="A CSV, Parquet or Feather file, or a Parquet folder.")
]
Page = Annotated[Path, Option("--output", "-o", help="The HTML file to write.")]
Background = Annotated[Path | None, Option(help="Rows whose values an absent feature takes.")]
IndexName = Annotated[str, Option(help="shapley, banzhaf, banzhaf:P or beta:ALPHA,BETA.")]
OnScale = Annotated[
    ScaleChoice, Option(help="The model's additive scale, its probability or mean, or its loss.")
]
Target = Annotated[
    str | None, Option(metavar="COLUMN", help="The column of true targets, for --scale log_loss.")
]
RelativeError = Annotated[
    float,
    Option(
        min=0,
        metavar="SHARE",
        help="The standard error of sampled values, as a share of the row's largest. 0 is exact.",
    ),
]
Times = Annotated[float, Option(metavar="NUMBER", help="Multiplies the values and the base value.")]
Plus = Annotated[float, Option(metavar="NUMBER", help="Is then added to the base value.")]
ScaleName = Annotated[
    str | None, Option(metavar="TEXT", help="What to call the scale, such as points.")
]
Relativities = Annotated[
    bool, Option("--relativities", help="Show the values of a log scale as factors, exp(value).")
]
Class = Annotated[str | None, Option("--class", help="The one class or target to explain.")]
Keep = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="A column to carry along, such as an id. May be repeated."),
]
Offset = Annotated[
    str | None,
    Option(metavar="COLUMN", help="The column of each row's base_margin or init_score."),
]
Group = Annotated[
    list[str] | None,
    Option(metavar="NAME=A,B", help="Columns that act as one feature. May be repeated."),
]
Transformed = Annotated[
    bool, Option("--transformed", help="Explain the columns that a pipeline's last step receives.")
]
Missing = Annotated[
    float | None,
    Option(metavar="NUMBER", help="What marked a missing value when an XGBoost model was trained."),
]
Threads = Annotated[int | None, Option(min=1, help="By default, one for each core.")]
Device = Annotated[DeviceChoice, Option(help="Where to compute: the processor or an NVIDIA GPU.")]
Dtype = Annotated[DtypeChoice, Option(help="The float type of the values.")]
WithData = Annotated[
    bool,
    Option("--with-data", help="Add the inputs to a Parquet output, for plots of the loaded file."),
]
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
    scale: OnScale = ScaleChoice.raw,
    class_name: Class = None,
    keep: Keep = None,
    reasons: Annotated[int, Option(min=0, help="How many top reasons to add to each row.")] = 0,
    direction: Annotated[
        DirectionChoice, Option(help="Which way reasons push.")
    ] = DirectionChoice.both,
    with_data: WithData = False,
    offset: Offset = None,
    target: Target = None,
    relative_error: RelativeError = 0.01,
    times: Times = 1.0,
    plus: Plus = 0.0,
    scale_name: ScaleName = None,
    relativities: Relativities = False,
    group: Group = None,
    transformed: Transformed = False,
    missing: Missing = None,
    threads: Threads = None,
    device: Device = DeviceChoice.cpu,
    dtype: Dtype = DtypeChoice.float64,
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
    if with_data and output.suffix.lower() not in PARQUET_SUFFIXES:
        raise ValueError("--with-data needs a Parquet output. For CSV, use --keep COLUMN.")
    job, source = prepare(SimpleNamespace(**locals()))
    way: Any = direction.value
    job = replace(job, reasons=reasons, direction=way)
    n_rows = explain_file(job, source, output, progress, with_data)

    about = explanation_of(job, source.no_rows())
    left_out = display.count(source.file.n_empty, "empty row")
    say(
        f"wrote {display.count(n_rows, 'row')} to {output}: {display.index_name(job.index)} "
        f"{'relativities' if relativities else 'values'} ({display.measure(about)})."
        + (" The model was called on mixtures of rows." if about.calls_model else "")
        + (" A row is exact where its standard errors are 0." if job.explainer.may_sample else "")
        + (f" Left out {left_out}." if source.file.n_empty else "")
        + ("" if source.file.has_header else " Found no header, so the first line is a row.")
    )
    for caveat in display.caveats(about):
        say(for_the_command(f"warning: {caveat}."))


@app.command()
def report(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A model file, or a stored result in Parquet.")
    ],
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="The rows, unless MODEL is a stored result.")
    ] = None,
    output: Page = Path("report.html"),
    background: Background = None,
    index: IndexName = "shapley",
    scale: OnScale = ScaleChoice.raw,
    class_name: Class = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column that is no input. May be repeated."),
    ] = None,
    row: Annotated[
        list[int] | None, Option(help="A row to draw, counted from 0. May be repeated.")
    ] = None,
    title: Annotated[str, Option(help="The page's heading.")] = "Model explanation",
    segments: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="An input or a kept column to split by. May be repeated."),
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="COLUMN", help="An input or a kept column, such as exposure.")
    ] = None,
    offset: Offset = None,
    target: Target = None,
    relative_error: RelativeError = 0.01,
    times: Times = 1.0,
    plus: Plus = 0.0,
    scale_name: ScaleName = None,
    relativities: Relativities = False,
    group: Group = None,
    transformed: Transformed = False,
    missing: Missing = None,
    threads: Threads = None,
    device: Device = DeviceChoice.cpu,
    dtype: Dtype = DtypeChoice.float64,
    progress: Progress = None,
    encoding: Encoding = "utf-8",
    decimal: DecimalMark = None,
    text: Text = None,
    trust: Trust = None,
    allow_pickle: AllowPickle = False,
) -> None:
    """Write one HTML page that works offline, for a model and its rows or for a stored result."""
    given = SimpleNamespace(**locals())
    shown: dict[str, Any]
    kept: dict[str | None, Any] = {}  # which a stored result finds by name
    if is_parquet(model):
        shown, about = {"explainer": stored_explanation(given, report)}, {"Result file": model.name}
    elif data is None:
        raise ValueError(
            f"{model} is {'no stored result' if model.exists() else 'missing'}. Pass a model and "
            f"its DATA, or the Parquet file that shapquad explain wrote."
        )
    else:
        job, source = prepare(given)
        batch, about = source.whole(), {"Data file": f"{data.name}, with rows counted from 0"}
        kept = {name: as_table(batch.kept.select([name])) for name in batch.kept.column_names}
        if job.convert is None:
            shown = {"explainer": job.explainer, "X": batch.inputs, "index": job.index}
            shown |= {"offset": batch.offset, "y": batch.y, "output_name": job.output_name}
        else:
            shown = {"explainer": explanation_of(job, batch)}
    write_report(
        **shown,
        path=output,
        rows=row or None,
        title=title,
        about=about,
        segments=[kept.get(name, name) for name in segments or ()],
        weights=kept.get(weights, weights),
        relativities=relativities,
    )
    say(f"wrote {output}.")


@app.command()
def demo(output: Page = Path("shapquad-demo.html")) -> None:
    """Explain a real model on real data. It needs no files and no network."""
    run_demo(output)
