import time

import numpy as np
import pytest
from support import find_bright, make_bright_box_frame, write_video

import barreleye
from barreleye import BarreleyeError, Objects
from barreleye.adaptation.keyframes import Collector, KeyframeBuffer, parse_duration
from barreleye.adaptation.motion_labels import MIN_IGNORE_SCORE, MIN_LABEL_SCORE
from barreleye.adaptation.pseudo_labels import generate_pseudo_labels, rescore_with_next_frame
from barreleye.adaptation.student_data import (
    count_labels,
    merge_class_names,
    remap_classes,
    select_motion_labels,
)
from barreleye.media.sources import list_sources
from barreleye.media.video import Frame
from barreleye.structures import ClassMatcher


def fill_buffer(buffer, lefts, times):
    source = list_sources("0")[0]
    for index, (left, seconds) in enumerate(zip(lefts, times, strict=True)):
        buffer.submit_frame(Frame(source, make_bright_box_frame(left=left), index, seconds))
    return buffer.rank_clips()


@pytest.mark.parametrize("length", [1, 3])
def test_full_buffer_keeps_most_diverse_clips(tmp_path, length):
    lefts = [20] * 30 + [60, 20, 20, 20, 100] + [20] * 30 + [0] + [20] * 5
    clips = fill_buffer(
        KeyframeBuffer(None, tmp_path, 4 * length, length), lefts, np.arange(71) / 5
    )
    assert sorted(lefts[clip[0].number - 1] for clip in clips) == [0, 20, 60, 100]
    assert all(
        np.diff([frame.number for frame in clip]).tolist() == [1] * (length - 1) for clip in clips
    )
    assert sorted(tmp_path.iterdir()) == sorted(frame.path for clip in clips for frame in clip)


def test_timestamp_gap_ends_clip(tmp_path):
    clips = fill_buffer(KeyframeBuffer(None, tmp_path, 20, 10), [20] * 5, [0, 0.2, 0.4, 60, 60.2])
    assert sorted(map(len, clips)) == [2, 3]


def test_next_frame_adjusts_scores_and_adds_ignore_regions():
    def make_detections(**scores):
        boxes = [(100 * ord(key), 0, 100 * ord(key) + 50, 50) for key in scores]
        return Objects(boxes, [0] * len(scores), ["car"], list(scores.values()))

    current = make_detections(a=0.9, b=0.8, c=0.2, d=0.35)
    rescored = rescore_with_next_frame(
        current, make_detections(a=0.9, b=0.8, c=0.8, e=0.7, f=0.2), ClassMatcher()
    )
    assert (rescored.scores >= MIN_LABEL_SCORE).tolist() == [True, True, True, False, False]
    assert rescored.scores[-1] == MIN_IGNORE_SCORE and rescored.boxes[-1, 0] == 100 * ord("e")
    other_scene = make_detections(x=0.9)
    assert rescore_with_next_frame(current, other_scene, ClassMatcher()) is current


def test_student_classes_merge_initial_and_teacher_classes():
    coco = ["person", "car", "bus", "dog"]
    assert merge_class_names(coco, ["vehicle"], ClassMatcher()) == ("person", "dog", "vehicle")
    assert merge_class_names(["vehicle"], ["Car", "cone"], ClassMatcher()) == ("vehicle", "cone")


def test_ignore_region_remains_when_its_class_is_dropped():
    objects = Objects([(0, 0, 9, 9)] * 3, [0, 0, 1], ["person", "car"], ignore=[True, False, False])
    assert remap_classes(objects, ["vehicle"], ClassMatcher()).ignore.tolist() == [True, False]


def test_parse_duration():
    assert [parse_duration(text) for text in ("24h", "1.5 min", "90S")] == [86400, 90, 90]
    with pytest.raises(
        BarreleyeError, match=r"--collect must be .* such as 90s, 30m or 24h, got 24"
    ):
        parse_duration("24")


@pytest.mark.parametrize(
    ("shift", "rate", "reason"),
    [(0, 5, "nothing that it knows moves"), (5, 5, "camera moves"), (0, 1, "too far apart")],
)
def test_label_source_states_why_motion_is_unused(tmp_path, shift, rate, reason):
    image = make_bright_box_frame()
    image[60:, ::8] = image[60:, 1::8] = 160
    frames = [np.roll(image, shift * index, axis=1) for index in range(12)]
    sources = list_sources(write_video(tmp_path / "clip.mp4", frames, rate))
    teacher = barreleye.load(find_bright, view="raw", size=160)
    (collector := Collector(sources, teacher, tmp_path / "images")).read_files()
    samples, label_sources = generate_pseudo_labels(collector.buffers, ClassMatcher(), 600)
    assert reason in label_sources["camera-1"]
    assert count_labels(samples) == {"light": 12} and not select_motion_labels(samples)


def test_zero_time_budget_keeps_one_frame_per_camera(tmp_path):
    video_paths = [
        write_video(tmp_path / f"{name}.mp4", [make_bright_box_frame()] * 12, 5) for name in "ab"
    ]
    teacher = barreleye.load(find_bright, view="raw", size=160)
    (collector := Collector(list_sources(video_paths), teacher, tmp_path / "images")).read_files()
    samples, _ = generate_pseudo_labels(collector.buffers, ClassMatcher(), 0)
    assert [sample.path.parent.name for sample in samples] == ["camera-1", "camera-2"]
    assert sorted(tmp_path.glob("images/*/*")) == [sample.path for sample in samples]


@pytest.mark.parametrize("rate", [5, 1])
def test_the_slow_teacher_runs_on_few_frames_only_if_motion_is_known(tmp_path, rate):
    calls = []

    def find_slowly(image):
        calls.append(time.sleep(0.1))
        return find_bright(image)

    image = make_bright_box_frame()
    image[60:, ::8] = image[60:, 1::8] = 160
    sources = list_sources(write_video(tmp_path / "clip.mp4", [image] * 12, rate))
    fast, slow = (barreleye.load(x, view="raw", size=160) for x in (find_bright, find_slowly))
    (collector := Collector(sources, fast, tmp_path / "images")).read_files()
    samples, _ = generate_pseudo_labels(collector.buffers, ClassMatcher(), 600, slow)
    assert count_labels(samples) == {"light": 12}
    assert len(calls) == 12 if rate == 1 else 0 < len(calls) < 12
