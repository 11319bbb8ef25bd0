"""Link the foreground blobs of a clip into tracks, and find the blobs that are complete objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from scipy.optimize import linear_sum_assignment

from barreleye.adaptation.foreground import BackgroundModel, Blobs
from barreleye.geometry.boxes import (
    compute_box_areas,
    compute_box_centers,
    compute_box_iou,
    compute_box_sizes,
)
from barreleye.geometry.letterbox import Size, get_image_size
from barreleye.geometry.polygons import compute_polygon_intersections, make_valid_polygons
from barreleye.geometry.rays import convert_polygons_to_rays, convert_rays_to_points
from barreleye.structures import Objects

MIN_FRAMES = 10
MAX_FRAME_GAP = 0.6  # seconds; across a longer gap, objects move too far to be matched

_BACKGROUND_FRAME_COUNT = 21
_MIN_ALIGNED_FRACTION = 0.5  # If fewer frames match the background, the camera is moving.
_MAX_TRACK_AGE = 1.0  # seconds that a track survives without a matching blob
_MAX_INTERPOLATION_GAP = 1.05  # seconds between the two blobs that a polygon is interpolated from
_MIN_TRACK_SECONDS = 0.75
_MIN_DISPLACEMENT = 1.5  # in multiples of the track's median box size
_AREA_TOLERANCE = 1.45  # maximum ratio between a complete blob's area and its track's local median
_MIN_FILL_FRACTION = 0.7  # of a polygon that is foreground; a hull of two objects contains road
_MERGE_SECONDS = 2.0  # Blobs of a track within this time of a merge are treated as merged.


@dataclass(frozen=True, eq=False)
class Motion:
    """The N foreground blobs of a clip of T frames, sorted by frame, in frame pixel coordinates.

    Attributes:
        times: (T,) timestamps in seconds.
        is_aligned: (T,) false for frames that do not match the background. They have no blobs.
        frame_indices: (N,) index of each blob's frame.
        regions: (N,) polygons of the changed pixels, including shadows.
        polygons: (N,) polygons of the objects, without shadows.
        is_ghost: (N,) true if the object is in the background image and not in the frame.
    """

    times: np.ndarray
    is_aligned: np.ndarray
    frame_indices: np.ndarray
    regions: np.ndarray
    polygons: np.ndarray
    is_ghost: np.ndarray

    def get_blob_indices(self, frame_index: int) -> np.ndarray:
        """Return the indices of the blobs in frame `frame_index`."""
        return np.arange(*np.searchsorted(self.frame_indices, [frame_index, frame_index + 1]))

    def compute_foreground_fraction(self, frame_index: int, objects: Objects) -> np.ndarray:
        """Return the fraction of each object's area that is foreground in frame `frame_index`."""
        shapes, regions = (
            objects.get_rounded_shapes(),
            self.regions[self.get_blob_indices(frame_index)],
        )
        return compute_polygon_intersections(shapes, regions).sum(axis=1) / shapely.area(
            shapes
        ).clip(1e-6)

    @cached_property
    def boxes(self) -> np.ndarray:
        """The (N, 4) bounding boxes of `polygons`, as x0, y0, x1, y1."""
        return shapely.bounds(self.polygons).reshape(-1, 4)

    @cached_property
    def track_ids(self) -> np.ndarray:
        """The (N,) track id of each blob."""
        return _link_blobs(self)

    @cached_property
    def tracks(self) -> list[np.ndarray]:
        """The blob indices of each moving track. This excludes foliage, flags and screens."""
        order = np.argsort(self.track_ids, kind="stable")
        tracks = np.split(order, np.flatnonzero(np.diff(self.track_ids[order])) + 1)
        return [track for track in tracks if len(track) > 2 and self._is_moving(track)]

    def _is_moving(self, track: np.ndarray) -> bool:
        boxes, duration = self.boxes[track], np.ptp(self.times[self.frame_indices[track]])
        displacement = np.linalg.norm(np.ptp(compute_box_centers(boxes), axis=0))
        size = np.median(np.sqrt(compute_box_areas(boxes)))
        return duration >= _MIN_TRACK_SECONDS and displacement >= _MIN_DISPLACEMENT * size

    @cached_property
    def is_stationary(self) -> np.ndarray:
        """An (N,) mask of the blobs whose box has IoU > 0.7 with a blob 1 s earlier or later."""
        mask = np.zeros(len(self.frame_indices), bool)
        for frame_index, later_index in enumerate(np.searchsorted(self.times, self.times + 0.95)):
            current, later = self.get_blob_indices(frame_index), self.get_blob_indices(later_index)
            matches = compute_box_iou(self.boxes[current], self.boxes[later]) > 0.7
            mask[current[matches.any(axis=1)]] = True
            mask[later[matches.any(axis=0)]] = True
        return mask

    def find_complete_blobs(self, is_merged: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the blobs that cover exactly one entire moving object.

        `is_merged` is an (N,) mask of the blobs already known to contain several objects.
        """
        is_merged = is_merged | self._find_merges_and_splits()
        areas, mask = shapely.area(self.polygons), np.zeros(len(self.frame_indices), bool)
        log_tolerance = np.log(_AREA_TOLERANCE)
        for track in self.tracks:
            times, log_areas = self.times[self.frame_indices[track]], np.log(areas[track])
            time_gaps = np.abs(times[:, None] - times)
            nearby_log_areas = np.where(time_gaps < _MAX_INTERPOLATION_GAP, log_areas, np.nan)
            has_typical_area = (
                np.abs(log_areas - np.nanmedian(nearby_log_areas, axis=1)) < log_tolerance
            )
            # Split the track where its area jumps. A merge affects only its own segment.
            segment_ids = np.r_[0, np.cumsum(np.abs(np.diff(log_areas)) > log_tolerance)]
            is_same_segment = segment_ids[:, None] == segment_ids
            is_near_merge = is_merged[track] & (time_gaps < _MERGE_SECONDS) & is_same_segment
            mask[track] = has_typical_area & ~is_near_merge.any(axis=1)
        foreground_areas = shapely.area(shapely.intersection(self.regions, self.polygons))
        mask &= foreground_areas > _MIN_FILL_FRACTION * areas
        return mask & ~self._find_adjacent_blobs() & ~(self.is_ghost & self.is_stationary)

    def _find_merges_and_splits(self) -> np.ndarray:
        """Return an (N,) mask of the blobs that two established tracks merge into or split from."""
        elapsed, remaining = np.zeros((2, len(self.frame_indices)))
        for track in self.tracks:
            times = self.times[self.frame_indices[track]]
            elapsed[track], remaining[track] = times - times[0], times[-1] - times
        mask, areas = np.zeros(len(self.frame_indices), bool), shapely.area(self.polygons)
        for frame_index in range(len(self.times)):
            blobs = self.get_blob_indices(frame_index)
            for offset, durations in ((-1, elapsed), (1, remaining)):
                others = self.get_blob_indices(frame_index + offset)
                others = others[durations[others] >= _MIN_TRACK_SECONDS]
                intersections = compute_polygon_intersections(
                    self.polygons[blobs], self.polygons[others]
                )
                is_part = intersections > 0.3 * areas[others]
                is_part &= areas[others] > 0.2 * areas[blobs, None]
                mask[blobs] |= is_part.sum(axis=1) > 1
        return mask

    def _find_adjacent_blobs(self) -> np.ndarray:
        """Return an (N,) mask of the blobs that nearly touch a blob of over 15% of their area.

        Such blobs may be fragments of one object behind an occluder, such as a pole.
        """
        mask, areas = np.zeros(len(self.frame_indices), bool), shapely.area(self.polygons)
        for frame_index in range(len(self.times)):
            blobs = self.get_blob_indices(frame_index)
            max_distances, polygons = 0.25 * np.sqrt(areas[blobs, None]), self.polygons[blobs]
            is_near = shapely.dwithin(polygons[:, None], polygons, max_distances)
            mask[blobs] = (is_near & (areas[blobs] > 0.15 * areas[blobs, None])).sum(axis=1) > 1
        return mask

    def interpolate_polygon(self, frame_index: int, track: np.ndarray) -> shapely.Polygon | None:
        """Return a track's polygon in frame `frame_index`, or None if it is unknown.

        `track` has the indices of the track's complete blobs. Within a short gap between two of
        them, the polygon is interpolated, and is accepted if over half of it is foreground.
        """
        index = np.searchsorted(self.frame_indices[track], frame_index)
        if index < len(track) and self.frame_indices[track[index]] == frame_index:
            return self.polygons[track[index]]
        if not 0 < index < len(track) or not self.is_aligned[frame_index]:
            return None
        endpoints = track[index - 1 : index + 1]
        start_time, end_time = self.times[self.frame_indices[endpoints]]
        if end_time - start_time > _MAX_INTERPOLATION_GAP:
            return None
        time = self.times[frame_index]
        weights = np.array([[end_time - time, time - start_time]]) / (end_time - start_time)
        centers, radii = convert_polygons_to_rays(self.polygons[endpoints])
        polygons = shapely.polygons(convert_rays_to_points(weights @ centers, weights @ radii))
        regions = self.regions[self.get_blob_indices(frame_index)]
        foreground_area = compute_polygon_intersections(polygons, regions).sum()
        return polygons[0] if foreground_area > 0.5 * polygons[0].area else None


def find_motion(images: Sequence[np.ndarray], times: np.ndarray, size: Size) -> Motion | None:
    """Return the foreground blobs of a clip, or None if the camera moves.

    Args:
        images: T consecutive (H, W, 3) uint8 RGB frames, which may be downscaled.
        times: (T,) timestamps in seconds.
        size: The width and height of the original frames, to which the polygons are scaled.
    """
    indices = np.unique(np.linspace(0, len(images) - 1, _BACKGROUND_FRAME_COUNT).astype(int))
    background_frames = [images[index] for index in indices]
    background = BackgroundModel(background_frames)
    aligned_fraction = np.mean([background.is_aligned(image) for image in background_frames])
    if aligned_fraction < _MIN_ALIGNED_FRACTION:
        return None
    frame_blobs = [background.extract_blobs(image) for image in images]
    is_aligned = np.array([blobs is not None for blobs in frame_blobs])
    if is_aligned.mean() < _MIN_ALIGNED_FRACTION:
        return None
    aligned_blobs: list[Blobs] = [blobs for blobs in frame_blobs if blobs is not None]
    blob_counts = [len(blobs.regions) for blobs in aligned_blobs]
    frame_indices = np.repeat(np.flatnonzero(is_aligned), blob_counts)
    regions, polygons, is_ghost = map(np.concatenate, zip(*aligned_blobs, strict=True))
    scale = np.divide(size, get_image_size(images[0]))
    regions, polygons = (
        shapely.transform(shapes, lambda points: points * scale)
        for shapes in (make_valid_polygons(regions), polygons)
    )
    return Motion(times, is_aligned, frame_indices, regions, polygons, is_ghost)


def _link_blobs(motion: Motion) -> np.ndarray:
    """Return a track id per blob, matching by IoU with boxes predicted at constant velocity."""
    boxes, times = motion.boxes, motion.times[motion.frame_indices]
    track_ids, velocities = np.arange(len(boxes)), np.zeros((len(boxes), 2))
    active = np.zeros(0, int)  # the index of each active track's latest blob
    for frame_index, time in enumerate(motion.times):
        blobs = motion.get_blob_indices(frame_index)
        active = active[time - times[active] <= _MAX_TRACK_AGE]
        elapsed = (time - times[active])[:, None]
        predicted = boxes[active] + np.tile(velocities[active] * elapsed, 2)
        affinity = compute_box_iou(_expand_boxes(predicted), _expand_boxes(boxes[blobs]))
        area_ratio = compute_box_areas(boxes[blobs]) / compute_box_areas(boxes[active])[:, None]
        affinity *= (affinity > 0.15) & (area_ratio > 0.4) & (area_ratio < 2.5)
        affinity /= 1 + elapsed
        rows, columns = linear_sum_assignment(affinity, maximize=True)
        is_match = affinity[rows, columns] > 0
        rows, columns = rows[is_match], columns[is_match]
        parents, children = active[rows], blobs[columns]
        measured = (
            compute_box_centers(boxes[children]) - compute_box_centers(boxes[parents])
        ) / elapsed[rows]
        is_new = (track_ids[parents] == parents)[:, None]
        velocities[children] = np.where(is_new, measured, (measured + velocities[parents]) / 2)
        track_ids[children] = track_ids[parents]
        active = np.r_[np.delete(active, rows), blobs]
    return track_ids


def _expand_boxes(boxes: np.ndarray) -> np.ndarray:
    margins = 0.25 * compute_box_sizes(boxes)
    return boxes + np.hstack([-margins, margins])
