"""`detect` and `eval`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from barreleye.cli import freeze_imports
from barreleye.cli import options as shared
from barreleye.cli.options import (
    DETECTOR_FLAGS,
    add_flags,
    format_count,
    print_message,
    require_no_failures,
)
from barreleye.errors import BarreleyeError

app = Typer()


@app.command()
@add_flags(DETECTOR_FLAGS)
def detect(
    context: Context,
    sources: shared.Sources,
    output: Annotated[
        str, Option("-o", "--output", metavar="DIR", help="A directory, or - for stdout.")
    ],
    model: shared.Model = None,
    fps: Annotated[float | None, Option(help="Maximum frames per second.")] = None,
    frame_rate: Annotated[
        float | None, Option(help="Frames per second of images, or of a bare .h264 or .mjpeg.")
    ] = None,
    media: Annotated[bool, Option(help="Write annotated images and video.")] = True,
    rotate: Annotated[
        float, Option(metavar="MINUTES", help="How often a stream starts new files.")
    ] = 60,
    overwrite: shared.Overwrite = False,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
    ca_file: shared.CaFile = None,
    insecure: shared.Insecure = False,
    **flags: Any,
) -> None:
    """Find objects in images, videos and streams."""
    with freeze_imports():
        from barreleye.api.detect import detect

    outcome = detect(**context.params)
    location_hint = "" if output == "-" or not outcome.frames else f"; see {output}"
    objects, frames = format_count(outcome.objects, "object"), format_count(outcome.frames, "frame")
    print_message(f"{objects} in {frames}{location_hint}")
    require_no_failures(outcome.failures, "sources")


@app.command("eval")
@add_flags(DETECTOR_FLAGS)
def evaluate(
    context: Context,
    arguments: Annotated[
        list[str], Argument(metavar="[M] DATA", help="A model, as for detect, and labels.")
    ],
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="DIR", help="For metrics.json and report.html."),
    ] = None,
    detections: Annotated[
        Path | None,
        Option(metavar="FILE", help="Score a detections.jsonl or COCO results in place of M."),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="M", help="A second model, or its detections, to compare.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="val|test|train", help="train scores the training frames.")
    ] = None,
    overwrite: shared.Overwrite = False,
    **flags: Any,
) -> None:
    """Score a model against labels."""
    if len(arguments) != (1 if detections else 2):
        raise BarreleyeError("expected eval M DATA, or eval --detections FILE DATA")
    from barreleye.api.evaluate import evaluate
    from barreleye.cli.tables import print_metrics

    options = {key: value for key, value in context.params.items() if key != "arguments"}
    metrics = evaluate(None if detections else arguments[0], arguments[-1], **options)
    print_metrics(metrics)
    if output:
        print_message(f"See {output / 'report.html'}")
    require_no_failures(metrics.get("unreadable", []), "frames")
