"""The stored cameras, shapes and sites, and how those of a rig are matched to their ids."""

import datetime
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from sqlite3 import Connection
from typing import get_args

import numpy as np

from barreleye.analytics.counting import Shape
from barreleye.camera.config import CameraConfig
from barreleye.camera.layout import Entrance, Kind, Site
from barreleye.geometry.letterbox import Size
from barreleye.storage.database import Database

ShapeIds = Mapping[tuple[Kind, str], int]  # by kind and name

BACKGROUND_SIZE = (1024, 1024)  # the largest stored background
BLOCK_SECONDS = 900  # of the recount queue; every time zone's offset is a multiple of it


@dataclass(frozen=True, eq=False)
class StoredCamera:
    """A row of `cameras`, with its current `shapes` and its `deleted_shapes`.

    `tracks_start_time` is the time before which only archived counts exist, if there are any.
    `replaced_ids` maps a stored shape's id to that of its moved copy, in one report.
    """

    id: int
    name: str
    source: str | None
    size: Size | None
    archive_end: float | None
    tracks_start_time: float | None
    shapes: Sequence[Shape]
    deleted_shapes: Sequence[Shape]
    replaced_ids: Mapping[int, int] = field(default_factory=dict)

    @cached_property
    def shape_names(self) -> dict[int, str]:
        """The name of each current or deleted shape, by id."""
        return {shape.id: shape.name for shape in (*self.shapes, *self.deleted_shapes)}


def read_camera(database: Database, id: int) -> StoredCamera:
    [(name, source, width, height, archive_end)] = database.query(
        "SELECT name, source, width, height, archive_end FROM cameras WHERE id = ?", id
    )
    shapes: list[Shape] = []
    deleted_shapes: list[Shape] = []
    for shape_id, kind, shape_name, points, start_time, position in database.query(
        "SELECT id, kind, name, points, start_time, position FROM shapes WHERE camera_id = ? "
        "ORDER BY position, id",
        id,
    ):
        shape = Shape(
            shape_id, kind, shape_name, points and np.array(json.loads(points)), start_time
        )
        (deleted_shapes if position is None else shapes).append(shape)
    start_time = archive_end or database.read_state("format 1 end")
    size = (width, height) if width else None
    return StoredCamera(id, name, source, size, archive_end, start_time, shapes, deleted_shapes)


def read_cameras(database: Database) -> list[StoredCamera]:
    return [
        read_camera(database, id) for (id,) in database.query("SELECT id FROM cameras ORDER BY id")
    ]


def read_background(database: Database, camera_id: int) -> bytes | None:
    """Return the JPEG of the camera's scene, if one is stored."""
    return database.query_value("SELECT background FROM cameras WHERE id = ?", camera_id)


def read_tracked_labels(database: Database, camera_id: int) -> list[str]:
    """Return the sorted classes of the camera's tracks."""
    return database.read_state(f"labels/{camera_id}", [])


def register_cameras(database: Database, sources: Mapping[str, str]) -> dict[str, int]:
    """Return the id of each camera in `sources` (name -> source), adding those that are new.

    A new name takes over the one stored camera with its source, if that one's name is not in use.
    """
    source_counts = Counter(sources.values())
    with database.begin_transaction() as db:
        stored = db.execute("SELECT id, name, source FROM cameras").fetchall()
        ids = {name: id for id, name, _ in stored if name in sources}
        for name, source in sources.items():
            renamed = [id for id, old, other in stored if other == source and old not in sources]
            if name not in ids and len(renamed) == source_counts[source] == 1:
                ids[name] = renamed[0]
            elif name not in ids:
                ids[name] = db.execute("INSERT INTO cameras (name) VALUES (?)", (name,)).lastrowid
            db.execute(
                "UPDATE cameras SET name = ?, source = ? WHERE id = ?", (name, source, ids[name])
            )
    return ids


