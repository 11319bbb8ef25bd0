"""Background subtraction for a fixed camera: polygons of moving objects, without their shadows."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely

WORKING_SIDE = 640  # Frames are compared with their longer side scaled to this many pixels.

# Differences are measured in log intensity, so that one threshold works in sunlight and in shade.
_GRAY_LEVELS = np.arange(256, dtype=np.float32)
_LOG_OFFSET = 16  # Added before the logarithm, to attenuate noise in dark pixels.
_MIN_DIFFERENCE = 0.1
# A pixel's threshold is this multiple of its median deviation, so it is high on foliage and water.
_NOISE_FACTOR = 4.0
_MIN_CHROMA = 0.13  # A shadow changes the color channels by amounts that differ less than this.
_MIN_DETAIL = 0.16  # Ridges and valleys inside a shadow have less contrast than this.
_MAX_SOFT_SHADOW = 0.25  # maximum darkening under an overcast sky, except right under an object
_MIN_BLOB_AREA = 12  # pixels
_GHOST_GRADIENT_RATIO = 0.75  # A blob is a ghost below this ratio of frame to background gradient.
_TILE_GRID = (10, 10)  # The textures of the frame and the background are compared tile by tile.
_MIN_TEXTURE, _MIN_CORRELATION = 0.02, 0.5
_MAX_MOVED_TILE_FRACTION = 0.2  # of the valid tiles
_MAX_CHANGED_FRACTION = 0.4  # of the valid pixels
_MIN_VALID_LEVEL = 24  # Darker pixels are outside the image circle, or too dark to compare.
_SQUARE_KERNEL = np.ones((3, 3), np.uint8)
_DISK_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))


class Blobs(NamedTuple):
    """The N connected components of one frame's foreground, in pixel coordinates of the frame."""

    regions: np.ndarray  # (N,) polygons of the changed pixels, including shadows
    polygons: np.ndarray  # (N,) convex hulls of the pixels that are not shadow
    is_ghost: np.ndarray  # (N,) true if the object is in the background, like a car that has left


class BackgroundModel:
    """The per-pixel median and noise level of (H, W, 3) uint8 RGB `frames` of a fixed camera."""

    def __init__(self, frames: Sequence[np.ndarray]) -> None:
        reference = sorted(frames, key=lambda frame: frame[::8, ::8].mean())[len(frames) // 2]
        compensated_frames = []
        for frame in frames:
            lut = _compute_gain_lut(frame, reference).clip(0, 255).round().astype(np.uint8)
            compensated_frames.append(cv2.LUT(frame, lut))
        self.image = _compute_median(np.stack(compensated_frames))
        self._log_image = cv2.LUT(self.image, np.log(_GRAY_LEVELS + _LOG_OFFSET))
        self._valid_mask = self.image.max(axis=2) > _MIN_VALID_LEVEL
        # A pixel may take any value in the range of its neighbors, to tolerate slight camera shake.
        self._lower_bound = cv2.erode(self._log_image, _SQUARE_KERNEL)
        self._upper_bound = cv2.dilate(self._log_image, _SQUARE_KERNEL)
        self._texture = _compute_texture(self._log_image)
        deviations = [
            _compute_channel_max(np.abs(self._to_log_intensity(frame) - self._log_image))
            for frame in frames[::2]
        ]
        noise = cv2.blur(_compute_median(np.stack(deviations)), (5, 5))
        self._threshold = np.maximum(_NOISE_FACTOR * noise, _MIN_DIFFERENCE)

    def is_aligned(self, frame: np.ndarray) -> bool:
        """Return whether `frame` matches the background's texture, as for an unmoved camera."""
        background, current = self._texture, _compute_texture(self._to_log_intensity(frame))
        cross_energy = _average_tiles(background * current)
        background_energy = _average_tiles(background * background)
        current_energy = _average_tiles(current * current)
        is_valid = _average_tiles(self._valid_mask.astype(np.float32)) > 0.5
        is_textured = is_valid & (np.maximum(background_energy, current_energy) > _MIN_TEXTURE**2)
        is_uncorrelated = cross_energy < _MIN_CORRELATION * (background_energy + current_energy) / 2
        max_moved_count = max(is_textured.sum() / 2, _MAX_MOVED_TILE_FRACTION * np.sum(is_valid))
        return bool(np.sum(is_textured & is_uncorrelated) <= max_moved_count)

    def extract_blobs(self, frame: np.ndarray) -> Blobs | None:
        """Return the foreground blobs of an (H, W, 3) uint8 RGB `frame`.

        Return None if the background does not apply: the camera moved, or the lighting changed by
        more than a gain per channel.
        """
        log_frame = self._to_log_intensity(frame)
        excess = _compute_channel_max(
            cv2.max(log_frame - self._upper_bound, self._lower_bound - log_frame)
        )
        changed_fraction = _compute_masked_fraction(excess > self._threshold, self._valid_mask)
        if changed_fraction > _MAX_CHANGED_FRACTION or not self.is_aligned(frame):
            return None
        log_ratio = log_frame - self._log_image
        max_ratio, min_ratio = _compute_channel_max(log_ratio), -_compute_channel_max(-log_ratio)
        is_changed = np.maximum(max_ratio, -min_ratio) > self._threshold
        is_changed &= excess > self._threshold / 2
        is_soft_shadow = (max_ratio < 0) & (min_ratio > -_MAX_SOFT_SHADOW)
        is_soft_shadow &= max_ratio - min_ratio < _MIN_CHROMA
        mask = (is_changed & self._valid_mask & ~is_soft_shadow).view(np.uint8)
        mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _SQUARE_KERNEL)
        mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, _SQUARE_KERNEL)
        mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _DISK_KERNEL)
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        contours = [contour for contour in contours if cv2.contourArea(contour) >= _MIN_BLOB_AREA]
        regions = [shapely.polygons(contour[:, 0] + 0.5) for contour in contours]
        polygons = [_remove_shadow(contour, log_ratio) for contour in contours]
        is_ghost = [
            _compute_mean_gradient(log_frame, contour)
            < _GHOST_GRADIENT_RATIO * _compute_mean_gradient(self._log_image, contour)
            for contour in contours
        ]
        return Blobs(
            np.array(regions, object), np.array(polygons, object), np.array(is_ghost, bool)
        )

    def _to_log_intensity(self, frame: np.ndarray) -> np.ndarray:
        """Return the log of `frame`, after matching the background's exposure and white balance."""
        return cv2.LUT(frame, np.log(_compute_gain_lut(frame, self.image) + _LOG_OFFSET))


