"""Motion labels on a synthetic overhead road, with a teacher that misses the image center."""

import cv2
import numpy as np
import pytest

from barreleye import Objects
from barreleye.adaptation.blob_tracks import find_motion
from barreleye.adaptation.ensemble import combine_detections
from barreleye.adaptation.motion_labels import FROM_MOTION, label_clip
from barreleye.geometry.boxes import compute_box_centers, compute_box_intersections, compute_box_iou

SIZE, FRAME_COUNT = (320, 160), 40
TIMES = np.arange(FRAME_COUNT) / 5
NAMES = ("car", "truck", "person")
MISSED_FRAMES = range(12, 26)  # The teacher misses the car of `get_car_box` in these frames.


def make_box(x, y):
    return np.array([x, y, x + 40, y + 20])


def get_car_box(index, y=70):
    return make_box(4 + 7 * index, y)


def render_background():
    noise = np.random.default_rng(0).uniform(0, 1, (8, 16, 3))
    image = (130 + 30 * cv2.resize(noise, SIZE)).astype(np.uint8)
    for x in range(0, 320, 16):
        image[10:40, x : x + 7] = image[125:150, x + 4 : x + 9] = (230, 220, 90)
    return image


def render_frame(boxes, shadow=(0, 0)):
    image = render_background()
    for x0, y0, x1, y1 in boxes:
        shadow_region = np.s_[y0 + shadow[1] : y1 + shadow[1], x0 + shadow[0] : x1 + shadow[0]]
        image[shadow_region] = image[shadow_region] * (0.45, 0.48, 0.55)
        image[y0:y1, x0:x1] = (190, 40, 40)
        image[y0 + 3 : y1 - 3, x0 + 24 : x0 + 28] = 20
    return image


def simulate_teacher(boxes, class_id=0, score=0.8):
    boxes = [box for box in boxes if not 100 < compute_box_centers(box)[0] < 205]
    return Objects(boxes, [class_id] * len(boxes), NAMES, [score] * len(boxes))


def compute_labels(images, detections):
    motion = find_motion(images, TIMES, SIZE)
    aligned_detections = {index: detections[index] for index in np.flatnonzero(motion.is_aligned)}
    return label_clip(motion, aligned_detections, np.array([0, 0, 1]), SIZE)[0]


def label_traffic(traffic, transform=lambda image, index: image, class_id=0, **render_options):
    images = [
        transform(render_frame(boxes, **render_options), index)
        for index, boxes in enumerate(traffic)
    ]
    return compute_labels(images, [simulate_teacher(boxes, class_id) for boxes in traffic])


def drop_ignored(objects):
    return objects[~objects.ignore]


def assert_no_false_label(labels, traffic):
    for index, objects in labels.items():
        iou = compute_box_iou(drop_ignored(objects).boxes, np.reshape(traffic[index], (-1, 4)))
        assert (iou.max(axis=1, initial=0) > 0.6).all(), index


def is_labeled_or_ignored(objects, box):
    """Return whether labels and ignore regions cover over 70% of the 40x20 pixel `box`."""
    return compute_box_intersections(box[None], objects.boxes).sum() > 0.7 * 800


@pytest.mark.parametrize("shadow", [(0, 0), (10, 14)])
def test_track_propagates_class_to_missed_frames_and_excludes_shadow(shadow):
    labels = label_traffic(
        [[get_car_box(index)] for index in range(FRAME_COUNT)], class_id=1, shadow=shadow
    )
    for index in MISSED_FRAMES:
        objects = drop_ignored(labels[index])
        assert objects.labels == ["truck"] and objects.data[FROM_MOTION].all()
        assert compute_box_iou(objects.boxes, get_car_box(index)[None]) > 0.8
    assert not labels[2].data[FROM_MOTION].any()


def test_blob_without_detections_is_ignored():
    images = [render_frame([get_car_box(index)]) for index in range(FRAME_COUNT)]
    labels = compute_labels(images, [Objects(names=NAMES)] * FRAME_COUNT)
    assert all(
        labels[index].ignore.all() and is_labeled_or_ignored(labels[index], get_car_box(index))
        for index in labels
    )


def test_touching_objects_are_not_merged_into_one_label():
    lanes = [92 if index in MISSED_FRAMES else 104 for index in range(FRAME_COUNT)]
    traffic = [
        [get_car_box(index, 72), get_car_box(index, lane)] for index, lane in enumerate(lanes)
    ]
    labels = label_traffic(traffic)
    assert_no_false_label(labels, traffic)
    assert all(
        is_labeled_or_ignored(labels[index], box)
        for index in MISSED_FRAMES
        for box in traffic[index]
    )


def test_partly_occluded_car_is_not_split():
    def draw_pole(image, index):
        image[:, 150:158] = 250
        return image

    traffic = [[get_car_box(index)] for index in range(FRAME_COUNT)]
    labels = label_traffic(traffic, draw_pole)
    assert_no_false_label(labels, traffic)
    assert all(is_labeled_or_ignored(labels[index], get_car_box(index)) for index in MISSED_FRAMES)


@pytest.mark.parametrize("departs", [False, True])
def test_stopped_car_is_not_background_and_has_no_ghost_label(departs):
    traffic = [[make_box(min(4 + 9 * index, 130), 70)] for index in range(FRAME_COUNT)]
    if departs:
        traffic.reverse()
    labels = label_traffic(traffic)
    assert_no_false_label(labels, traffic)
    assert all(
        is_labeled_or_ignored(labels[index], boxes[0]) for index, boxes in enumerate(traffic)
    )


