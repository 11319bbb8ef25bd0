"""The `teach` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from barreleye.cli import options as shared
from barreleye.cli.options import DETECTOR_FLAGS, add_flags, format_count, print_message

app = Typer()


@app.command()
@add_flags({k: flag for k, flag in DETECTOR_FLAGS.items() if k not in ("feedback", "motion")})
def teach(
    context: Context,
    data: Annotated[
        Path,
        Argument(
            metavar="DATA|DIR",
            help="One camera's labeled frames, or an output directory with feedback from the UI.",
        ),
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="The file for --feedback.")
    ] = None,
    camera: Annotated[
        str | None, Option(metavar="NAME", help="The camera, if DIR or the rig has several.")
    ] = None,
    coco: Annotated[
        Path | None, Option(metavar="OUT", help="Export DIR's confirmed frames to this directory.")
    ] = None,
    model: shared.Model = None,
    overwrite: shared.Overwrite = False,
    **flags: Any,
) -> None:
    """Correct one camera's detections from a few examples, with no training."""
    from barreleye.api.teach import teach

    outcome = teach(**context.params)
    if coco:
        print_message(f"Exported {format_count(outcome.frames, 'confirmed frame')} to {coco}")
    if output and outcome.frames:
        print_message(
            f"Errors in {format_count(outcome.frames, 'labeled frame')}: "
            f"{outcome.errors_before} before, {outcome.errors_after} after"
        )
    if output:
        examples = format_count(outcome.examples, "example")
        print_message(f"Wrote {examples}. Use the file with --feedback {output}")
