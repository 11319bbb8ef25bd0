"""Reading images of any format as upright (H, W, 3) uint8 RGB arrays, and writing them."""

import base64
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from barreleye import limits
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.files import PathLike, write_file
from barreleye.geometry.letterbox import Size

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pnm", ".avif", ".heic", ".heif", ".hif"}
)
# Pillow would also open formats, such as EPS, that it passes to external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "AVIF", "HEIF", "GIF", "JPEG2000")
_SERIES_SAMPLES = 32  # images of a numbered series from which the bit depth is estimated
_SERIAL_NUMBER = re.compile(r"\d+(?!\d|.?bit)")

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

ImageLike = np.ndarray | Image.Image | PathLike


def require_pixel_limit(size: Size, origin: object) -> None:
    """Raise if `size`, (width, height), has too many pixels. `origin` names the image."""
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        raise _make_size_error(origin)


def _make_size_error(origin: object) -> BarreleyeError:
    return BarreleyeError(f"{origin}: past the limit of {limits.IMAGE_PIXELS // 10**6} megapixels")


@contextmanager
def _open_image(file: Path | io.BytesIO, path: object) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=_FORMATS)
        with image:
            require_pixel_limit(image.size, path)
            yield image
    except Image.DecompressionBombError:
        raise _make_size_error(path) from None
    except FileNotFoundError:
        raise BarreleyeError(f"{path}: no such file") from None
    except UnidentifiedImageError:
        raise BarreleyeError(f"{path}: not an image in a known format, or corrupt") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise BarreleyeError(f"{path}: cannot be read: {summarize_error(error)}") from None


def is_image(path: Path) -> bool:
    """Return whether the file has an image header, regardless of its name."""
    try:
        with _open_image(path, path) as image:
            return image.format != "TIFF"  # a camera raw file is a TIFF with only a thumbnail
    except BarreleyeError:
        return False


def read_image_size(path: Path) -> Size:
    """Return the (width, height) after EXIF rotation, reading only the header."""
    with _open_image(path, path) as image:
        # The PNG plugin's getexif decodes the whole image. TIFF reports the rotated size already.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        is_transposed = orientation in (5, 6, 7, 8) and image.format != "TIFF"
        return (image.height, image.width) if is_transposed else image.size


def read_image(image: ImageLike) -> np.ndarray:
    """Return `image` as an (H, W, 3) uint8 RGB array, with its EXIF orientation applied.

    `image` is a path, a Pillow image, or a gray, RGB or RGBA array of 8 or 16 bits.

    >>> barreleye.read_image("frame.heic").shape
    (3024, 4032, 3)
    """
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if isinstance(image, Image.Image):
        return _from_pillow(image)
    with _open_image(Path(image), image) as opened_image:
        return _from_pillow(opened_image)


def decode_image(text: str, origin: object) -> np.ndarray:
    """Like `read_image`, for the base64 `text` in a label file. `origin` names it in errors."""
    with _open_image(io.BytesIO(base64.b64decode(text)), origin) as image:
        return _from_pillow(image)


