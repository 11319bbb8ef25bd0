"""The output directory, where sinks write JSON lines, images and videos."""

import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from barreleye.errors import BarreleyeError
from barreleye.files import claim_outputs, require_output_directory
from barreleye.geometry.letterbox import get_image_size
from barreleye.media.images import write_image
from barreleye.media.recording import Recording
from barreleye.media.sources import ANNOTATED_COMMENT, Source

DETECTIONS = Path("detections.jsonl")


class Outputs:
    """Writes files by their path relative to `directory`.

    If `directory` is None, detections go to standard output.

    `rotate` is the rotation interval in minutes, for live sources. If it is set, no file is
    overwritten: a new numbered file starts on restart, after each interval, and when a stream's
    frame size changes.
    """

    def __init__(self, directory: Path | None, rotate: float | None = None) -> None:
        self._directory, self._rotate_minutes = directory, rotate
        self._rotation_start_time = time.monotonic()
        self._files: dict[Path, IO[bytes]] = {}
        self._recordings: dict[Path, Recording] = {}

    def claim_paths(
        self, names: Iterable[Path], sources: Sequence[Source], overwrite: bool
    ) -> None:
        """Raise, before any processing, if `names` has duplicates or would overwrite a file.

        `overwrite` permits replacing earlier outputs, but never one of `sources`.
        """
        if self._directory is None:
            return
        require_output_directory(self._directory)
        names = list(names)
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise BarreleyeError(
                f"Two outputs would be written to {duplicates[0]}; rename the source"
            )
        if self._rotate_minutes is None:
            inputs = [Path(source.location) for source in sources if not source.is_url]
            claim_outputs([self._directory / name for name in names], inputs, overwrite)

    def write_record(self, name: Path, record: dict[str, Any]) -> None:
        """Append `record` to the file `name` as one line of JSON."""
        self.write_line(name, json.dumps(record, separators=(",", ":"), allow_nan=False) + "\n")

    def write_line(self, name: Path, line: str) -> None:
        """Append `line`, which includes its newline, to the file `name`."""
        if self._directory is None:
            if name == DETECTIONS:
                sys.stdout.write(line)
                sys.stdout.flush()
            return
        if (
            self._rotate_minutes
            and time.monotonic() - self._rotation_start_time > 60 * self._rotate_minutes
        ):
            self.close()
            self._rotation_start_time = time.monotonic()
        if name not in self._files:
            path = self.resolve_path(name)
            # Unlink first, so that the target of an existing link is not overwritten.
            path.unlink(missing_ok=True)
            self._files[name] = path.open("xb", buffering=0)
        _append_atomically(self._files[name], line.encode())

    def write_image(self, name: Path, image: np.ndarray) -> None:
        """Write an (H, W, 3) RGB image to the file `name`."""
        write_image(self.resolve_path(name), image)

    def write_video_frame(
        self, name: Path, image: np.ndarray, timestamp: float, is_annotated: bool = True
    ) -> None:
        """Append an (H, W, 3) RGB frame to the video `name`, at `timestamp` seconds.

        A video that `is_annotated` is tagged, so that no later run takes it for a recording.
        """
        is_live, recording = self._rotate_minutes is not None, self._recordings.get(name)
        if is_live and recording and recording.size != get_image_size(image):
            self.close_file(name)
        if name not in self._recordings:
            comment = ANNOTATED_COMMENT if is_annotated else ""
            self._recordings[name] = Recording(
                self.resolve_path(name), get_image_size(image), is_live, comment
            )
        self._recordings[name].write(image, timestamp)

    def close_file(self, name: Path) -> None:
        """Close the text file or video `name`, if it is open."""
        if name in self._files:
            self._files.pop(name).close()
        if name in self._recordings:
            self._recordings.pop(name).close()

    def close(self) -> None:
        with ExitStack() as stack:
            for file in self._files.values():
                stack.enter_context(file)
            for recording in self._recordings.values():
                stack.callback(recording.close)
            self._files, self._recordings = {}, {}

    def resolve_path(self, name: Path) -> Path:
        """Return the path to write `name` to; with rotation, the next numbered one."""
        if self._directory is None:
            raise BarreleyeError(
                "-o must be a directory to write images or video, got standard output"
            )
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._rotate_minutes is None:
            return path
        # Continue from the highest number, which preserves the order after old files are deleted.
        pattern = re.compile(rf"{re.escape(path.stem)}(?:_(\d+))?{re.escape(path.suffix)}")
        matches = (pattern.fullmatch(other.name) for other in path.parent.iterdir())
        last_number = max((int(match[1] or 1) for match in matches if match), default=0)
        return path.with_stem(f"{path.stem}_{last_number + 1:06d}") if last_number else path


def _append_atomically(file: IO[bytes], data: bytes) -> None:
    """Append all of `data` to the unbuffered `file`, or none of it if the disk is full.

    One system call normally writes it, so neither a reader nor a kill sees a partial line.
    """
    written_count = 0
    try:
        while written_count < len(data):
            written_count += file.write(data[written_count:])
    except OSError as error:
        file.truncate(file.seek(-written_count, os.SEEK_CUR))
        error.filename = file.name
        raise
