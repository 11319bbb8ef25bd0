"""`Service`: stores and publishes the live cameras' results, and answers the HTTP layer."""

import math
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from barreleye.analytics.birdseye import BirdsEyeView
from barreleye.analytics.catalog import (
    list_blocks,
    queue_recount,
    read_camera,
    register_cameras,
    resolve_sites,
    save_sites,
)
from barreleye.analytics.events import Record, format_timestamp
from barreleye.analytics.history import History
from barreleye.analytics.intervals import Clock
from barreleye.analytics.recorder import FLUSH_SECONDS, CameraRecorder, open_handover
from barreleye.camera.config import CameraConfig, select_positioned
from barreleye.camera.layout import Alert
from barreleye.detectors.network import FunctionNetwork
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.live import LiveStream
from barreleye.pipeline.live_workers import WorkerConfig
from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.timeline import Gap, Timeline
from barreleye.progress import log
from barreleye.service.alerts import Alerts, require_known_classes
from barreleye.service.camera_feedback import FeedbackRegistry
from barreleye.service.count_cache import CountCache
from barreleye.service.event_log import EventLog, PublishedEvent
from barreleye.service.feeds import Feed
from barreleye.service.history import ChartGrid, add_totals, compute_site_occupancy
from barreleye.service.live_camera import LiveCamera
from barreleye.service.outbox import Outbox
from barreleye.service.previews import encode_preview
from barreleye.service.retention import archive_counts, prune_database
from barreleye.service.rig_file import SHAPE_KEYS, Drawing, RigFile, serialize_drawing
from barreleye.service.view_store import ViewStore
from barreleye.storage.database import Database, convert_database_errors, write_states
from barreleye.urls import redact_urls

_PRUNE_SECONDS = 60.0
_HANG_SECONDS = 300.0
_RECOUNT_BUDGET = 0.2  # seconds that a request spends on a recount before it answers


@dataclass(frozen=True)
class ServiceConfig:
    """The arguments of `serve`. `conf` is the minimum score that starts a track."""

    conf: float
    interval: int
    fps: float | None
    media: bool
    loop: bool
    keep_days: float
    keep_mb: float
    workers: WorkerConfig | None = None


class ExtraShapes(NamedTuple):
    """Shapes from the command line. `key` distinguishes one set of them from another.

    They are added to a camera until its drawing is saved to the rig; otherwise a shape that was
    deleted in the editor would return at each restart. `save` does that at the first frame.
    """

    key: str
    add: Callable[[CameraConfig], CameraConfig]
    save: bool


