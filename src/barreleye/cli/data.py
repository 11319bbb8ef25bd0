"""The `barreleye data` subcommands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from barreleye.cli import options as shared
from barreleye.errors import BarreleyeError

app = Typer(help="Convert, check, split and synthesize labeled data.", rich_markup_mode=None)

Data = Annotated[
    Path,
    Argument(metavar="DATA", help="A dataset directory or label file, in any supported format."),
]
Seed = Annotated[int, Option(help="Random seed. The same seed gives the same result.")]


@app.command("convert")
def run_convert(
    context: Context,
    data: Data,
    to: Annotated[
        str, Option(metavar="FORMAT", help="coco, yolo, voc, labelme, coco-results or aicity.")
    ],
    output: shared.OutputDirectory,
    ids: Annotated[
        Path | None, Option(metavar="DATA", help="For coco-results: the dataset whose ids to use.")
    ] = None,
    rename: shared.Rename = None,
) -> None:
    """Convert labels or a detections.jsonl to another format, and copy the images."""
    from barreleye.api.convert import convert

    print(f"See {convert(**context.params)}")


@app.command("check")
def run_check(
    context: Context,
    data: Data,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="DIR", help="Directory for check.json and sheet.jpg."),
    ] = None,
    lens: shared.Lens = None,
    rig: shared.Rig = None,
    rename: shared.Rename = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Count the labels, list every problem, and measure how well ray polygons fit the labels."""
    from barreleye.api.data import check_data
    from barreleye.cli.tables import print_dataset_statistics
    from barreleye.datasets.builder import ERRORS

    statistics = check_data(**context.params)
    print_dataset_statistics(statistics, output)
    if errors := statistics["problems"].get(ERRORS):
        raise BarreleyeError(f"the labels have {len(errors)} errors; the first is: {errors[0]}")
    if not statistics["frames"]:
        raise BarreleyeError(f"{data}: no usable images")


@app.command("split")
def run_split(
    context: Context,
    data: Data,
    output: shared.OutputDirectory,
    ratios: Annotated[str, Option(metavar="8:1:1", help="train:val, or train:val:test.")] = "8:1:1",
    seed: Seed = 0,
    group: Annotated[
        str | None,
        Option(metavar="clip|camera|folder|PATTERN", help="Keep each group in one split."),
    ] = None,
    to: Annotated[str, Option(metavar="FORMAT", help="coco, yolo, voc or labelme.")] = "coco",
    rename: shared.Rename = None,
) -> None:
    """Split a dataset into train, val and test."""
    from barreleye.api.data import split_data

    counts = split_data(**context.params)
    summary = ", ".join(f"{count} {name}" for name, count in counts.items())
    print(f"{summary} images; see {output}")


@app.command("anchors")
def run_anchors(context: Context, data: Data, size: shared.Size = 640) -> None:
    """Fit nine YOLOv5 anchors, and compare them with the COCO and parking paper anchors."""
    from barreleye.api.data import data_anchors

    for name, fit in data_anchors(**context.params).items():
        print(
            f"{name}: mean IoU {fit['mean_iou']:.3f}, best possible recall {fit['best_recall']:.3f}"
        )
        print("  " + " ".join(f"{width:.0f}x{height:.0f}" for width, height in fit["anchors"]))


@app.command("outline")
def run_box_to_polygon(
    context: Context,
    data: Data,
    output: shared.OutputDirectory,
    model: Annotated[
        str | None,
        Option(metavar="ID|DIR", help="SAM checkpoint; by default facebook/sam-vit-base."),
    ] = None,
    device: shared.Device = None,
    rename: shared.Rename = None,
) -> None:
    """Convert boxes to model-labelled polygons with SAM."""
    from barreleye.api.data import outline_data

    arguments = {name: value for name, value in context.params.items() if value is not None}
    counts = outline_data(**arguments)
    print(
        f"Converted {counts['outlined']} boxes to polygons and left {counts['kept']} unchanged; "
        f"see {output}"
    )


@app.command("synth")
def run_synth(
    context: Context,
    data: Data,
    output: shared.OutputDirectory,
    lens: shared.Lens = None,
    mount: Annotated[
        str | None, Option(metavar="ceiling|wall|table", help="Required if --lens has no pose.")
    ] = None,
    rig: shared.Rig = None,
    count: Annotated[
        int | None, Option(help="Images to render; by default one per source image.")
    ] = None,
    size: Annotated[int, Option(metavar="PIXELS", help="Longer side of each image.")] = 640,
    seed: Seed = 0,
    rename: shared.Rename = None,
) -> None:
    """Render labeled perspective images through a fisheye lens."""
    from barreleye.api.data import synthesise

    print(f"See {synthesise(**context.params)}")
