"""`track` and `report`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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

if TYPE_CHECKING:
    from barreleye.analytics.reporting import ReportOutcome
    from barreleye.api.track import TrackOutcome

app = Typer()

_REPEATABLE = "May be repeated."
SHAPE_FLAGS = {
    "line": Annotated[
        list[str] | None,
        Option(
            metavar="NAME:x0,y0,x1,y1",
            help=f"A counting line; `in` is to the right, seen from its first point. {_REPEATABLE}",
        ),
    ],
    "zone": Annotated[
        list[str] | None,
        Option(metavar="NAME:x,y,x,y,...", help=f"For occupancy, dwell and turns. {_REPEATABLE}"),
    ],
    "bay": Annotated[
        list[str] | None,
        Option(
            metavar="NAME:x,y,x,y,...",
            help=f"A parking bay, as marked on the ground. {_REPEATABLE}",
        ),
    ],
    "drawn_at": Annotated[
        str | None, Option(metavar="WxH", help="Frame size that the shapes' pixels refer to.")
    ],
}
TRACK_FLAGS = (
    SHAPE_FLAGS
    | DETECTOR_FLAGS
    | {"conf": Annotated[float | None, Option(help="Minimum score to start a track: 0.3.")]}
)
Interval = Annotated[str, Option(metavar="15m", help="Duration of each row of the counts.")]


def parse_shape_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return `flags` with `SHAPE_FLAGS` parsed into `lines`, `zones`, `bays` and `drawn_at`."""
    parsed = {key: value for key, value in flags.items() if key not in SHAPE_FLAGS}
    for kind in (kind for kind in ("line", "zone", "bay") if kind in flags):
        shapes = parsed[f"{kind}s"] = {}
        for text in flags[kind] or ():
            name, points = _parse_shape(kind, text)
            if name in shapes:
                raise BarreleyeError(f"--{kind} {text}: another {kind} has this name")
            shapes[name] = points
    size = flags["drawn_at"] and re.fullmatch(r"(\d{1,6})[xX](\d{1,6})", flags["drawn_at"].strip())
    if flags["drawn_at"] is not None and not size:
        raise BarreleyeError(f"--drawn-at must be WxH, such as 1280x960, got {flags['drawn_at']}")
    return parsed | {"drawn_at": (int(size[1]), int(size[2])) if size else None}


def _parse_shape(kind: str, text: str) -> tuple[str, list[tuple[float, float]]]:
    name, _, numbers = text.rpartition(":")
    try:
        values = [float(number) for number in numbers.split(",")]
        points = list(zip(values[::2], values[1::2], strict=True))
    except ValueError:
        points = []
    if not name.strip() or not points:
        raise BarreleyeError(f"--{kind} must be NAME:x,y,x,y with a y for each x, got {text}")
    return name.strip(), points


@app.command()
@add_flags(TRACK_FLAGS)
def track(
    context: Context,
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="Videos, streams, images, or a detections.jsonl."),
    ],
    output: shared.OutputDirectory,
    interval: Interval = "15m",
    start: Annotated[
        str | None,
        Option(metavar="ISO-TIME", help="When the recording began, as 2026-03-29T08:00+02:00."),
    ] = None,
    date_order: Annotated[
        str | None, Option(metavar="dmy|mdy|ymd", help="For ambiguous dates in file names.")
    ] = None,
    frame_rate: Annotated[
        float | None, Option(metavar="N", help="Treat images as a sequence at N fps.")
    ] = None,
    mot: Annotated[bool, Option("--mot", help="Also write MOTChallenge text.")] = False,
    model: shared.Model = None,
    fps: shared.CountingFps = None,
    media: Annotated[bool, Option(help="Write annotated video.")] = True,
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
    """Track objects, and count them at lines, zones and bays."""
    arguments = parse_shape_flags(context.params)
    with freeze_imports():
        from barreleye.api.track import track

    outcome = track(**arguments)
    _print_counts(outcome)
    context_text = f"; see {output}" if outcome.frames else ""
    frames = format_count(outcome.frames, "frame")
    print_message(f"{_format_totals(outcome)} in {frames}{context_text}")
    require_no_failures(outcome.failures, "sources")


@app.command()
@add_flags({name: flag for name, flag in SHAPE_FLAGS.items() if name != "bay"})
def report(
    context: Context,
    directory: Annotated[
        Path, Argument(metavar="DIR", help="The output directory of track or serve.")
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT", help="Output directory. Default: DIR.")
    ] = None,
    start: Annotated[
        str | None,
        Option("--from", metavar="TIME", help="As 2026-03-29T08:00, or HH:MM:SS if undated."),
    ] = None,
    end: Annotated[str | None, Option("--to", metavar="TIME", help="The period's end.")] = None,
    interval: Annotated[
        str | None, Option(metavar="15m", help="Duration of each row. Default: the run's.")
    ] = None,
    rig: Annotated[
        Path | None,
        Option(metavar="FILE", help="Its lines, zones and sites replace the stored ones."),
    ] = None,
    media: Annotated[bool, Option(help="Draw the report on the camera's image.")] = True,
    overwrite: shared.Overwrite = False,
    **flags: Any,
) -> None:
    """Count stored tracks again, for any period, interval, lines and zones."""
    arguments = parse_shape_flags(context.params)
    from barreleye.api.report import report

    outcome = report(**arguments)
    _print_counts(outcome)
    print_message(f"{_format_totals(outcome)}; see {output or directory}")


def _format_totals(outcome: TrackOutcome | ReportOutcome) -> str:
    tracks = format_count(sum(outcome.tracks.values()), "track")
    return f"{tracks} and {format_count(outcome.events, 'event')}"


def _print_counts(outcome: TrackOutcome | ReportOutcome) -> None:
    for camera, lines in outcome.counts.items():
        prefix = f"{camera}: " if len(outcome.counts) > 1 else ""
        for line, totals in lines.items():
            print_message(f"{prefix}{line}: {totals['in']} in, {totals['out']} out")
        movements, unassigned = (
            outcome.movements.get(camera, {}),
            outcome.unassigned.get(camera, {}),
        )
        for arm in sorted({*movements, *unassigned}):
            parts = [f"{count} to {name}" for name, count in movements.get(arm, {}).items()]
            parts.append(f"{unassigned.get(arm, 0)} unassigned")
            print_message(f"{prefix}from {arm}: {', '.join(parts)}")
