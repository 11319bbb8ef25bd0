"""The visual prompt: a learned offset that is added to a band of the input image."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn

from barreleye.nn.validation import check_choice, check_minimum, check_shape

PromptDesign = Literal["frame", "canvas", "fill", "ring"]
PromptInit = Literal["normal", "uniform", "zero"]
Ellipse = tuple[float, float, float, float]  # center x, center y, radius along x, radius along y

_MAX_STRIDE = 32


class VisualPrompt(nn.Module):
    """Add a learned `delta` to a band of each image.

        x' = clip(x + delta, 0, 255)

    Equation 9 of "Fisheye Object Detection with Visual Prompting-Aided Fine-Tuning". An optimizer
    step on `delta` is its equation 8. Apply the prompt after augmentation and before
    normalization, so that it covers the same pixels in training and in inference.

    Args:
        height, width: the image's size in pixels.
        padding: the band's width in pixels.
        design: "frame" is the border of the image. "canvas" is the border of the square canvas
            whose side is max(height, width). "fill" is the rows of that canvas under the image.
            "ring" is the inside edge of `ellipse`.
        init: "normal" is N(0, 1), "uniform" is U(-1, 1), and "zero" is 0.
        ellipse: the lens's image circle for "ring", as center x, center y and the radii along x
            and y. The default is the largest circle in the image.

    Shape:
        (N, 3, H, W) pixels from 0 to 255, to the same. The image is at the top left, and may be
        padded up to the square canvas, rounded up to a multiple of 32. "canvas" and "fill" need
        the whole square canvas. Integer pixels are returned in the dtype of `delta`.

    Example:
        >>> prompt = VisualPrompt(height=483, width=640, padding=30)
        >>> prompt.delta.numel()
        191340
        >>> prompt(torch.full((2, 3, 483, 640), 114.0)).shape
        torch.Size([2, 3, 483, 640])
    """

    indices: Tensor

    def __init__(
        self,
        height: int = 483,
        width: int = 640,
        padding: int = 30,
        design: PromptDesign = "frame",
        init: PromptInit = "normal",
        ellipse: Ellipse | None = None,
    ) -> None:
        super().__init__()
        check_minimum(1, height=height, width=width, padding=padding)
        check_choice("design", design, get_args(PromptDesign))
        if ellipse is not None and design != "ring":
            raise ValueError(f"ellipse is only used by design 'ring', got design {design!r}")
        self.mask_size = (
            (max(height, width),) * 2 if design in ("canvas", "fill") else (height, width)
        )
        self.max_side = _round_up(max(height, width))
        mask = _build_mask(height, width, padding, design, ellipse)
        self.register_buffer("indices", mask.nonzero(), persistent=False)  # (P, 2) row, column
        self.delta = nn.Parameter(torch.zeros(3 * len(self.indices)))  # RGB for each pixel in turn
        self.reset_parameters(init)

    def reset_parameters(self, init: PromptInit = "normal") -> None:
        check_choice("init", init, get_args(PromptInit))
        if init == "normal":
            nn.init.normal_(self.delta)
        elif init == "uniform":
            nn.init.uniform_(self.delta, -1, 1)
        else:
            nn.init.zeros_(self.delta)

    def render(self, size: tuple[int, int] | None = None) -> Tensor:
        """Return `delta` as a (1, 3, H, W) image that is zero outside the band.

        `size` is (H, W). The default is the smallest input size with sides divisible by 32.
        """
        height, width = size or map(_round_up, self.mask_size)
        flat_indices = self.indices[:, 0] * width + self.indices[:, 1]
        pixels = self.delta.new_zeros(height * width, 3)
        pixels = pixels.index_copy(0, flat_indices, self.delta.view(-1, 3))
        return pixels.view(1, height, width, 3).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        check_shape("images", images, "N", 3, "H", "W")
        (min_height, min_width), (height, width) = self.mask_size, images.shape[2:]
        if not (min_height <= height <= self.max_side and min_width <= width <= self.max_side):
            raise ValueError(
                f"images must have shape (N, 3, {min_height}, {min_width}), or be padded up to "
                f"(N, 3, {self.max_side}, {self.max_side}), got {tuple(images.shape)}"
            )
        prompted = (images + self.render((height, width))).clamp(0, 255)
        return prompted.to(images.dtype) if images.is_floating_point() else prompted


def _round_up(side: int) -> int:
    return -(-side // _MAX_STRIDE) * _MAX_STRIDE


def _build_mask(
    height: int, width: int, padding: int, design: PromptDesign, ellipse: Ellipse | None
) -> Tensor:
    """Return the bool mask of the prompted pixels on the square canvas."""
    side = max(height, width)
    x = torch.arange(side, dtype=torch.float64) + 0.5
    y = x[:, None]
    if design == "fill":
        if padding > side - height:
            raise ValueError(
                f"padding must be at most the {side - height} unused rows under a "
                f"{width}x{height} image on its square canvas, got {padding}"
            )
        return (y > height) & (y < height + padding) & (x < width)
    if design == "canvas":
        width = height = side
    if 2 * padding > min(width, height):
        raise ValueError(f"padding must be at most half of {width}x{height} pixels, got {padding}")
    edge_distance = torch.minimum(torch.minimum(x, width - x), torch.minimum(y, height - y))
    if design != "ring":
        return (edge_distance > 0) & (edge_distance < padding)
    radius = min(width, height) / 2
    center_x, center_y, radius_x, radius_y = ellipse or (width / 2, height / 2, radius, radius)
    outer, inner = (
        torch.hypot(
            (x - center_x) / max(radius_x - inset, 1e-6),
            (y - center_y) / max(radius_y - inset, 1e-6),
        )
        for inset in (0, padding)
    )
    mask = (outer <= 1) & (inner > 1) & (edge_distance > 0)
    if not mask.any():
        raise ValueError(f"the image circle {ellipse} lies outside the {width}x{height} image")
    return mask
