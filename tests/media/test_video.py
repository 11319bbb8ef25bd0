from contextlib import suppress
from datetime import UTC, datetime
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from support import (
    find_posts,
    make_bright_box_frame,
    make_camera,
    read_jsonl,
    read_video_frames,
    render_posts,
    write_video,
)

import barreleye
from barreleye import BarreleyeError
from barreleye.media.recording import Recording
from barreleye.media.sources import list_sources
from barreleye.media.video import read_frames, sample_frames, sample_runs
from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.stream import FrameStream
from barreleye.pipeline.timeline_builder import read_video_info

OPTIONS = {
    "libx264": {"preset": "veryfast", "g": "10", "x264-params": "b-adapt=0:scenecut=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:keyint=10:pools=none"},
    "libvpx": {"deadline": "realtime", "g": "10"},
    "mpeg4": {"bf": "2"},
}
PIXEL_FORMATS = {"mjpeg": "yuvj420p"}


def make_noise_frames(count, side=64):
    """Return noise, so that all frames have a similar encoded size."""
    return list(np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8))


def encode_video(
    path, frames, codec="libx264", tenths=None, audio_seconds=0, prepare=None, **options
):
    """`tenths` are the frames' times, in tenths of a second. `audio_seconds` adds audio."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10, options=OPTIONS.get(codec, {}))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = PIXEL_FORMATS.get(codec, "yuv420p")
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        if prepare:
            prepare(stream)
        for image, time in zip(frames, tenths or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(image, "gray16le" if image.ndim == 2 else "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            noise = np.random.default_rng(0).random((1, 8000 * audio_seconds), np.float32)
            samples = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*audio.encode(samples), *audio.encode(None)])
    return path


def read_times(path, fps=None):
    return [frame.time for frame in barreleye.read_video(path, fps)]


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *((suffix, "libx264") for suffix in "mp4 mkv avi ts m2ts flv asf mpg h264".split()),  # noqa: SIM905
        ("mkv", "libx265"),
        ("ts", "libx265"),
        ("avi", "mjpeg"),
        ("avi", "mpeg4"),
        ("ts", "mpeg2video"),
        ("webm", "libvpx"),
    ],
)
def test_an_intact_file_has_even_times_and_a_truncated_or_corrupt_one_raises(
    tmp_path, suffix, codec
):
    layout = {"movflags": "faststart"} if suffix == "mp4" else {}
    path = encode_video(tmp_path / f"a.{suffix}", make_noise_frames(30), codec, **layout)
    assert read_times(path) == pytest.approx(np.arange(30) / 10, abs=0.002)
    intact_data = path.read_bytes()
    start, length = len(intact_data) // 3, len(intact_data) // 4
    fill_patterns = (bytes(length), np.random.default_rng(1).bytes(length))
    if suffix == "h264":  # without a container, noise after a whole frame leaves no trace
        fill_patterns = fill_patterns[:1]
    corrupted_variants = [
        intact_data[:start] + filling + intact_data[start + length :] for filling in fill_patterns
    ]
    for content in (intact_data[: len(intact_data) // 2 + 7], *corrupted_variants):
        path.write_bytes(content)
        frames = []
        with pytest.raises(BarreleyeError, match=rf"a\.{suffix}: damaged"):
            frames.extend(barreleye.read_video(path))
        assert 3 < len(frames) <= 30


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_longer_audio_uneven_times_and_a_long_pause_are_not_corruption(tmp_path, suffix):
    tenths = [0, 1, 2, 5, 6, 9, 10, 11, 6000, 6001, 6003, 6004]
    path = encode_video(
        tmp_path / f"a.{suffix}", make_noise_frames(12), tenths=tenths, audio_seconds=2
    )
    assert read_times(path) == pytest.approx(np.divide(tenths, 10), abs=0.002)
    assert len(read_times(encode_video(path, make_noise_frames(10), audio_seconds=3))) == 10


def test_truncation_is_detected_in_a_file_without_a_duration(tmp_path):
    path = encode_video(tmp_path / "a.mkv", make_noise_frames(20), live="1")
    assert len(read_times(path)) == 20
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(BarreleyeError, match="truncated"):
        read_times(path)


def test_a_file_that_starts_between_keyframes_is_read_from_the_next(tmp_path):
    path = encode_video(tmp_path / "a.ts", make_noise_frames(30))
    path.write_bytes(path.read_bytes()[188 * 40 :])
    assert read_times(path) == pytest.approx(np.arange(20) / 10)


@pytest.mark.parametrize("first_start", [0, 36_000, 720_000])
def test_concatenated_files_whose_clock_restarts_lose_no_frame(tmp_path, first_start):
    parts = [range(first_start, first_start + 12), range(12)]
    joined = b"".join(
        encode_video(tmp_path / "a.ts", make_noise_frames(12), tenths=p).read_bytes() for p in parts
    )
    (path := tmp_path / "joined.ts").write_bytes(joined)
    assert read_times(path) == pytest.approx(np.arange(24) / 10)
    assert len(read_times(path, fps=5)) == 12


def test_timestamps_stored_out_of_order_increase(tmp_path):
    """Copied from AVI, B-frames have decoding timestamps."""
    source, path = encode_video(tmp_path / "a.avi", make_noise_frames(20)), tmp_path / "a.mkv"
    with av.open(str(source)) as avi, av.open(str(path), "w") as mkv:
        stream = mkv.add_stream_from_template(avi.streams.video[0])
        for packet in filter(lambda packet: packet.size, avi.demux()):
            packet.stream, packet.pts = stream, packet.dts
            mkv.mux(packet)
    assert min(np.diff([time for time, _ in read_video_frames(path)])) < 0
    read = read_times(path)
    assert len(read) == 20 and min(np.diff(read)) > 0 and read[-1] < 2.1


def test_a_recording_survives_a_clock_that_jumps(tmp_path):
    recording = Recording(tmp_path / "a.mp4", (64, 64))
    for image, time in zip(make_noise_frames(6), (0, 0.1, 28800, 28800.1, 5, 5.1), strict=True):
        recording.write(image, time)
    recording.close()
    written = [time for time, _ in read_video_frames(tmp_path / "a.mp4")]
    assert written == pytest.approx([0, 0.1, 60.1, 60.2, 60.2, 60.3], abs=0.001)


@pytest.mark.parametrize("fps", [None, 3])
def test_cameras_stay_synchronized_across_files_and_corruption(tmp_path, fps):
    parts = [encode_video(tmp_path / f"{index}.mkv", make_noise_frames(10)) for index in range(4)]
    parts[1].write_bytes(parts[1].read_bytes()[: parts[1].stat().st_size // 2])
    detector = barreleye.load(lambda _: barreleye.Objects(), view="raw", size=64)
    uncut, last = (
        [
            item.timestamp
            for item in FrameStream(detector, list_sources(paths), fps).results()
            if isinstance(item, FrameResult) and item.source == str(paths[-1])
        ]
        for paths in ([encode_video(tmp_path / "whole.mkv", make_noise_frames(40))], parts)
    )
    assert last == pytest.approx(uncut[-len(last) :]) and last[0] == pytest.approx(3)


@pytest.mark.parametrize(("stored", "aspect"), [((320, 640), Fraction(2)), ((640, 480), 0.75)])
def test_pixels_that_are_not_square_give_the_main_streams_distances(tmp_path, stored, aspect):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)

    positions = [(0, 3), (3, 0)]
    squeezed = cv2.resize(
        render_posts(make_camera(90), positions), stored, interpolation=cv2.INTER_AREA
    )
    path = encode_video(tmp_path / "sub.mp4", [squeezed], prepare=set_aspect_ratio)
    (rig := tmp_path / "rig.yaml").write_text(
        "cameras: [{lens: 190, pose: {pitch: 90, position: [0, 0, 3]}}]"
    )
    barreleye.detect(path, out := tmp_path / "out", model=find_posts, rig=rig)
    [line] = read_jsonl(out / "detections.jsonl")
    actual = sorted((o["ground"]["x"], o["ground"]["y"]) for o in line["objects"])
    assert np.abs(np.subtract(actual, positions)).max() < 0.4
    assert (line["width"], line["height"]) == read_video_frames(out / "sub.mp4")[0][1].shape[:2]
    assert line["width"] == line["height"] == 640


def test_a_rotation_tag_is_applied_by_every_reader(tmp_path):
    stored = np.ascontiguousarray(np.rot90(make_bright_box_frame()))
    [source] = list_sources(write_video(tmp_path / "a.mp4", [stored] * 20, rotation=-90))
    for frames in (barreleye.read_video(source), sample_runs(source, 2, 2, 10)):
        assert all(
            np.abs(frame.image - make_bright_box_frame().astype(int)).mean() < 2 for frame in frames
        )


def test_12_bits_in_a_16_bit_video_keep_their_brightness(tmp_path):
    def set_gray16(stream):
        stream.codec_context.pix_fmt = "gray16le"

    levels = [10, 10, 200, 50]
    frames = [np.full((32, 32), level * 16, np.uint16) for level in levels]
    path = encode_video(tmp_path / "a.mkv", frames, "ffv1", prepare=set_gray16)
    assert [frame.image.mean() for frame in barreleye.read_video(path)] == pytest.approx(
        levels, abs=1
    )


def test_10_bit_video_is_read_as_8(tmp_path):
    def set_10_bits(stream):
        stream.codec_context.pix_fmt = "yuv420p10le"

    path = encode_video(
        tmp_path / "a.mkv", [np.full((32, 32, 3), 90, np.uint8)], "ffv1", prepare=set_10_bits
    )
    assert next(barreleye.read_video(path)).image.mean() == pytest.approx(90, abs=2)


@pytest.mark.parametrize("gop_size", ["10", "1000"])
def test_sampled_runs_span_the_whole_video(tmp_path, gop_size, monkeypatch):
    monkeypatch.setitem(OPTIONS, "libx264", {"preset": "ultrafast", "g": gop_size})
    frames = [np.full((16, 16, 3), index // 4, np.uint8) for index in range(700)]
    [source] = list_sources(encode_video(tmp_path / "a.mp4", frames))
    sampled = list(sample_runs(source, runs=4, length=3, fps=5))
    runs = np.reshape([frame.time for frame in sampled], (4, 3))
    assert np.allclose(np.diff(runs), 0.2, atol=0.11)
    assert runs[:, 0] == pytest.approx([0, 23.1, 46.3, 69.4], abs=1)
    assert all(abs(frame.image.mean() - frame.time * 2.5) < 3 for frame in sampled)
    assert len(list(sample_frames(source, 10, 1.0))) == 10


def test_the_start_time_comes_from_the_metadata(tmp_path):
    def set_creation_time(stream):
        stream.container.metadata["creation_time"] = "2024-03-31T01:30:00Z"

    stamped = encode_video(tmp_path / "a.mp4", make_noise_frames(1), prepare=set_creation_time)
    sources = list_sources([stamped, encode_video(tmp_path / "b.mp4", make_noise_frames(1))])
    assert [read_video_info(source).creation_time for source in sources] == [
        datetime(2024, 3, 31, 1, 30, tzinfo=UTC),
        None,
    ]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv"])
def test_random_corruption_raises_only_barreleye_errors_and_times_increase(tmp_path, suffix):
    [source] = list_sources(
        path := encode_video(tmp_path / f"a.{suffix}", make_noise_frames(12, 32))
    )
    intact_data, rng = np.fromfile(path, np.uint8), np.random.default_rng(2)
    for _ in range(30):
        broken, read = intact_data.copy(), []
        broken[rng.integers(0, len(intact_data), 20)] = rng.integers(0, 256, 20)
        broken.tofile(path)
        with suppress(BarreleyeError):
            read.extend(frame.time for frame in read_frames(source))
        assert (np.diff(read) > 0).all()
