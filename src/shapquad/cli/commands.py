"""The commands and their options."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from shapquad.cli.demo import run_demo
from shapquad.cli.jobs import explanation_of, prepare, stored_explanation
from shapquad.cli.messages import for_the_command, say
from shapquad.cli.options import Options, with_options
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


Direction = StrEnum("Direction", "both up down")
Page = Annotated[Path, Option("--output", "-o", help="The HTML file to write.")]


@app.command()
@with_options
def explain(
    options: Options,
    model: Annotated[
        Path, Argument(metavar="MODEL", help="An XGBoost, LightGBM, CatBoost, ONNX or skops file.")
    ],
    data: Annotated[
        Path, Argument(metavar="DATA", help="A CSV, Parquet or Feather file, or a Parquet folder.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="A .parquet, .csv or .tsv file.")],
    reasons: Annotated[int, Option(min=0, help="How many top reasons to add to each row.")] = 0,
    direction: Annotated[Direction, Option(help="Which way reasons push.")] = Direction.both,
    with_data: Annotated[
        bool, Option("--with-data", help="Add the inputs to a Parquet output, for plots of it.")
    ] = False,
) -> None:
    """Write each feature's value in each row, with the base value and the model's output."""
    if output.suffix.lower() not in SUFFIXES:
        raise ValueError(f"The output must end in one of {', '.join(SUFFIXES)}, unlike {output}.")
    if with_data and output.suffix.lower() not in PARQUET_SUFFIXES:
        raise ValueError("--with-data needs a Parquet output. For CSV, use --keep COLUMN.")
    job, source = prepare(model, data, output, options)
    way: Any = direction.value
    job = replace(job, reasons=reasons, direction=way)
    n_rows = explain_file(job, source, output, options.progress, with_data)

    about = explanation_of(job, source.no_rows())
    left_out = display.count(source.file.n_empty, "empty row")
    say(
        f"wrote {display.count(n_rows, 'row')} to {output}: {display.index_name(job.index)} "
        f"{'relativities' if job.relativities else 'values'} ({display.measure(about)})."
        + (" The model was called on mixtures of rows." if about.calls_model else "")
        + (" A row is exact where its standard errors are 0." if job.explainer.may_sample else "")
        + (f" Left out {left_out}." if source.file.n_empty else "")
        + ("" if source.file.has_header else " Found no header, so the first line is a row.")
    )
    for caveat in display.caveats(about):
        say(for_the_command(f"warning: {caveat}."))


@app.command()
@with_options
def report(
    options: Options,
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A model file, or a stored result in Parquet.")
    ],
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="The rows, unless MODEL is a stored result.")
    ] = None,
    output: Page = Path("report.html"),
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
) -> None:
    """Write one HTML page that works offline, for a model and its rows or for a stored result."""
    shown: dict[str, Any]
    kept: dict[str | None, Any] = {}  # which a stored result finds by name
    if is_parquet(model):
        if data is not None:
            raise ValueError(
                f"{model} is a Parquet file, and no model. A stored result needs no DATA: "
                f"shapquad explain --with-data puts the inputs into it."
            )
        shown = {"explainer": stored_explanation(model, output, options)}
        about = {"Result file": model.name}
    elif data is None:
        raise ValueError(
            f"{model} is {'no stored result' if model.exists() else 'missing'}. Pass a model and "
            f"its DATA, or the Parquet file that shapquad explain wrote."
        )
    else:
        job, source = prepare(model, data, output, options)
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
        relativities=options.relativities,
    )
    say(f"wrote {output}.")


@app.command()
def demo(output: Page = Path("shapquad-demo.html")) -> None:
    """Explain a real model on real data. It needs no files and no network."""
    run_demo(output)
