"""Bin points of labeled images by their distance from the lens's center."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from barreleye.camera.autocalibration import AutoCalibrator
from barreleye.camera.calibration import read_lens
from barreleye.camera.config import CameraConfig
from barreleye.camera.framing import find_framing
from barreleye.camera.lens import Lens
from barreleye.camera.models import DualFisheye
from barreleye.camera.rig import get_camera_config
from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import Size
from barreleye.media.images import read_image
from barreleye.structures import Sample

# The image circle is detected in one image for each of this many most common sizes. Images of other
# sizes are assumed to be full-frame.
_MAX_SIZES = 16


class Bin(NamedTuple):
    """A range of radial distances, from `low` to `high`."""

    name: str
    low: float
    high: float


class RadialBins:
    """Radial distances and their bins for `samples`, whose cameras are described by `configs`.

    The unit is degrees from the optical axis if every sample has a lens (`in_degrees`), and
    otherwise percent of the image circle's radius.
    """

    def __init__(self, samples: Sequence[Sample], configs: Sequence[CameraConfig]) -> None:
        read_cached_lens = cache(read_lens)
        cameras = [
            configs[0] if len(configs) == 1 else get_camera_config(configs, str(sample.path))
            for sample in samples
        ]
        self.cameras = [config.name for config in cameras]
        sample_lenses = [
            config.lens or (sample.calibration and read_cached_lens(sample.calibration))
            for sample, config in zip(samples, cameras, strict=True)
        ]
        self.in_degrees = all(lens is not None for lens in sample_lenses)
        samples_by_camera: dict[tuple[Lens | float | Path | None, Size], list[int]] = defaultdict(
            list
        )
        for index, (sample, lens) in enumerate(zip(samples, sample_lenses, strict=True)):
            samples_by_camera[lens if self.in_degrees else None, sample.size].append(index)
        self._lenses: list[Lens] = []
        self._lens_indices = np.zeros(len(samples), int)
        for rank, ((lens, size), sample_indices) in enumerate(
            sorted(samples_by_camera.items(), key=lambda item: -len(item[1]))
        ):
            circle = None
            if not isinstance(lens, Lens) and rank < _MAX_SIZES:
                with suppress(BarreleyeError):
                    circle = find_framing(read_image(samples[sample_indices[0]].path))
            config = CameraConfig(
                lens=None if isinstance(lens, Path) else lens,
                origin=cameras[sample_indices[0]].origin,
            )
            self._lenses.append(AutoCalibrator(config, size, circle, None, 1).camera.lens)
            self._lens_indices[sample_indices] = rank

    @property
    def bins(self) -> list[Bin]:
        step, count, unit = (15, 7, "°") if self.in_degrees else (20, 5, "%")
        bins = [
            Bin(f"{index * step}-{(index + 1) * step}{unit}", index * step, (index + 1) * step)
            for index in range(count)
        ]
        return [*bins[:-1], Bin(f"{bins[-1].low:g}{unit} on", bins[-1].low, np.inf)]

    def compute_distances(self, sample_indices: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the (N,) radial distances of (N, 2) pixel `points`, each in its sample's image."""
        distances, lens_indices = np.zeros(len(points)), self._lens_indices[sample_indices]
        order = np.argsort(lens_indices, kind="stable")
        groups = np.split(
            order, np.searchsorted(lens_indices[order], np.arange(1, len(self._lenses)))
        )
        for lens, rows in zip(self._lenses, groups, strict=True):
            # With two image circles, measure from the axis of the nearer lens.
            lenses = lens.halves if isinstance(lens, DualFisheye) else (lens,)
            cosines = np.max([half.unproject(points[rows])[0][:, 2] for half in lenses], axis=0)
            angles = np.arccos(cosines.clip(-1, 1))
            distances[rows] = (
                np.degrees(angles) if self.in_degrees else 100 * angles / lenses[0].max_angle
            )
        return distances
