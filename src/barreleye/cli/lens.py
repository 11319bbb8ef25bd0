"""The `lens` subcommands."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from barreleye.cli import options as shared
from barreleye.cli.options import print_message

app = Typer(help="Show or save a camera's calibration.", rich_markup_mode=None)


@app.command("show")
def show_calibration(
    context: Context,
    sources: shared.Sources,
    output: shared.OutputDirectory = Path("lens"),
    model: shared.Model = None,
    lens: shared.Lens = None,
    mount: shared.Mount = None,
    height: shared.Height = None,
    rig: shared.Rig = None,
    effort: shared.Effort = None,
    size: shared.Size = None,
    overwrite: shared.Overwrite = False,
    ca_file: shared.CaFile = None,
    insecure: shared.Insecure = False,
) -> None:
    """Draw angle rings, the horizon and the views on a frame of each camera."""
    from barreleye.api.lens import show_lens

    for path in show_lens(**context.params):
        print_message(f"Wrote {path}")


@app.command("fit")
def fit_calibration(
    context: Context,
    sources: shared.Sources,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The rig file, .yaml or .json.")
    ] = Path("rig.yaml"),
    points: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A CSV of ground control points: x,y in pixels, then latitude,longitude "
            "or east,north in meters.",
        ),
    ] = None,
    model: shared.Model = None,
    lens: shared.Lens = None,
    mount: shared.Mount = None,
    height: shared.Height = None,
    rig: shared.Rig = None,
    overwrite: shared.Overwrite = False,
    ca_file: shared.CaFile = None,
    insecure: shared.Insecure = False,
) -> None:
    """Estimate each camera's image circle and tilt, or fit it to ground points, and save a rig."""
    from barreleye.api.lens import fit_lens

    path = fit_lens(**context.params)
    print_message(f"Wrote {path}. Use it with: barreleye detect SOURCE --rig {path} -o DIR")