def list_shapes(config: CameraConfig, frame_size: Size, size: Size) -> list[Shape]:
    """Return the shapes of `config`, with no ids, in the pixels of a frame of `size`."""
    scale = np.divide(size, config.reference_size or frame_size)
    return [
        Shape(0, kind, name, (points * scale).round(4))
        for kind in get_args(Kind)
        for name, points in getattr(config, f"{kind}s").items()
    ]


def has_same_points(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool(np.abs(first - second).max() < 0.02)


def match_shapes(camera: StoredCamera, shapes: Sequence[Shape]) -> ShapeIds:
    """Return the ids of those `shapes` that `camera` has: by name and points, or by either."""
    rules: list[tuple[Iterable[Shape], Callable[[Shape], object], bool]] = [
        ([*camera.shapes, *camera.deleted_shapes], lambda shape: shape.name, True),
        (camera.shapes, lambda shape: None, True),
        (camera.shapes, lambda shape: shape.name, False),
    ]
    ids: dict = {}
    for stored_shapes, get_key, compare_points in rules:
        used_ids = set(ids.values())
        pending = [shape for shape in shapes if (shape.kind, shape.name) not in ids]
        for stored in (stored for stored in stored_shapes if stored.id not in used_ids):
            for shape in pending:
                is_match = (shape.kind, get_key(shape)) == (stored.kind, get_key(stored))
                if is_match and (
                    not compare_points or has_same_points(shape.points, stored.points)
                ):
                    ids[shape.kind, shape.name] = stored.id
                    pending.remove(shape)
                    break
    return ids


def save_shapes(
    database: Database, camera: StoredCamera, shapes: Sequence[Shape], ids: ShapeIds, now: float
) -> None:
    """Make `shapes` the camera's, and queue a recount if a line or zone has changed."""
    stored = {shape.id: shape for shape in (*camera.shapes, *camera.deleted_shapes)}
    unchanged_ids = set()
    with database.begin_transaction() as db:
        db.execute("UPDATE shapes SET position = NULL WHERE camera_id = ?", (camera.id,))
        totals = db.execute(
            "SELECT kind, name, direction, label, value FROM totals JOIN shapes ON id = shape_id "
            "WHERE camera_id = ?",
            (camera.id,),
        ).fetchall()
        for position, shape in enumerate(shapes):
            assert shape.points is not None
            old = stored.get(ids.get((shape.kind, shape.name), 0))
            start_time = now if shape.kind == "bay" else camera.tracks_start_time
            db.execute(
                "INSERT INTO shapes VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
                "name = excluded.name, points = excluded.points, position = excluded.position",
                (
                    *(old and old.id, camera.id, shape.kind, shape.name),
                    json.dumps(shape.points.tolist()),
                    start_time if camera.size else None,  # format 1 lacks shapes with no counts
                    position,
                ),
            )
            if old and has_same_points(old.points, shape.points):
                unchanged_ids.add(old.id)
            elif old and shape.kind == "line" and has_same_points(old.points, shape.points[::-1]):
                _swap_directions(db, camera.id, old.id)
        # Prometheus and Home Assistant know a counter by its name, and it must not decrease.
        db.executemany(
            f"INSERT INTO totals SELECT id, ?3, ?4, ?5 FROM shapes WHERE camera_id = {camera.id} "
            "AND kind = ?1 AND name = ?2 AND position NOT NULL "
            "ON CONFLICT (shape_id, direction, label) "
            "DO UPDATE SET value = max(value, excluded.value)",
            totals,
        )
        old_ids = {shape.id for shape in camera.shapes if shape.kind != "bay"}
        new_ids = {ids.get((shape.kind, shape.name)) for shape in shapes if shape.kind != "bay"}
        if old_ids != new_ids or not old_ids <= unchanged_ids:
            queue_full_recount(db, camera.id)


def _swap_directions(db: Connection, camera_id: int, line_id: int) -> None:
    for old, new in (("in", ""), ("out", "in"), ("", "out")):
        db.execute(
            "UPDATE counts SET direction = ? WHERE camera_id = ? AND is_archived = 1 "
            "AND shape_id = ? AND direction = ?",
            (new, camera_id, line_id, old),
        )


def list_blocks(start_time: float, end_time: float) -> range:
    """Return the start times of the blocks that overlap this closed range."""
    first = math.floor(start_time / BLOCK_SECONDS) * BLOCK_SECONDS
    return range(first, math.floor(end_time) + 1, BLOCK_SECONDS)


def queue_recount(db: Connection, camera_id: int, blocks: Iterable[int]) -> None:
    rows = [(camera_id, block) for block in sorted(blocks)]
    db.executemany("REPLACE INTO recount_queue VALUES (NULL, ?, ?)", rows)


def queue_full_recount(db: Connection, camera_id: int) -> None:
    """Queue every block for which the camera has tracks."""
    ranges = db.execute(
        "SELECT max(start_time, coalesce(archive_end, start_time)), end_time "
        "FROM segments JOIN cameras ON id = camera_id WHERE id = ? AND view_id NOT NULL",
        (camera_id,),
    )
    queue_recount(db, camera_id, {block for bounds in ranges for block in list_blocks(*bounds)})


def resolve_sites(
    sites: Mapping[str, Site], rig_names: Mapping[str, str | None]
) -> dict[str, Site]:
    """Return `sites` with stored cameras' names. `rig_names` maps those to their rig's names."""

    def resolve_entrance(entrance: Entrance) -> list[Entrance]:
        if entrance.camera in rig_names:  # a file's further video tracks are not entrances
            return [entrance]
        names = [name for name, rig_name in rig_names.items() if rig_name == entrance.camera]
        return [entrance._replace(camera=name) for name in names] or [entrance]

    return {
        name: site._replace(
            entrances=tuple(e for old in site.entrances for e in resolve_entrance(old))
        )
        for name, site in sites.items()
    }


def save_sites(database: Database, sites: Mapping[str, Site]) -> None:
    rules = {name: [site.entrances, site.reset and str(site.reset)] for name, site in sites.items()}
    capacities = {name: site.capacity for name, site in sites.items()}
    database.save_states({"site rules": rules, "site capacities": capacities})


def read_sites(database: Database) -> dict[str, Site]:
    """Return the sites. Format 1 stored only their occupancy, so its sites have no entrances."""
    names = database.query("SELECT DISTINCT subject FROM corrections WHERE kind = 'site_occupancy'")
    rules = database.read_state("site rules", {name: ([], None) for (name,) in names})
    return {
        name: Site(
            tuple(map(Entrance._make, entrances)),
            reset and datetime.time.fromisoformat(reset),
            database.read_state("site capacities", {}).get(name),
        )
        for name, (entrances, reset) in rules.items()
    }


def replace_shapes(camera: StoredCamera, shapes: Sequence[Shape]) -> StoredCamera:
    """Return `camera` with other lines and zones, which are not stored. Its bays stay."""
    ids, stored = match_shapes(camera, shapes), {shape.id: shape for shape in camera.shapes}
    selected, replaced_ids = [], dict[int, int]()
    for index, shape in enumerate(shapes):
        old = stored.get(ids.get((shape.kind, shape.name), 0))
        # Archived counts apply only to the geometry that they were counted with.
        if old and (old.points is None or has_same_points(old.points, shape.points)):
            selected.append(replace(shape, id=old.id, start_time=old.start_time))
        elif shape.kind != "bay":
            selected.append(replace(shape, id=-1 - index, start_time=camera.tracks_start_time))
            replaced_ids |= {old.id: -1 - index} if old else {}
    selected_ids = {shape.id for shape in selected}
    selected += [bay for bay in camera.shapes if bay.kind == "bay" and bay.id not in selected_ids]
    return replace(camera, shapes=selected, replaced_ids=replaced_ids)
