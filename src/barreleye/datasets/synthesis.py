"""Synthesize fisheye images from labeled perspective images positioned around a camera."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import shapely

from barreleye.camera.camera import Camera
from barreleye.camera.pose import convert_angles_to_rays
from barreleye.geometry.letterbox import resize_image
from barreleye.geometry.polygons import convert_mask_to_polygon, make_valid_polygons
from barreleye.media.images import read_image
from barreleye.structures import Objects, Sample

_MAX_ATTEMPTS = 60  # random placements per output image
_HALF_FOV_RANGE = (22, 42)  # degrees; half the angle that a source image's longer side spans
# Degrees, for a source image's center. It is mostly below the horizon, like objects on the ground.
_ELEVATION_RANGE = (-65, 5)
# An object below either threshold becomes an ignore region.
_MIN_VISIBLE_FRACTION = 0.3
_MIN_AREA = 36  # square pixels


class FisheyeRenderer:
    """Warp perspective images into the view of `camera`: upright, facing it, without overlap."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        pixels = np.indices(camera.size).T + 0.5
        self._rays = camera.unproject(pixels).astype(np.float32)
        self._valid_mask = camera.lens.unproject(pixels)[1] & ~camera.is_masked(pixels)
        self._valid_region = convert_mask_to_polygon(self._valid_mask).simplify(0.75).buffer(0)  # type: ignore[union-attr]
        self._focal_length = camera.lens.pixels_per_radian

    def render_image(
        self, sources: Sequence[Sample], rng: np.random.Generator
    ) -> tuple[np.ndarray, Objects]:
        """Warp as many of `sources` as fit, in order, to random directions drawn from `rng`.

        Returns an (H, W, 3) uint8 RGB image of the camera's size, and its labels in pixels.
        """
        # The background has no labels, so blur it until no object is recognizable.
        background = cv2.resize(
            resize_image(read_image(sources[-1].path), (5, 5)),
            self._camera.size,
            interpolation=cv2.INTER_CUBIC,
        )
        image, occupied = background * self._valid_mask[..., None], np.zeros_like(self._valid_mask)
        warped_labels: list[Objects] = []
        for _ in range(_MAX_ATTEMPTS):
            source = sources[len(warped_labels)]
            ray_from_source, half_fov = self._sample_placement(source, rng)
            # Require the upper part to be visible too; otherwise most heads would be cropped.
            test_points = np.array([[0.5, 0.2, 1], [0.5, 0.5, 1]]) * (*source.size, 1)
            if not self._camera.is_visible(test_points @ ray_from_source.T).all():
                continue
            _, coarse_mask = self._map_to_source(ray_from_source, source, np.s_[::8, ::8])
            if (coarse_mask & occupied[::8, ::8]).any():
                continue
            points, mask = self._map_to_source(ray_from_source, source, np.s_[:, :])
            if (mask & occupied).any():
                continue
            # Downscale the source to its size in the output, to avoid aliasing.
            scale = min(1.0, 2 * half_fov * self._focal_length / max(source.size))
            size = (max(1, round(source.size[0] * scale)), max(1, round(source.size[1] * scale)))
            coordinates = (points * np.divide(size, source.size) - 0.5).astype(np.float32)
            resized = resize_image(read_image(source.path), size)
            image[mask] = cv2.remap(
                resized, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
            )[mask]
            occupied |= mask
            warped_labels.append(self._warp_labels(source.objects, ray_from_source))
            if len(warped_labels) == len(sources):
                break
        return image, Objects.concatenate([sources[0].objects[:0], *warped_labels])

    def _sample_placement(
        self, source: Sample, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """Return a random (3, 3) homography from source pixels to world rays, and its half FOV.

        The half FOV is in radians, along the source's longer side.
        """
        azimuth, elevation = rng.uniform(-np.pi, np.pi), np.radians(rng.uniform(*_ELEVATION_RANGE))
        forward, right = convert_angles_to_rays(
            np.array([azimuth, azimuth + np.pi / 2]), np.array([elevation, 0])
        )
        half_fov = np.radians(rng.uniform(*_HALF_FOV_RANGE))
        unit_axes = np.stack([right, np.cross(forward, right)], axis=1)
        axes = unit_axes * 2 * np.tan(half_fov) / max(source.size)
        return np.c_[axes, forward - axes @ np.divide(source.size, 2)], half_fov

    def _map_to_source(
        self, ray_from_source: np.ndarray, source: Sample, window: tuple[slice, slice]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (h, w, 2) source coordinates for the output `window`, and an (h, w) valid mask."""
        homogeneous = self._rays[window] @ np.linalg.inv(ray_from_source).T.astype(np.float32)
        points = homogeneous[..., :2] / np.maximum(homogeneous[..., 2:], 1e-6)
        in_bounds = (points > 0).all(axis=2) & (points < source.size).all(axis=2)
        return points, (homogeneous[..., 2] > 0) & in_bounds & self._valid_mask[window]

    def _warp_labels(self, objects: Objects, ray_from_source: np.ndarray) -> Objects:
        def warp_points(points: np.ndarray) -> np.ndarray:
            return self._camera.project(np.c_[points, np.ones(len(points))] @ ray_from_source.T)[0]

        # Subdivide the edges, because the lens maps straight lines to curves.
        shapes = shapely.segmentize(make_valid_polygons(objects.get_rounded_shapes()), 8)
        warped = make_valid_polygons(shapely.transform(shapes, warp_points))
        visible = shapely.buffer(shapely.intersection(warped, self._valid_region), 0)
        areas = shapely.area(visible)
        is_truncated = areas < _MIN_VISIBLE_FRACTION * shapely.area(warped)
        ignore = objects.ignore | (areas < _MIN_AREA) | is_truncated
        boxes = shapely.bounds(visible).reshape(-1, 4)
        visible[~objects.has_polygon] = None
        return replace(objects, boxes=boxes, outlines=visible, ignore=ignore)[areas > 1]