class Service:
    """Runs from `start` to `close`. One lock guards the cameras, and is free during inference."""

    def __init__(
        self,
        detector: Detector,
        rig: RigFile,
        feeds: Sequence[Feed],
        database: Database,
        config: ServiceConfig,
        extra: ExtraShapes | None = None,
    ) -> None:
        self._database, self._rig, self._config, self._extra = database, rig, config, extra
        self._predictor, self.outboxes = detector.predictor, list[Outbox]()
        for feed in feeds:
            self._require_alert_classes(feed.name, rig.rig.cameras[feed.entry].alerts)
        self.event_log = EventLog(database)
        self.list_events, self.read_snapshot = (
            self.event_log.list_events,
            self.event_log.read_snapshot,
        )
        self._lock, self._edit_lock, self._ground_lock = (threading.Lock() for _ in range(3))
        self._closed, self._birdseye = threading.Event(), BirdsEyeView(self._predictor.matcher)
        self._flush_time = time.monotonic()
        self._storage_error: str | None = None
        self._unsaved_names = {feed.name for feed in feeds} if extra and extra.save else set()
        handover, self.cameras = open_handover(database), dict[str, LiveCamera]()
        ids = register_cameras(database, {feed.name: str(feed.source.name) for feed in feeds})
        for name, entry, source in feeds:
            timeline = Timeline(
                name, self._add_extra_shapes(rig.rig.cameras[entry]), [source], True
            )
            recorder = CameraRecorder(
                database,
                ids[name],
                timeline.config,
                config.conf,
                self._predictor.matcher,
                handover,
                config.media,
            )
            alerts = Alerts(
                database.read_state(f"exceeded/{ids[name]}", ()),
                database.read_state(f"alerts/{ids[name]}"),
            )
            self.cameras[name] = LiveCamera(
                timeline, entry, recorder, alerts, detector, config.media
            )
        self._view_store = ViewStore(
            database, {ids[name]: c.timeline for name, c in self.cameras.items()}, config.media
        )
        self._cache = CountCache(database, config.interval, rig.rig.sites.values())
        self._update_sites()
        database.save_states({"interval": config.interval, "time zone": Clock().to_json()})
        timelines = [camera.timeline for camera in self.cameras.values()]
        self.feedback = FeedbackRegistry(database, config.conf)
        detector = self.feedback.attach_detector(detector, ids, config.media)
        self._stream = LiveStream(
            detector, timelines, config.fps, config.loop, workers=config.workers
        )
        jobs = self._consume_results, self._maintain_database
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]

    def start(self) -> None:
        for thread in (*self.outboxes, *self._threads):
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        with self._lock:
            for camera in self.cameras.values():
                self.event_log.pending += camera.handle_gap(
                    Gap(camera.timeline, time.time(), "ended")
                )
            self._flush()
        self._view_store.save_changes()
        for outbox in self.outboxes:
            outbox.close()

    def _consume_results(self) -> None:
        with closing(self._stream.results(self._closed)) as items:
            for item in items:
                assert item.timeline
                self._handle_item(self.cameras[item.timeline.name], item)

    def _handle_item(self, camera: LiveCamera, item: FrameResult | Gap) -> None:
        try:
            with self._lock:
                previous_state = camera.state
                events = (
                    camera.handle_gap(item) if isinstance(item, Gap) else camera.handle_frame(item)
                )
                self.event_log.pending += events
                if (events or camera.state != previous_state) and not self._storage_error:
                    self._flush(camera)
            if camera.name in self._unsaved_names and camera.state == "live":
                self._unsaved_names.remove(camera.name)
                self.save_drawing(camera, Drawing(**self.get_drawing(camera)))
        except Exception as error:  # one camera's error must not stop the others
            message = redact_urls(summarize_error(error))
            if camera.state != "failed":
                log.warning("%s: its frames cannot be used: %s.", camera.name, message)
                log.debug("The frame's traceback:", exc_info=error)
            if isinstance(item, FrameResult):
                self._handle_item(
                    camera, Gap(camera.timeline, item.timestamp, "failed", message, item.image)
                )

    def _flush(self, only_camera: LiveCamera | None = None) -> None:
        """Store the changes in one transaction, or keep them for the next call. Needs the lock.

        Each stored camera's current block is recounted, so an event stores `only_camera`.
        """
        cameras = [only_camera] if only_camera else list(self.cameras.values())
        if not only_camera:
            self._flush_time = time.monotonic()
        try:
            with self._database.begin_transaction() as db:
                self.event_log.write_pending(db)
                for camera in cameras:
                    camera.recorder.write_changes(db)
                    id, alerts = camera.recorder.camera.id, camera.alerts
                    write_states(
                        db,
                        {f"exceeded/{id}": [*alerts.exceeded], f"alerts/{id}": alerts.get_state()},
                    )
        except sqlite3.Error as error:
            if not self._storage_error:
                log.error("%s: cannot be written: %s; trying again.", self._database.path, error)
            self._storage_error = f"Events cannot be stored: {error}."
            return
        for camera in cameras:
            camera.recorder.clear_changes()
        for outbox in self.outboxes if self.event_log.pending else ():
            outbox.notify()
        self.event_log.pending.clear()
        self._storage_error = None

    def _maintain_database(self) -> None:
        config, prune_time = self._config, -math.inf
        while not self._closed.wait(0 if self._refresh_counts() else 0.5):
            if time.monotonic() - self._flush_time > FLUSH_SECONDS:
                with self._lock:
                    self._flush()
            self._view_store.save_changes()
            if time.monotonic() - prune_time > _PRUNE_SECONDS:
                prune_time = time.monotonic()
                try:
                    prune_database(
                        self.event_log, self._cache, config.keep_days * 86_400, config.keep_mb * 1e6
                    )
                except sqlite3.Error as error:
                    log.warning("%s: old data cannot be deleted: %s.", self._database.path, error)

    def _refresh_counts(self, time_budget: float = _RECOUNT_BUDGET) -> bool:
        """Return whether the recount is unfinished. `_flush` reports a failing disk."""
        with suppress(sqlite3.Error):
            return self._cache.refresh(time_budget)
        return False

    def _update_sites(self) -> None:
        rig_names = {name: camera.recorder.config.name for name, camera in self.cameras.items()}
        self._sites = resolve_sites(self._rig.rig.sites, rig_names)
        save_sites(self._database, self._sites)

    def _open_history(self, use_cache: bool = True) -> History:
        cameras = [camera.recorder.camera for camera in self.cameras.values()]
        reader = self._cache.read_counts if use_cache else None
        return History(self._database, cameras, self._sites, Clock(), reader)

    @property
    def site_names(self) -> list[str]:
        return list(self._sites)

    def is_healthy(self) -> bool:
        """Return whether frames are polled and events are stored. A camera may be down."""
        has_hung = time.monotonic() - self._stream.poll_time > _HANG_SECONDS
        is_running = all(thread.is_alive() for thread in self._threads)
        return is_running and not (has_hung or self._storage_error)

    def get_labels(self) -> list[str]:
        """Return the class names that events can have. A Python model's grow as it runs."""
        predictor = self._predictor
        names = predictor.names
        keep_mask = predictor.matcher.match(names, predictor.classes or names) >= 0
        return list(predictor.matcher.rename_all(tuple(compress(names, keep_mask)))[0])

    def _require_alert_classes(self, camera_name: str, rules: Sequence[Alert]) -> None:
        if not isinstance(self._predictor.network, FunctionNetwork):
            require_known_classes(rules, self.get_labels(), camera_name)

    def get_status(self) -> Record:
        """Return `/api/status`, from which MQTT and the metrics are derived too."""
        with self._lock:
            statuses = {name: camera.get_status() for name, camera in self.cameras.items()}
            history, last_event_id = self._open_history(), self.event_log.get_last_id()
            alerts = [
                {"camera": name} | record
                for name, camera in self.cameras.items()
                for record in (camera.alerts.active if camera.state == "live" else ())
            ]
        self._refresh_counts()
        for camera in history.cameras:
            add_totals(statuses[camera.name], camera, history, self._cache)
        counting = {
            name
            for name, status in statuses.items()
            if status["state"] in ("live", "ended") and not status["warning"]
        }
        sites = []
        for name, site in history.sites.items():
            is_complete = all(entrance.camera in counting for entrance in site.entrances)
            occupancy = compute_site_occupancy(name, history, self._cache) if is_complete else None
            sites.append({"name": name, "occupancy": occupancy, "complete": is_complete})
            sites[-1] |= {"capacity": site.capacity} if site.capacity else {}
        return {
            "cameras": list(statuses.values()),
            "sites": sites,
            "active_alerts": alerts,
            "outputs": [outbox.get_status() for outbox in self.outboxes],
            "problem": self._storage_error,
            "last_event": last_event_id,
            "ground": bool(self._list_positioned()),
            "ground_live": any(camera.state == "live" for camera in self._list_positioned()),
        }

    def flush(self) -> None:
        """Store the tracks so far."""
        with self._lock:
            self._flush()

    def open_history(self, use_cache: bool = True) -> History:
        """Return the counts up to now. With `use_cache`, a pending recount is finished first."""
        self.flush()
        self._refresh_counts(math.inf if use_cache else 0)
        return self._open_history(use_cache)

    def get_history(self, period: str, width: int) -> Record:
        self.flush()
        self._refresh_counts()
        return ChartGrid(self._open_history(use_cache=period != "hour"), width).build_recent(period)

    def set_site_occupancy(self, site: str, occupancy: int) -> None:
        self._refresh_counts()
        history = self._open_history()
        previous = compute_site_occupancy(site, history, self._cache)
        with self._lock, convert_database_errors(self._database.path):
            now = time.time()
            with self._database.begin_transaction() as db:
                db.execute(
                    "INSERT INTO corrections VALUES (NULL, 'site_occupancy', ?, ?, ?)",
                    (site, now, str(occupancy)),
                )
                for camera, _ in history.list_entrances(site):
                    queue_recount(db, camera.id, list_blocks(now, now))
            record = {
                "camera": None,
                "time": format_timestamp(now),
                "event": "corrected",
                "site": site,
            }
            self.event_log.pending.append(
                PublishedEvent(now, record | {"occupancy": occupancy, "was": previous})
            )
            self._flush()

    def confirm_view(self, camera: LiveCamera) -> None:
        """Resume counting on a camera that has moved."""
        with self._edit_lock, convert_database_errors(self._database.path):
            self._archive_previous_view(camera)
        camera.timeline.confirm_view()

    def _archive_previous_view(self, camera: LiveCamera) -> None:
        """Make the counts before a move final, since later shapes do not fit those tracks."""
        with self._lock:
            if camera.state != "moved":
                return
            self.event_log.pending += camera.finish_tracks()
            move_time = camera.recorder.coverage.segments[-1].start_time
            self._flush()
        archive_counts(self._database, self._cache, camera.recorder.camera.id, move_time)
        camera.recorder.camera = read_camera(self._database, camera.recorder.camera.id)

    def _list_positioned(self) -> list[LiveCamera]:
        configs = select_positioned([camera.timeline.config for camera in self.cameras.values()])
        return [camera for camera in self.cameras.values() if camera.timeline.config in configs]

    def get_ground_image(self, width: int, after: str | None) -> Record | None:
        """Return the shared bird's-eye view, unless it is still the one with the id `after`."""
        latest = [c.latest for c in self._list_positioned() if c.state == "live" and c.latest]
        id = f"{hash(tuple(frame_id for frame_id, _ in latest)):x}"
        if not latest or id == after:
            return None
        with self._ground_lock:
            image = self._birdseye.draw([result for _, result in latest])
        return encode_preview(id, image, width)

    def _add_extra_shapes(self, config: CameraConfig) -> CameraConfig:
        extra = self._extra
        is_pending = extra and self._database.read_state(f"shapes/{config.name}") != extra.key
        return extra.add(config) if extra and is_pending else config

    def get_drawing(self, camera: LiveCamera) -> Record:
        with self._edit_lock:
            self._rig.reload()
            config = self._add_extra_shapes(self._rig.rig.cameras[camera.entry])
            return serialize_drawing(config, _get_frame_size(camera)) | {
                "ids": _get_shape_ids(camera)
            }

    def save_drawing(self, camera: LiveCamera, drawing: Drawing) -> None:
        """Write the rig, count by it from the next frame on, and queue a recount."""
        self._require_alert_classes(camera.name, drawing.alerts)
        with self._edit_lock, convert_database_errors(self._database.path):
            ids = _get_shape_ids(camera)
            self._rig.save(
                camera.entry, drawing, _get_frame_size(camera), self._add_extra_shapes, ids
            )
            self._archive_previous_view(camera)
            config = self._rig.rig.cameras[camera.entry]
            if self._extra:
                self._database.save_states({f"shapes/{config.name}": self._extra.key})
            previous_names = {key: drawing.get_previous_names(key, ids[key]) for key in SHAPE_KEYS}
            with self._lock:
                self._flush()
                for other in (
                    other for other in self.cameras.values() if other.entry == camera.entry
                ):
                    other_ids = _get_shape_ids(other)
                    remaining_ids = {
                        (key.removesuffix("s"), name): other_ids[key][old_name]
                        for key, names in previous_names.items()
                        for name, old_name in names.items()
                    }
                    other.configure(config, remaining_ids)  # type: ignore[arg-type]
                self._update_sites()
            self._cache.invalidate_totals()
        for outbox in self.outboxes:
            outbox.notify()


def _get_shape_ids(camera: LiveCamera) -> dict[str, dict[str, int]]:
    shapes = camera.recorder.shapes
    return {key: {s.name: s.id for s in shapes if f"{s.kind}s" == key} for key in SHAPE_KEYS}


def _get_frame_size(camera: LiveCamera) -> tuple[int, int]:
    if size := camera.recorder.config.reference_size or (camera.latest and camera.latest[1].size):
        return size
    raise BarreleyeError("the camera has not sent a frame to draw on yet")