def _compute_gain_lut(frame: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return a (256, 1, 3) lookup table of the median gain per channel from frame to reference."""
    reference_pixels, frame_pixels = (
        image[::8, ::8].reshape(-1, 3) + np.float32(0.5) for image in (reference, frame)
    )
    is_valid = reference_pixels.max(axis=1) > _MIN_VALID_LEVEL
    if is_valid.any():
        gain = np.median(reference_pixels[is_valid] / frame_pixels[is_valid], axis=0)
    else:
        gain = np.ones(3, np.float32)
    return _GRAY_LEVELS[:, None, None] * gain


def _compute_texture(log_image: np.ndarray) -> np.ndarray:
    """Band-pass filter the green channel, suppressing pixel noise and one-pixel shifts."""
    downsampled = cv2.pyrDown(log_image[..., 1])
    return downsampled - cv2.blur(downsampled, (7, 7))


def _average_tiles(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, _TILE_GRID, interpolation=cv2.INTER_AREA)


def _remove_shadow(contour: np.ndarray, log_ratio: np.ndarray) -> shapely.Polygon:
    """Return the convex hull of the pixels inside `contour` that are not cast shadow.

    `log_ratio` is the (H, W, 3) log ratio of the frame to the background. A shadow darkens all
    channels about equally, and adds no texture.
    """
    x, y, width, height = cv2.boundingRect(contour)
    x0, y0 = corner = np.maximum([x - 3, y - 3], 0)
    patch = log_ratio[y0 : y + height + 3, x0 : x + width + 3]
    blob_mask = cv2.drawContours(np.zeros(patch.shape[:2], np.uint8), [contour - corner], 0, 1, -1)
    gray = patch.mean(axis=2)
    ridges = cv2.morphologyEx(gray, cv2.MORPH_TOPHAT, _DISK_KERNEL)
    valleys = cv2.morphologyEx(gray, cv2.MORPH_BLACKHAT, _DISK_KERNEL)
    edges = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, _SQUARE_KERNEL) * 0.7
    # Count edges and valleys only in the interior: a shadow's border and tip also produce them.
    interior = cv2.erode(blob_mask, _SQUARE_KERNEL, iterations=2)
    detail = np.maximum(ridges, np.maximum(valleys, edges) * interior)
    is_object = (gray > _MIN_DIFFERENCE) | (detail > _MIN_DETAIL)
    # Skylight shifts a shadow toward blue, so a shift toward red indicates an object.
    is_object |= patch[..., 0] - patch[..., 2] > _MIN_CHROMA
    is_object |= np.ptp(patch, axis=2) > _MIN_CHROMA + 0.6 * np.abs(gray)
    # Drop small components, which are road markings visible inside the shadow.
    object_mask = cv2.dilate(blob_mask & is_object, _SQUARE_KERNEL)
    _, component_ids, stats, _ = cv2.connectedComponentsWithStats(object_mask)
    areas = stats[:, cv2.CC_STAT_AREA] * (np.arange(len(stats)) > 0)
    is_large_component = areas > 0.12 * areas.sum()
    points = cv2.findNonZero(blob_mask & is_large_component[component_ids])
    blob_hull = cv2.convexHull(contour)
    hull = blob_hull if points is None else cv2.convexHull(points + corner)
    # If little remains, the blob is a dark, untextured object and not a shadow.
    if cv2.contourArea(hull) < 0.3 * cv2.contourArea(contour):
        hull = blob_hull
    return shapely.buffer(shapely.polygons(hull.reshape(-1, 2) + 0.5), 0.5, join_style="mitre")


def _compute_mean_gradient(log_image: np.ndarray, contour: np.ndarray) -> float:
    """Return the mean morphological gradient in the bounding box of `contour`."""
    x, y, width, height = cv2.boundingRect(contour)
    patch = log_image[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1]
    return float(cv2.morphologyEx(patch, cv2.MORPH_GRADIENT, _SQUARE_KERNEL).mean())


def _compute_median(stack: np.ndarray) -> np.ndarray:
    return np.partition(stack, len(stack) // 2, axis=0)[len(stack) // 2]


def _compute_channel_max(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return cv2.max(cv2.max(red, green), blue)


def _compute_masked_fraction(flags: np.ndarray, mask: np.ndarray) -> float:
    """Return the fraction of the pixels in `mask` for which `flags` is true."""
    return int(np.count_nonzero(flags & mask)) / max(int(np.count_nonzero(mask)), 1)
