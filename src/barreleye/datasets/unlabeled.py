"""Load unlabeled images and video frames as dataset samples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from barreleye.errors import BarreleyeError
from barreleye.files import PathLike
from barreleye.geometry.letterbox import get_image_size
from barreleye.media.images import write_image
from barreleye.media.sources import list_sources
from barreleye.media.video import sample_frames
from barreleye.structures import Objects, Sample


def select_evenly_spaced[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` of `items`, at evenly spaced indices starting with the first."""
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).astype(int)
    return [items[index] for index in indices]


def load_unlabeled_samples(data: PathLike, temp_directory: Path, max_count: int) -> list[Sample]:
    """Return samples without labels, evenly spaced over the images and videos in `data`.

    Video frames are written to `temp_directory`. `max_count` is approximate, because each selected
    video may contribute two frames.
    """
    sources, samples = select_evenly_spaced(list_sources(data), max_count), list[Sample]()
    for source in sources:
        if source.kind == "stream":
            raise BarreleyeError(
                f"{source.name}: expected image or video files, got a live stream; "
                "record the stream first"
            )
        for frame in sample_frames(source, max(2, max_count // len(sources)), 1.0):
            path = Path(source.location)
            if source.kind == "video":
                path = temp_directory / f"{len(samples)}.jpg"
                write_image(path, frame.image)
            samples.append(Sample(path, get_image_size(frame.image), Objects(), len(samples)))
    return samples
