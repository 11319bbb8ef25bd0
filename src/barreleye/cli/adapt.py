"""The `adapt` command."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from barreleye.cli import options as shared
from barreleye.cli.options import print_message, require_no_failures

app = Typer()


@app.command()
def adapt(
    context: Context,
    sources: shared.Sources,
    output: Annotated[Path, Option("-o", "--output", metavar="RUN", help="Run directory.")],
    teacher: Annotated[
        str | None,
        Option(metavar="MODEL", help="The model that labels frames; by default overhead-large."),
    ] = None,
    init: Annotated[
        Path | None,
        Option(metavar="WEIGHTS", help="The student's initial weights; by default overhead."),
    ] = None,
    lens: shared.Lens = None,
    mount: shared.Mount = None,
    height: shared.Height = None,
    rig: shared.Rig = None,
    labels: Annotated[
        Path | None, Option(metavar="DATA", help="Your own labeled frames, to train on as well.")
    ] = None,
    view: Annotated[
        str | None,
        Option(metavar="upright|raw", help="The student's view; by default that of --init."),
    ] = None,
    size: Annotated[
        int | None,
        Option(metavar="PIXELS", help="The student's input size; by default from the labels."),
    ] = None,
    minutes: Annotated[float, Option(help="Total time budget, excluding --collect.")] = 20,
    collect: Annotated[
        str, Option(metavar="24h", help="How long to collect frames from streams.")
    ] = "30m",
    classes: shared.Classes = None,
    rename: shared.Rename = None,
    seed: Annotated[int, Option(help="Random seed of the sample order and augmentation.")] = 0,
    set: shared.Set = None,
    runtime: shared.Runtime = "auto",
    device: shared.Device = "auto",
    ca_file: shared.CaFile = None,
    insecure: shared.Insecure = False,
) -> None:
    """Train a model for your own cameras on unlabeled footage."""
    from barreleye.adaptation.report import format_summary_rows
    from barreleye.api.adapt import adapt

    summary = adapt(**context.params, started=context.obj)
    print(*(f"{title}: {text}." for title, text in format_summary_rows(summary)), sep="\n")
    print_message(f"Use it with: barreleye detect SOURCE --model {output} -o DIR")
    require_no_failures(summary["skipped"], "sources")
