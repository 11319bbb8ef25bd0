"""Detection of lost frames in a recording. Most FFmpeg demuxers skip corrupt data silently."""

import math
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer

from barreleye.media.containers import describe_av_error
from barreleye.urls import is_url

_MAX_MISSING_FRAMES = 2.5  # by which an intact file may end before its declared duration
# A container's maximum overhead between two packets, in addition to 10% of the packet size.
_MAX_OVERHEAD_BYTES = {"matroska": 128, "flv": 512, "nut": 512, "asf": 4096}
_MAX_POSITION_LAG = 16  # packets by which a demuxer's position may lag behind a jump in time
_TS_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # packet size, and bytes before the sync byte
_TS_SYNC = b"G"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ZEROS = bytes(1024)  # H.264 and HEVC contain three zero bytes in a row only as padding
_JPEG_END = b"\xff\xd9"


class CorruptionCheck:
    """Inspects a file's packets and frames, and keeps the first error in `error_message`.

    A start between keyframes, a pause in recording and concatenated files are not errors.
    """

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self._container, self._stream = container, stream
        self._format = container.format.name.partition(",")[0]
        self._period = 1 / float(stream.guessed_rate or 25)
        self.error_message: str | None = None
        self._packet_count = self._frame_count = 0
        self._has_keyframe = False
        self._end_time = 0.0  # of the last packet of any stream, in seconds
        self._video_time = math.inf  # of the last video packet
        self._position: int | None = None  # byte offset of the last packet's end
        self._skipped_bytes = 0  # outside any packet, since the last video packet
        self._last_jump_index = -math.inf  # of the video packet after the last timestamp gap
        self._corrupt_packet_index: int | None = None  # flagged by the demuxer
        self._last_data = b""
        codec = stream.codec_context
        codec.flags |= av.codec.context.Flags.output_corrupt  # flag corrupt frames; do not drop
        if codec.name in ("h264", "mpeg2video"):
            codec.thread_count = 1  # with more threads they neither conceal nor flag errors

    def iter_video_packets(self) -> Iterator[av.Packet | None]:
        """Yield the video packets from the current position, then None to flush the decoder."""
        try:
            for packet in filter(lambda packet: packet.size, self._container.demux()):
                self._track_position(packet)
                if packet.stream_index == self._stream.index:
                    self._packet_count += 1
                    self._has_keyframe |= packet.is_keyframe
                    self._check_continuity(packet)
                    self._check_content(packet)
                    yield packet
        except av.error.MemoryError:
            raise
        except av.FFmpegError as error:
            self._record_error(describe_av_error(error))
        yield None

    def record_decode_error(self) -> None:
        """Record that a packet failed to decode, which is normal before the first keyframe."""
        if self._has_keyframe:
            self._record_error("a frame cannot be decoded")

    def accept_frame(self, frame: av.VideoFrame) -> bool:
        """Return whether to use `frame`. Frames before the first keyframe are gray artifacts."""
        if frame.is_corrupt and not (self._frame_count or frame.key_frame):
            return False
        if frame.is_corrupt:
            self._record_error("a frame is incomplete")
        self._frame_count += 1
        return True

    def get_final_error(self) -> str | None:
        """Return the error message for a file that was read to its end, or None if it is intact."""
        if self._corrupt_packet_index is not None or self._is_incomplete():
            self._record_error("the file is truncated, or data is missing")
        return self.error_message

    def _record_error(self, message: str) -> None:
        self.error_message = self.error_message or f"{message} (after {self._frame_count} frames)"

    def _track_position(self, packet: av.Packet) -> None:
        timestamp = (packet.dts if packet.pts is None else packet.pts) or 0
        self._end_time = max(
            self._end_time, (timestamp + (packet.duration or 0)) * float(packet.time_base or 0)
        )
        start = self._position if packet.pos is None else packet.pos
        if start is not None:
            self._skipped_bytes += start - (self._position or start)
            self._position = start + packet.size

    def _check_continuity(self, packet: av.Packet) -> None:
        """Detect lost data: a gap in both time and bytes. Pauses and padding have only one."""
        uses_pts = self._format == "matroska" or packet.dts is None  # pts may be out of order
        time = ((packet.pts if uses_pts else packet.dts) or 0) * float(packet.time_base or 0)
        overhead = _MAX_OVERHEAD_BYTES.get(self._format, math.inf) + len(self._last_data) / 10
        if time - self._video_time > 1.5 * self._period:
            self._last_jump_index = self._packet_count
        if (
            self._skipped_bytes > overhead
            and self._packet_count - self._last_jump_index <= _MAX_POSITION_LAG
        ):
            self._record_error("data is missing")
        self._video_time, self._skipped_bytes = time, 0

    def _check_content(self, packet: av.Packet) -> None:
        self._last_data = bytes(packet)
        codec = self._stream.codec_context.name
        if codec in ("h264", "hevc") and _ZEROS in self._last_data.rstrip(b"\0"):
            self._record_error("data is overwritten with zeros")
        if packet.is_corrupt and self._corrupt_packet_index is None:
            self._corrupt_packet_index = self._packet_count
        if self._corrupt_packet_index is None:
            return
        # In concatenated TS files, a packet just before the second file's keyframe is flagged.
        if self._format != "mpegts" or self._packet_count > self._corrupt_packet_index + 2:
            self._record_error("a frame is incomplete")
        elif packet.is_keyframe and self._packet_count > self._corrupt_packet_index:
            self._corrupt_packet_index = None

    def _is_incomplete(self) -> bool:
        container, stream = self._container, self._stream
        match self._format:
            case "mov":
                return self._packet_count < sum(entry.size > 0 for entry in stream.index_entries)
            case "mxf":
                return self._packet_count < (stream.duration or 0) - _MAX_MISSING_FRAMES
            case "avi":  # its frame count includes empty frames that repeat the previous one
                return (
                    self._video_time / float(stream.time_base or 1)
                    < stream.frames - _MAX_MISSING_FRAMES
                )
            case "mpegts":
                return not (is_url(container.name) or _is_complete_ts(Path(container.name)))
            case "asf" if not is_url(container.name) and _is_truncated_asf(Path(container.name)):
                return True
            case "mjpeg" | "jpeg_pipe":
                return _JPEG_END not in self._last_data
        # In the other formats, a video stream has a duration only if FFmpeg estimated it.
        if container.duration and (self._format == "asf" or not stream.duration):
            return (
                self._end_time
                < container.duration / av.time_base - _MAX_MISSING_FRAMES * self._period
            )
        # A killed recorder writes no duration, and leaves a partial frame at the end.
        unread_bytes = (container.size or 0) - (self._position or math.inf)
        return (
            self._format in ("matroska", "flv") and unread_bytes > _MAX_OVERHEAD_BYTES[self._format]
        )


def _is_complete_ts(path: Path) -> bool:
    """Return whether every transport stream packet has a sync byte, and the last is complete."""
    with path.open("rb") as file:
        head = file.read(4096)
        for size, prefix_size in _TS_LAYOUTS:
            for sync_offset in (
                offset for offset in range(size) if not head[offset::size].strip(_TS_SYNC)
            ):
                file.seek(sync_offset)
                while chunk := file.read(size * 4096):
                    if chunk[::size].strip(_TS_SYNC):
                        break
                else:
                    return (file.tell() - sync_offset + prefix_size) % size == 0
    return False


def _is_truncated_asf(path: Path) -> bool:
    """Return whether the file is smaller than its header declares. FFmpeg then has no duration."""
    with path.open("rb") as file:
        properties = file.read(2**16).partition(_ASF_FILE_PROPERTIES)[2]
    return path.stat().st_size < int.from_bytes(properties[24:32], "little")
