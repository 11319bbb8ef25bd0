"""Opening files and streams with FFmpeg, and converting their frames to RGB."""

import threading
from pathlib import Path

import av
import av.logging
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from barreleye.media.hls import HlsDownloader
from barreleye.media.images import estimate_bit_depth, require_pixel_limit, to_8_bits
from barreleye.media.tls import TlsOptions
from barreleye.threads import get_cpu_count
from barreleye.urls import Url

TIMEOUT = 10.0  # seconds without data after which a connection is lost
_MAX_THREADS = 16  # FFmpeg's maximum
_PIXEL_ASPECT_RANGE = (1 / 4, 4)  # a tag outside this range is ignored as invalid
_BARE_FORMATS = ("h264", "hevc", "m4v", "mjpeg", "mpjpeg", "image2")
_16_BIT_FORMATS = ("gray16", "rgb48", "rgba64", "gbrp16", "bgr48")


def open_container(
    location: str,
    options: dict[str, str] | None = None,
    driver: str | None = None,
    tls: TlsOptions | None = None,
) -> InputContainer:
    """Open `location`: a path, a `Url`, or a device if `driver` names an FFmpeg input format.

    `options` go to FFmpeg, and `tls` applies to a `Url`. Format errors with `describe_av_error`.
    """
    downloader = None
    if isinstance(location, Url) and (location.scheme, location.suffix) == ("https", ".m3u8"):
        downloader = HlsDownloader(location, tls or TlsOptions(), TIMEOUT)
        # A persistent connection would have to be FFmpeg's own.
        options = (options or {}) | {"http_persistent": "0", "http_multiple": "0"}
        location = location.reveal(user_info=False)
    elif isinstance(location, Url):
        # Also for a URL without TLS, which may redirect to one with it.
        options = (options or {}) | (tls or TlsOptions()).to_ffmpeg_options()
        location = location.reveal()
    elif driver is None:
        location = str(Path(location).absolute())  # FFmpeg parses "12:30.mp4" as a protocol
    with av.logging.Capture():  # FFmpeg's log, if enabled, contains the full URL
        return av.open(location, "r", driver, options, timeout=TIMEOUT, io_open=downloader)


def has_timestamps(container: InputContainer) -> bool:
    """Return whether the format stores timestamps. For a bare stream, FFmpeg makes them up."""
    name = container.format.name
    return name not in _BARE_FORMATS and not name.endswith("_pipe")


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the decodable video streams, except for cover art and thumbnails."""
    if container.format.name == "tty":  # this demuxer would render a text file as video
        return []
    previews = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
    return [
        stream
        for stream in container.streams.video
        if stream.codec_context and not stream.disposition & previews
    ]


def find_video_stream(container: InputContainer, index: int = 0) -> av.VideoStream | None:
    """Return the video stream at `index` of `list_video_streams`, ready to decode, or None."""
    if index >= len(streams := list_video_streams(container)):
        return None
    streams[index].codec_context.thread_count = min(get_cpu_count(), _MAX_THREADS)
    return streams[index]


def describe_av_error(error: Exception) -> str:
    """Return FFmpeg's reason for `error`. Its full message contains the URL and password."""
    if isinstance(error, av.ExitError):
        return f"timed out after {TIMEOUT:g} seconds"
    return str(getattr(error, "strerror", None) or type(error).__name__)


class RgbConverter:
    """Converts one video's frames to upright (H, W, 3) uint8 RGB with square pixels.

    `pixel_aspect` is a stored pixel's width over its height. The compressed dimension is upscaled,
    so no detail is lost. `bit_depth` is the number of bits that a 16-bit video uses. It never
    decreases, so a dark frame is not brightened. `origin` names the video in error messages.
    """

    def __init__(self, stream: av.VideoStream, origin: str) -> None:
        aspect = float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
        is_plausible = (
            _PIXEL_ASPECT_RANGE[0] <= aspect <= _PIXEL_ASPECT_RANGE[1] and abs(aspect - 1) > 0.005
        )
        self.pixel_aspect, self.bit_depth, self._origin = aspect if is_plausible else 1.0, 8, origin
        self._reformatter, self._lock = VideoReformatter(), threading.Lock()

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        width = round(frame.width * max(1, self.pixel_aspect))
        height = round(frame.height / min(1, self.pixel_aspect))
        require_pixel_limit((width, height), self._origin)
        pixel_format = "rgb48le" if has_16_bits(frame.format) else "rgb24"
        interpolation = "BILINEAR" if self.pixel_aspect == 1 else "LANCZOS"
        with self._lock:
            rgb = self._reformatter.reformat(
                frame, width, height, pixel_format, interpolation=interpolation, threads=1
            )
        pixels = rgb.to_ndarray()
        if pixels.dtype == np.uint16:
            self.bit_depth = max(self.bit_depth, estimate_bit_depth(pixels))
            pixels = to_8_bits(pixels, self.bit_depth)
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def has_16_bits(pixel_format: av.VideoFormat | None) -> bool:
    """Return whether the format may hold unscaled 10- or 12-bit data. Others declare a depth."""
    return pixel_format is not None and pixel_format.name.startswith(_16_BIT_FORMATS)
