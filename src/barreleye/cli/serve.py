"""`serve`, `review` and `dewarp`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from barreleye.cli import options as shared
from barreleye.cli.options import (
    CAMERA_FLAGS,
    add_flags,
    format_count,
    print_message,
    require_no_failures,
)
from barreleye.cli.track import TRACK_FLAGS, Interval, parse_shape_flags
from barreleye.errors import BarreleyeError
from barreleye.urls import is_url

app = Typer()

Fps = Annotated[float | None, Option(help="Maximum frames per second.")]
Host = Annotated[str, Option(help="Address to listen on; 0.0.0.0 for all.")]
Port = Annotated[int, Option(help="0 selects a free port.")]
Token = Annotated[
    str | None, Option(help="Access token; or set BARRELEYE_TOKEN. Generated if one is needed.")
]
AllowHosts = Annotated[
    list[str] | None,
    Option("--allow-host", metavar="NAME", help="Another Host to accept, such as a proxy's."),
]


@app.command()
@add_flags(TRACK_FLAGS)
def serve(
    context: Context,
    sources: Annotated[
        list[str] | None,
        Argument(metavar="RIG|SOURCE...", help="A rig file, or streams, webcams and videos."),
    ] = None,
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="For the database, and a new rig.")
    ] = Path("barreleye-serve"),
    host: Host = "127.0.0.1",
    port: Port = 8360,
    token: Token = None,
    allow_hosts: AllowHosts = None,
    mqtt: Annotated[
        str | None,
        Option(metavar="mqtt://HOST:PORT", help="A broker, with Home Assistant's discovery."),
    ] = None,
    webhooks: Annotated[
        list[str] | None,
        Option("--webhook", metavar="URL", help="POST each event here. May be repeated."),
    ] = None,
    keep_days: Annotated[float, Option(help="Delete older events and snapshots.")] = 30,
    keep_mb: Annotated[float, Option(help="Delete the oldest above this total size.")] = 1000,
    interval: Interval = "15m",
    model: shared.Model = None,
    fps: shared.CountingFps = None,
    media: Annotated[bool, Option(help="Store a snapshot with each event.")] = True,
    loop: Annotated[
        bool, Option(help="Repeat videos; otherwise play once, skipping no frame.")
    ] = True,
    workers: Annotated[
        int | None,
        Option(help="Processes that detect; 0 for none. Default: one per two cameras, from four."),
    ] = None,
    ca_file: shared.CaFile = None,
    insecure: shared.Insecure = False,
    **flags: Any,
) -> None:
    """Count on live cameras, in the browser and in Home Assistant."""
    arguments = parse_shape_flags(context.params)
    from barreleye.api.serve import serve

    serve(**{key: value for key, value in arguments.items() if value is not None})


@app.command()
def review(
    context: Context,
    directory: Annotated[
        Path, Argument(metavar="DIR", help="The output directory of track or serve.")
    ],
    videos: Annotated[
        list[Path] | None,
        Option("--video", metavar="PATH", help="A moved video, or its directory. May be repeated."),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8360,
    token: Token = None,
    allow_hosts: AllowHosts = None,
    media: Annotated[
        bool | None, Option(help="Allow images to be stored. Default: if the run stored any.")
    ] = None,
) -> None:
    """Check, correct and audit stored counts in the browser."""
    from barreleye.api.review import review

    review(**{key: value for key, value in context.params.items() if value is not None})


@app.command()
@add_flags(CAMERA_FLAGS)
def dewarp(
    context: Context,
    sources: shared.Sources,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="DIR|URL",
            help="The output directory, or rtsp://HOST:PORT/PATH to publish a live stream.",
        ),
    ],
    to: Annotated[
        str, Option(metavar="panorama|double|quad|perspective|top", help="The kind of view.")
    ] = "panorama",
    pan: Annotated[float | None, Option(metavar="DEGREES", help="To the right.")] = None,
    tilt: Annotated[float | None, Option(metavar="DEGREES", help="Below the horizon.")] = None,
    fov: Annotated[float | None, Option(metavar="DEGREES", help="The width of one view.")] = None,
    size: Annotated[
        str | None, Option(metavar="WxH", help="Output size. Default: the lens's resolution.")
    ] = None,
    fps: Fps = None,
    model: shared.Model = None,
    rotate: Annotated[
        float, Option(metavar="MINUTES", help="How often a stream starts new files.")
    ] = 60,
    overwrite: shared.Overwrite = False,
    ca_file: shared.CaFile = None,
    insecure: shared.Insecure = False,
    **flags: Any,
) -> None:
    """Turn fisheye images, videos and streams into panoramas and upright views."""
    sides = re.fullmatch(r"(\d{1,6})[xX](\d{1,6})", (size or "").strip())
    if size is not None and not sides:
        raise BarreleyeError(f"--size must be WxH, such as 1920x540, got {size}")
    from barreleye.api.dewarp import dewarp

    context.params["size"] = sides and (int(sides[1]), int(sides[2]))
    outcome = dewarp(**context.params)
    has_files = outcome.frames and not is_url(output)
    frames = format_count(outcome.frames, "frame")
    print_message(f"{frames} dewarped{f'; see {output}' if has_files else ''}")
    require_no_failures(outcome.failures, "sources")