def test_parked_car_is_labeled_despite_misses_and_road_marking_is_not():
    parked, stripe = make_box(20, 100), np.array([50, 78, 56, 82])
    images = [render_frame([get_car_box(index), parked]) for index in range(FRAME_COUNT)]
    # The teacher misses the parked car in every other frame.
    detections = [
        simulate_teacher(
            [get_car_box(index), stripe, parked] if index % 2 else [get_car_box(index), stripe]
        )
        for index in range(FRAME_COUNT)
    ]
    labels = compute_labels(images, detections)
    assert all(
        compute_box_iou(drop_ignored(labels[index]).boxes, parked[None]).max() > 0.9
        for index in labels
    )
    assert_no_false_label(
        {index: labels[index] for index in MISSED_FRAMES},
        [[get_car_box(index), parked] for index in labels],
    )


def simulate_dusk(image, index):
    return (image * np.array([1, 0.95, 0.85]) * (0.5 if index > 17 else 1)).astype(np.uint8)


def simulate_jitter(image, index):
    return np.roll(image, index % 2, axis=1)


@pytest.mark.parametrize("transform", [simulate_dusk, simulate_jitter])
def test_labels_are_robust_to_lighting_change_and_jitter(transform):
    traffic = [[get_car_box(index)] for index in range(FRAME_COUNT)]
    labels = label_traffic(traffic, transform)
    assert_no_false_label(labels, traffic)
    assert [len(labels[index]) for index in MISSED_FRAMES] == [1] * len(MISSED_FRAMES)
    assert not any(labels[index].ignore.any() for index in MISSED_FRAMES)


def simulate_infrared(image, index):
    return image if index < 28 else (255 - image[..., :1] // 2 - image[..., 1:2] // 2).repeat(3, 2)


def simulate_camera_shift(image, index):
    return image if index < 28 else np.roll(image, (9, 6), axis=(0, 1))


@pytest.mark.parametrize("transform", [simulate_infrared, simulate_camera_shift])
def test_frames_after_infrared_switch_or_camera_shift_are_excluded(transform):
    traffic = [[get_car_box(index)] for index in range(FRAME_COUNT)]
    labels = label_traffic(traffic, transform)
    assert sorted(labels) == list(range(28))
    assert_no_false_label(labels, traffic)


def test_find_motion_returns_none_for_moving_camera():
    shifts = np.random.default_rng(0).integers(-6, 7, (FRAME_COUNT, 2))
    for offsets in (shifts, 3 * np.arange(FRAME_COUNT)[:, None] * [0, 1]):
        assert (
            find_motion(
                [np.roll(render_background(), offset, (0, 1)) for offset in offsets], TIMES, SIZE
            )
            is None
        )


@pytest.mark.parametrize("image", [render_background(), 0 * render_background()])
def test_static_scene_has_no_labels(image):
    rng = np.random.default_rng(0)
    images = [cv2.add(image, rng.integers(0, 8, image.shape, np.uint8)) for _ in range(FRAME_COUNT)]
    motion = find_motion(images, TIMES, SIZE)
    labels, has_tracks = label_clip(motion, {3: Objects(names=NAMES)}, np.arange(3), SIZE)
    assert not has_tracks and len(labels[3]) == 0


def test_tracks_label_frames_without_teacher_inference():
    traffic = [[get_car_box(index)] for index in range(FRAME_COUNT)]
    motion = find_motion([render_frame(boxes) for boxes in traffic], TIMES, SIZE)
    detections = {index: simulate_teacher(traffic[index]) for index in (2, 6, 34)}
    labels, _ = label_clip(motion, detections, np.array([0, 0, 1]), SIZE, extra_frames=[10, 20])
    assert sorted(labels) == [2, 6, 10, 20, 34]
    for index in (10, 20):
        assert drop_ignored(labels[index]).labels == ["car"]
        assert compute_box_iou(drop_ignored(labels[index]).boxes, np.array(traffic[index])) > 0.8


def test_low_score_static_detection_of_confident_teacher_is_ignored():
    clutter = make_box(20, 100)
    weak_detection = simulate_teacher([clutter], score=0.35)
    detections = [
        Objects.concatenate([simulate_teacher([get_car_box(index)]), weak_detection])
        for index in range(FRAME_COUNT)
    ]
    labels = compute_labels(
        [render_frame([get_car_box(index), clutter]) for index in range(FRAME_COUNT)], detections
    )[10]
    is_on_clutter = compute_box_iou(labels.boxes, clutter[None])[:, 0] > 0.9
    assert is_on_clutter.any() and labels.ignore[is_on_clutter].all()


def test_a_slow_teacher_rescores_static_detections_in_the_frames_that_it_skipped():
    parked, marking, missed = make_box(10, 100), make_box(100, 100), make_box(200, 100)
    images = [render_frame([get_car_box(index)]) for index in range(FRAME_COUNT)]
    fast = {
        index: Objects([get_car_box(index), parked, marking], [0] * 3, NAMES, [0.7, 0.5, 0.4])
        for index in (0, 20)
    }
    slow = {0: Objects([get_car_box(0), parked + 2, missed], [0, 1, 0], NAMES, [0.9, 0.9, 0.8])}
    motion = find_motion(images, TIMES, SIZE)
    combined = combine_detections(motion, fast, slow, np.array([0, 0, 1]))
    for index, car_score in ((0, 0.8), (20, 0.7)):
        scores = dict(zip(combined[index].boxes[:, 0], combined[index].scores, strict=True))
        expected = {get_car_box(index)[0]: car_score, 12: 0.7, 100: 0.2, 200: 0.4}
        assert scores == pytest.approx(expected)
