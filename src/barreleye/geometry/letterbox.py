"""Letterboxing: scale an image to a network's input size, and pad it at the right and bottom."""

from collections.abc import Sequence

import cv2
import numpy as np

Size = tuple[int, int]  # width, height

PAD_VALUE = 114
STRIDE = 32


def get_image_size(image: np.ndarray) -> Size:
    """Return the (width, height) of an (H, W, ...) `image`."""
    return image.shape[1], image.shape[0]


def compute_fitted_size(size: Size, max_size: Size) -> Size:
    """Return the largest size within `max_size` that has the aspect ratio of `size`."""
    scale = min(max_size[0] / size[0], max_size[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def compute_padded_size(size: Size) -> Size:
    """Round both dimensions of `size` up to a multiple of `STRIDE`."""
    return -(-size[0] // STRIDE) * STRIDE, -(-size[1] // STRIDE) * STRIDE


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize `image` to `size` (width, height) with antialiasing."""
    # Repeated halving is much faster than INTER_AREA at a non-integer factor, with equal quality.
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        half_size = (image.shape[1] // 2, image.shape[0] // 2)
        image = cv2.resize(image, half_size, interpolation=cv2.INTER_LINEAR)
    return image if get_image_size(image) == size else cv2.resize(image, size)


def pad_image(image: np.ndarray, canvas_size: Size) -> np.ndarray:
    """Pad the right and bottom of `image` with gray, to `canvas_size` (width, height)."""
    right, bottom = canvas_size[0] - image.shape[1], canvas_size[1] - image.shape[0]
    return cv2.copyMakeBorder(
        image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3
    )


def make_padded_batch(images: Sequence[np.ndarray]) -> np.ndarray:
    """Stack equally sized RGB `images` as (B, H, W, 3), padded to a multiple of `STRIDE`."""
    (width, height), canvas_size = (
        get_image_size(images[0]),
        compute_padded_size(get_image_size(images[0])),
    )
    batch = np.empty((len(images), canvas_size[1], canvas_size[0], 3), np.uint8)
    batch[:, height:], batch[:, :, width:] = PAD_VALUE, PAD_VALUE
    np.stack(images, out=batch[:, :height, :width])
    return batch