def _from_pillow(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise BarreleyeError(
            "expected an 8- or 16-bit image, got floating point, whose range is unknown"
        )
    if (pixels := _read_16_bit_pixels(image)) is not None:
        path = getattr(image, "filename", None)
        depth = max(
            estimate_bit_depth(pixels),
            _estimate_series_depth(Path(path), image.size) if path else 8,
        )
        return _from_array(to_8_bits(pixels, depth))
    image = ImageOps.exif_transpose(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _read_16_bit_pixels(image: Image.Image) -> np.ndarray | None:
    """Return upright (H, W) or (H, W, 3) uint16 pixels, or None for an 8-bit image."""
    if image.mode.startswith("I"):
        return np.asarray(ImageOps.exif_transpose(image)).clip(0, 65535).astype(np.uint16)
    # Pillow keeps only the high byte of 16-bit color, which makes 12-bit data nearly black.
    decoders = str([tile[3] for tile in getattr(image, "tile", ())])
    if not re.search(r"(RGB[AX]?|LA);16|'RGB', 65535", decoders):
        return None
    image.fp.seek(0)  # type: ignore[attr-defined]
    data = np.frombuffer(image.fp.read(), np.uint8)  # type: ignore[attr-defined]
    if (pixels := cv2.imdecode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)) is None:
        raise OSError("the image is corrupt")
    return pixels[..., ::-1]


def estimate_bit_depth(pixels: np.ndarray) -> int:
    """Return the bits that uint16 `pixels` use: 8, 10, 12, 14 or 16.

    The brightest 0.5%, such as lamps and hot pixels, are ignored.
    """
    sample = pixels[::2, ::2]
    if sample.any() and not (sample % 257).any():  # 8 bits, scaled to the full range
        return 16
    high_value = int(np.percentile(sample, 99.5, method="lower"))
    return max(8, 2 * ((high_value.bit_length() + 1) // 2))


def to_8_bits(pixels: np.ndarray, depth: int) -> np.ndarray:
    """Scale uint16 `pixels` that use `depth` bits to uint8, clipping larger values."""
    return np.minimum(pixels >> (depth - 8), 255).astype(np.uint8)


def _estimate_series_depth(path: Path, size: Size) -> int:
    """Return the bit depth of the numbered series of `path`, so that a dark image stays dark."""
    with suppress(OSError):
        directory = path.absolute().parent
        series = _list_numbered_series(directory, directory.stat().st_mtime_ns)
        if len(paths := series.get(_SERIAL_NUMBER.sub("/", path.name), ())) > 1:
            return _estimate_max_depth(paths, tuple(sorted(size)))
    return 8


@lru_cache(8)
def _list_numbered_series(directory: Path, _modification_time: int) -> dict[str, tuple[Path, ...]]:
    """Return a sample of each group of files whose names differ only in their numbers.

    `_modification_time` invalidates the cache.
    """
    series = defaultdict(list)
    for path in sorted(directory.iterdir()):
        series[_SERIAL_NUMBER.sub("/", path.name)].append(path)
    return {
        name: tuple(paths[:: 1 + (len(paths) - 1) // _SERIES_SAMPLES])
        for name, paths in series.items()
    }


@lru_cache(256)
def _estimate_max_depth(paths: tuple[Path, ...], sides: tuple[int, ...]) -> int:
    depth = 8
    for path in paths:
        with suppress(BarreleyeError), _open_image(path, path) as image:
            is_same_size = tuple(sorted(image.size)) == sides
            if is_same_size and (pixels := _read_16_bit_pixels(image)) is not None:
                depth = max(depth, estimate_bit_depth(pixels))
        if depth == 16:
            break
    return depth


def _from_array(pixels: np.ndarray) -> np.ndarray:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    is_supported = pixels.dtype in (np.uint8, np.uint16) and pixels.ndim == 3 and pixels.size
    if not is_supported or pixels.shape[2] not in (1, 3, 4):
        raise BarreleyeError(
            "image must be a uint8 or uint16 array of shape (H, W) or (H, W, 1, 3 or 4), "
            f"got {pixels.dtype} of shape {pixels.shape}"
        )
    require_pixel_limit((pixels.shape[1], pixels.shape[0]), "the image")
    if pixels.dtype == np.uint16:
        pixels = to_8_bits(pixels, estimate_bit_depth(pixels[..., :3]))
    rgb = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
    return np.ascontiguousarray(rgb)


def write_image(path: Path, image: np.ndarray) -> None:
    """Write an (H, W, 3) uint8 RGB `image` atomically: as PNG for `.png`, otherwise as JPEG."""
    encoded = io.BytesIO()
    image_format = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    Image.fromarray(image).save(encoded, image_format, quality=90)
    write_file(path, encoded.getvalue())
