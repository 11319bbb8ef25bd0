"""`train`, `sweep` and `demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from barreleye.cli import is_main_process
from barreleye.cli import options as shared
from barreleye.cli.options import print_message, require_no_failures

app = Typer()


@app.command()
def train(
    context: Context,
    data: Annotated[Path, Argument(metavar="DATA", help="A label file, or its folder.")],
    output: Annotated[Path, Option("-o", "--output", metavar="RUN", help="The run's folder.")],
    val: Annotated[
        Path | None, Option(metavar="DATA", help="Without it, a tenth of DATA is set aside.")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="yolox-nano (the default) to yolox-x, road, darknet53, resnet50, vgg19, "
            "swin-t, swin-s, timm/NAME, yolov5-n, yolov5-s, parking-n or parking-s.",
        ),
    ] = None,
    init: Annotated[
        Path | None, Option(metavar="WEIGHTS", help="A run, road, or others' weights file.")
    ] = None,
    tuning: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="ft (the default), scratch, pt, bias, l2sp, pt-ft, prompt or zero-shot.",
        ),
    ] = None,
    prompt: Annotated[
        str | None,
        Option(metavar="frame:30|none", help="frame, canvas, fill or ring, and a width."),
    ] = None,
    view: Annotated[
        str | None,
        Option(metavar="raw|upright", help="By default the one in which the start scores better."),
    ] = None,
    lens: shared.Lens = None,
    mount: shared.Mount = None,
    height: shared.Height = None,
    rig: shared.Rig = None,
    epochs: Annotated[int | None, Option(help="By default 30.")] = None,
    minutes: Annotated[float | None, Option(help="Bounds the whole command.")] = None,
    size: shared.Size = None,
    batch: Annotated[int | None, Option(help="Frames in a step.")] = None,
    seed: Annotated[int | None, Option(help="For the weights, order and augmentation.")] = None,
    rename: shared.Rename = None,
    recipe: Annotated[str | None, Option(metavar="FILE|NAME", help="Settings in YAML.")] = None,
    set: shared.Set = None,
    resume: Annotated[bool, Option("--resume", help="Go on with RUN, or extend it.")] = False,
    device: shared.Device = "auto",
) -> None:
    """Fine-tune a detector on labelled frames."""
    from barreleye.api.train import train
    from barreleye.training.run_folder import RunFolder

    run = train(**context.params, started=context.obj)
    if not is_main_process():
        return
    print_message(f"The run is in {run}. Use it with: barreleye detect SOURCE --model {run} -o DIR")
    require_no_failures(RunFolder(run).read_summary()["unreadable"], "frames")


@app.command()
def sweep(
    context: Context,
    grid: Annotated[
        str, Argument(metavar="GRID", help="A YAML file, or a shipped grid such as vp-table1.")
    ],
    output: shared.OutputDirectory,
    data: Annotated[
        Path | None, Option(metavar="DATA", help="In place of the grid's data.")
    ] = None,
    val: Annotated[Path | None, Option(metavar="DATA", help="The frames to score on.")] = None,
    init: Annotated[
        list[str] | None,
        Option(metavar="[MODEL=]WEIGHTS", help="Starting weights, or random. May be repeated."),
    ] = None,
    epochs: Annotated[int | None, Option(help="For each cell.")] = None,
    minutes: Annotated[float | None, Option(help="For each cell.")] = None,
    frames: Annotated[int | None, Option(help="Train and score on at most this many.")] = None,
    seeds: Annotated[int | None, Option(help="How many seeds each cell gets.")] = None,
    set: shared.Set = None,
    device: shared.Device = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="List the cells and the hours.")] = False,
) -> None:
    """Train and score each cell of a grid, and write its table."""
    from barreleye.api.sweep import sweep

    outcome = sweep(**context.params)
    print(outcome.text, end="")
    require_no_failures(outcome.failures, "cells")


@app.command()
def demo(
    output: shared.OutputDirectory = Path("barreleye-demo"),
    minutes: Annotated[float, Option(help="How long to train.")] = 2.5,
) -> None:
    """Render a car park, then train, evaluate, detect, track and count. Downloads nothing."""
    from barreleye.api.demo import demo
    from barreleye.cli.tables import print_metrics

    print_metrics(demo(output, minutes=minutes))
    print_message(
        f"Look at the pictures in {output / 'detections'}: the model saw none of them before.\n"
        f"Watch it track and count in {output / 'tracks' / 'aisle.mp4'}.\n"
        f"Its report is {output / 'report.html'}, and the model is {output / 'model.onnx'}."
    )
