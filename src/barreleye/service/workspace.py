"""`Workspace`: the database and videos of one output directory, for the web UI's screens."""

import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from barreleye.analytics.catalog import StoredCamera, read_cameras, read_sites
from barreleye.analytics.events import Record
from barreleye.analytics.history import History
from barreleye.analytics.intervals import Clock
from barreleye.analytics.recount import read_segment_calibration
from barreleye.analytics.tracker import DEFAULT_CONF
from barreleye.camera.camera import Camera
from barreleye.errors import BarreleyeError
from barreleye.progress import log
from barreleye.service.camera_feedback import FeedbackRegistry
from barreleye.service.service import Service
from barreleye.service.videos import TIME_TOLERANCE, MissingVideoError, VideoLibrary
from barreleye.storage.database import Database

_MAX_PINNED_FRAMES = 4
_REWRITE_DELAY = 3.0  # seconds after an edit, so that a run of edits rewrites the files once
_MAX_REWRITE_LOAD = 0.25  # the fraction of a core that rewriting may take


class StoredFrame(NamedTuple):
    """A camera's frame. `image` is (H, W, 3) uint8 RGB."""

    image: np.ndarray
    timestamp: float
    calibration: Camera | None
    frame_index: int = 0  # among all the camera's frames


class Workspace:
    """Runs from `start` until `resources` is closed.

    Attributes:
        media: Whether images may be stored.
        service: The live cameras of `serve`; None in `review`.
        edit_lock: Held while a correction, an audit or a drawing is checked and stored.
        file_error: Why the directory's CSV and report could not be rewritten, if so.

    Args:
        video_paths: The `search_paths` of `VideoLibrary`.
        rewrite_files: Writes the directory's CSV and report again. It is called after edits.
    """

    def __init__(
        self,
        database: Database,
        directory: Path,
        media: bool,
        service: Service | None = None,
        video_paths: Sequence[Path] = (),
        rewrite_files: Callable[[], object] | None = None,
    ) -> None:
        self.database, self.directory, self.media = database, directory, media
        self.service, self.resources, self.edit_lock = service, ExitStack(), threading.Lock()
        conf = database.read_state("conf", DEFAULT_CONF)
        self.feedback = service.feedback if service else FeedbackRegistry(database, conf)
        self.videos = VideoLibrary(database, directory, video_paths)
        self.resources.callback(self.videos.close)
        self.clock = Clock.from_json(*database.read_state("time zone", ()))
        self.interval: int = database.read_state("interval", 900)
        self.file_error: str | None = None
        self._rewrite_files, self._closed = rewrite_files, threading.Event()
        self._pinned_frames = deque[tuple[str, StoredFrame]](maxlen=_MAX_PINNED_FRAMES)

    def start(self) -> None:
        if self.service:
            self.service.start()
            self.resources.callback(self.service.close)
        if self._rewrite_files:
            self.start_thread(self._keep_files_current)

    def start_thread(self, job: Callable[[threading.Event], None]) -> None:
        """Run `job` in a thread. Its argument is set at shutdown, which then waits for it."""
        (thread := threading.Thread(target=job, args=(self._closed,), daemon=True)).start()
        self.resources.callback(thread.join)
        self.resources.callback(self._closed.set)

    def list_cameras(self) -> list[StoredCamera]:
        cameras = read_cameras(self.database)
        return [c for c in cameras if not self.service or c.name in self.service.cameras]

    def get_status(self) -> Record:
        if self.service:
            return self.service.get_status()
        return {"cameras": [{"name": camera.name} for camera in self.list_cameras()]}

    def open_history(self, use_cache: bool = True) -> History:
        """Return the corrected counts. `use_cache` is as for `Service.open_history`."""
        if self.service:
            return self.service.open_history(use_cache)
        return History(self.database, self.list_cameras(), read_sites(self.database), self.clock)

    def mark_edited(self) -> None:
        """Schedule a rewrite of the files. It is stored, so that it outlasts a kill."""
        if self._rewrite_files:
            self.database.save_states({"edits": self.database.read_state("edits", 0) + 1})

    def _keep_files_current(self, closed: threading.Event) -> None:
        assert self._rewrite_files
        is_closed, duration = False, 0.0
        while not is_closed:
            is_closed = closed.wait(max(_REWRITE_DELAY, duration / _MAX_REWRITE_LOAD))
            edit_count = self.database.read_state("edits", 0)
            if edit_count == self.database.read_state("written edits", 0):
                continue
            try:
                start_time = time.thread_time()
                self._rewrite_files()
                duration = time.thread_time() - start_time
                self.database.save_states({"written edits": edit_count})
                self.file_error = None
            except (BarreleyeError, OSError, sqlite3.Error) as error:
                message = f"The CSV and the report in {self.directory} are out of date: {error}."
                if not self.file_error:
                    log.warning("%s", message)
                self.file_error = message

    def pin_latest_frame(self, camera: StoredCamera) -> StoredFrame:
        """Return a live camera's latest frame, and keep it for `read_frame`."""
        latest = self.service and self.service.cameras[camera.name].latest
        if not latest or (result := latest[1]).image is None or not result.timestamp:
            raise MissingVideoError("The camera has no current frame")
        frame = StoredFrame(result.image, round(result.timestamp, 3), result.camera)
        self._pinned_frames.append((camera.name, frame))
        return frame

    def read_frame(self, camera: StoredCamera, timestamp: float) -> StoredFrame:
        """Return the frame that is shown at `timestamp`, or raise `MissingVideoError`."""
        for name, pinned in list(self._pinned_frames):
            if name == camera.name and abs(pinned.timestamp - timestamp) < TIME_TOLERANCE:
                return pinned
        for segment in self.videos.list_segments(camera, timestamp, timestamp)[:1]:
            with closing(
                self.videos.iter_frames(camera, segment, timestamp, timestamp, 1)
            ) as frames:
                for frame in frames:
                    return StoredFrame(
                        frame.image,
                        frame.timestamp,
                        read_segment_calibration(
                            self.database, camera.id, timestamp + TIME_TOLERANCE
                        ),
                        frame.number + segment.frame_offset,
                    )
        raise MissingVideoError(f"There is no video at {self.clock.format_time(timestamp)}")
