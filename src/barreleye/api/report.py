"""`report`: counts, events and a report from the database of `track` or `serve`."""

from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

from barreleye.analytics.catalog import (
    StoredCamera,
    list_shapes,
    read_cameras,
    read_sites,
    replace_shapes,
    resolve_sites,
)
from barreleye.analytics.history import History
from barreleye.analytics.intervals import Clock, parse_interval
from barreleye.analytics.reporting import (
    COUNTS,
    EVENTS,
    REPORT,
    WORKBOOK,
    ReportOutcome,
    write_reports,
)
from barreleye.api.options import ShapePoints
from barreleye.camera.config import CameraConfig
from barreleye.camera.rig import Rig, find_camera_config, read_rig
from barreleye.errors import BarreleyeError, format_list
from barreleye.files import PathLike, claim_outputs, require_output_directory
from barreleye.geometry.letterbox import Size
from barreleye.storage.database import DATABASE_NAME, Database, convert_database_errors


def report(
    directory: PathLike,
    output: PathLike | None = None,
    *,
    start: str | float | datetime | None = None,
    end: str | float | datetime | None = None,
    interval: str | float | timedelta | None = None,
    rig: PathLike | None = None,
    lines: ShapePoints = None,
    zones: ShapePoints = None,
    drawn_at: Size | None = None,
    media: bool = True,
    overwrite: bool = False,
) -> ReportOutcome:
    """Recount stored tracks into `counts.csv`, `events.jsonl`, `report.html` and `study.xlsx`.

    It needs no model or video and only reads the database, so `serve` can keep running.

    Args:
        directory: The output directory of `track` or `serve`.
        output: The directory to write to; by default `directory`.
        start, end: The period, as ISO 8601, or as HH:MM:SS for undated recordings.
        interval: The duration of a row of `counts.csv`; by default that of the run.
        rig: A rig whose lines, zones and sites replace the stored ones, for this report only.
        lines, zones, drawn_at: Further shapes, as for `track`.
        media: If false, the report draws on a plain plan, and has no camera image.

    >>> barreleye.report("out", "again", lines={"door": [(420, 300), (420, 600)]}).counts
    {'clip.mp4': {'door': {'in': 12, 'out': 9}}}
    """
    if not (path := Path(directory, DATABASE_NAME)).is_file():
        raise BarreleyeError(
            f"{directory} has no {DATABASE_NAME}; expected the output directory of track or serve"
        )
    require_output_directory(output_directory := Path(output or directory))
    paths = [output_directory / name for name in (COUNTS, REPORT, WORKBOOK, EVENTS)]
    parsed_rig = read_rig(Path(rig)) if rig else None
    extra = CameraConfig().add_shapes(lines, zones, None, drawn_at)
    with closing(Database(path, read_only=True)) as database, convert_database_errors(path):
        seconds = parse_interval(
            database.read_state("interval", 900) if interval is None else interval
        )
        clock, cameras = (
            Clock.from_json(*database.read_state("time zone", ())),
            read_cameras(database),
        )
        configs = {
            camera.name: parsed_rig and _find_config(parsed_rig, camera) for camera in cameras
        }
        sites = read_sites(database)
        if parsed_rig:
            if not any(configs.values()):
                raise BarreleyeError(
                    f"{rig} matches none of the stored cameras: {format_list(list(configs))}"
                )
            sites = resolve_sites(
                parsed_rig.sites, {name: c.name if c else None for name, c in configs.items()}
            )
        cameras = [_apply_shapes(camera, configs[camera.name], extra) for camera in cameras]
        history = History(database, cameras, sites, clock)
        start_time, end_time = history.select_period(start, end, seconds)
        claim_outputs(paths, [path], overwrite)
        is_clipped = end_time < history.end_time
        return write_reports(history, seconds, start_time, end_time, paths, is_clipped, media)


def _find_config(rig: Rig, camera: StoredCamera) -> CameraConfig | None:
    named = (
        c for c in rig.cameras if camera.name == c.name or camera.name.startswith(f"{c.name} (")
    )
    return next(named, None) or find_camera_config(rig.cameras, camera.source or camera.name)


def _apply_shapes(
    camera: StoredCamera, config: CameraConfig | None, extra: CameraConfig
) -> StoredCamera:
    """Return `camera` with the shapes of `config` in place of its own, and those of `extra`."""
    if not (config or extra.lines or extra.zones):
        return camera
    shapes = {} if config else {(shape.kind, shape.name): shape for shape in camera.shapes}
    for drawn in filter(None, (config, extra)):
        size = camera.size or drawn.reference_size
        if size:
            drawn.scale_layout(size)  # rejects a shape outside the frame
        shapes |= {(s.kind, s.name): s for s in list_shapes(drawn, size or (1, 1), size or (1, 1))}
    return replace_shapes(camera, list(shapes.values()))
