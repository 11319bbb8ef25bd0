"""Appearance descriptors of image regions. Their dot product is a normalized cross-correlation.

A region is a parallelogram: a (3, 2) array of one corner and two edge vectors, in pixels.

Backbone features match an example in its own region no better than pixels do. Neither they nor
color statistics reliably match an object elsewhere in the frame, so an example is local.
"""

import cv2
import numpy as np

_CELL_COUNT = 12  # along each side of a region
_SAMPLE_COUNT = 3 * _CELL_COUNT  # each cell averages 3x3 samples, which limits aliasing
_BOX_MARGIN = 0.06  # of each side; a plain object differs from the ground only at its boundary
_BATCH_SIZE = 512  # `cv2.remap` accepts fewer than 32768 rows
# A constant component, in gray levels per cell, so that two flat regions match despite their noise.
_NOISE_LEVEL = 1.5
DESCRIPTOR_LENGTH = 3 * _CELL_COUNT**2 + 1
# Offsets of a template as fractions of its edges, which tolerate camera shake.
_SHIFTS = 0.06 * (np.indices((3, 3)).reshape(2, -1).T - 1)
SHIFT_COUNT = len(_SHIFTS)

_CENTER_CELLS = np.pad(np.ones((_CELL_COUNT - 4,) * 2, bool), 2)
_CENTER_MASK = np.append(np.tile(_CENTER_CELLS.ravel(), 3), True)  # of a descriptor
_STEPS = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
_GRID = np.stack([np.ones((_SAMPLE_COUNT,) * 2), *np.meshgrid(_STEPS, _STEPS)], -1).reshape(-1, 3)
_BLUR = cv2.GaussianBlur(np.eye(_CELL_COUNT), (21, 1), _CELL_COUNT / 5)
# Removes the low frequencies, which shadows change and which an object shares with its background.
_HIGH_PASS = (np.eye(_CELL_COUNT**2) - np.kron(_BLUR, _BLUR)).astype(np.float32)


def convert_boxes_to_regions(boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 3, 2) regions of (N, 4) `boxes`, with a margin."""
    sizes = boxes[:, None, 2:] - boxes[:, None, :2]
    edges = (1 + 2 * _BOX_MARGIN) * sizes * np.eye(2)
    return np.concatenate([boxes[:, None, :2] - _BOX_MARGIN * sizes, edges], axis=1)


def shift_region(region: np.ndarray) -> np.ndarray:
    """Return (SHIFT_COUNT, 3, 2) slightly displaced copies of a (3, 2) `region`."""
    regions = np.repeat(region[None], SHIFT_COUNT, axis=0)
    regions[:, 0] += _SHIFTS @ region[1:]
    return regions


def compute_descriptors(image: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the (N, DESCRIPTOR_LENGTH) unit descriptors of (N, 3, 2) `regions` of an RGB image.

    They are invariant to the image's brightness and, above the noise level, to its contrast.
    """
    descriptors = np.empty((len(regions), DESCRIPTOR_LENGTH), np.float32)
    descriptors[:, -1] = _NOISE_LEVEL * np.sqrt(DESCRIPTOR_LENGTH - 1)
    for start in range(0, len(regions), _BATCH_SIZE):
        batch = regions[start : start + _BATCH_SIZE].astype(np.float32)
        batch[:, 0] -= 0.5  # OpenCV's pixel centers are at integer coordinates
        x, y = (batch.transpose(2, 0, 1) @ _GRID.T.astype(np.float32)).reshape(2, -1, _SAMPLE_COUNT)
        samples = cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        size = _CELL_COUNT, _CELL_COUNT * len(batch)
        cells = cv2.resize(samples, size, interpolation=cv2.INTER_AREA).reshape(len(batch), -1, 3)
        channels = cells.transpose(0, 2, 1).astype(np.float32, "C").reshape(-1, _CELL_COUNT**2)
        descriptors[start : start + len(batch), :-1] = (channels @ _HIGH_PASS).reshape(
            len(batch), -1
        )
    return descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True)


def compute_similarities(templates: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
    """Return the (N,) best correlation of each descriptor with the shifts of its own template.

    `templates` is (N, SHIFT_COUNT, DESCRIPTOR_LENGTH), and `descriptors` (N, DESCRIPTOR_LENGTH).
    """
    return np.matvec(templates, descriptors).max(axis=1)


def compute_strict_similarities(templates: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
    """Like `compute_similarities`, but no higher than the correlation of the regions' centers.

    Strong edges around a region can otherwise outweigh a new object in it.
    """
    correlations = np.matvec(templates, descriptors)
    best = templates[np.arange(len(templates)), correlations.argmax(axis=1)][:, _CENTER_MASK]
    centers = descriptors[:, _CENTER_MASK]
    norms = np.linalg.norm(best, axis=1) * np.linalg.norm(centers, axis=1)
    return np.minimum(correlations.max(axis=1), np.vecdot(best, centers) / norms)
