import numpy as np
import pytest
import shapely
from support import find_posts, make_camera, render_posts

import barreleye
from barreleye import BarreleyeError
from barreleye.camera.calibration import write_lens

RING_POSITIONS = [
    (3 * np.cos(azimuth), 3 * np.sin(azimuth)) for azimuth in np.arange(12) * np.pi / 6
]
FRONT_POSITIONS = [(3, 0), (3, 2), (2, -2), (1, 3), (0.5, -3), (6, 1.5)]


def compute_tilt_error(camera, other):
    return np.degrees(np.arccos(min(1, camera.pose.down @ other.pose.down)))


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_ceiling_camera_detects_each_person_once_with_a_radial_polygon(effort):
    """The seventh person is on the views' seam, and the last is directly below the camera."""
    camera, positions = make_camera(90), np.array([*RING_POSITIONS, (0, 0)])
    detector = barreleye.load(
        find_posts, effort=effort, mount="ceiling", height=3, lens=camera.lens
    )
    objects = detector(render_posts(camera, positions))
    assert len(objects) == 13 and objects.approximate.all()
    distances = np.linalg.norm(positions[:, None] - objects.positions, axis=2)
    assert distances.min(axis=1).max() < 0.6
    for (x, y), polygon in zip(
        RING_POSITIONS, objects.outlines[distances.argmin(axis=1)], strict=False
    ):
        foot, head = camera.project(np.array([[x, y, -2.9], [x, y, -1.4]]))[0]
        assert polygon.contains(shapely.LineString([foot, head]))
        assert polygon.area < 0.75 * np.linalg.norm(head - foot) ** 2


@pytest.mark.parametrize(
    ("pose", "positions"),
    [({"pitch": 72}, RING_POSITIONS), ({"pitch": 25, "roll": 10}, FRONT_POSITIONS)],
)
def test_mount_is_estimated_and_logged(pose, positions, caplog):
    camera = make_camera(**pose, fov=185)
    pipeline = barreleye.load(find_posts).feed()
    assert len(pipeline(render_posts(camera, positions))) == len(positions)
    assert compute_tilt_error(camera, pipeline.camera) < 8
    assert "image circle at (320, 320)" in caplog.text and "estimated from the scene" in caplog.text


@pytest.mark.parametrize("view", ["raw", "upright"])
def test_object_92_degrees_off_axis_is_detected(view):
    camera = make_camera(0, 0.85, fov=200)
    position = 5 * np.cos(np.radians(92)), -5 * np.sin(np.radians(92))
    detector = barreleye.load(find_posts, view=view, lens=camera.lens, mount="wall")
    objects = detector(render_posts(camera, [position, *FRONT_POSITIONS[:3]]))
    assert objects.bearings[:, 0].max() == pytest.approx(92, abs=1.5)


def test_calibration_from_a_black_frame_is_revised_later(caplog):
    camera = make_camera(20)
    pipeline = barreleye.load(find_posts, size=320).feed()
    assert len(pipeline(np.zeros((640, 640, 3), np.uint8))) == 0
    assert "full-frame fisheye is assumed" in caplog.text and "a guess" in caplog.text
    counts = [len(pipeline(image)) for image in [render_posts(camera, FRONT_POSITIONS)] * 9]
    assert "revised: image circle" in caplog.text and counts[-1] == len(FRONT_POSITIONS)
    assert compute_tilt_error(camera, pipeline.camera) < 10


def test_images_with_the_same_circle_and_different_tilts_get_separate_pipelines():
    detector = barreleye.load(find_posts)
    ceiling_image = render_posts(make_camera(90), RING_POSITIONS)
    wall_image = render_posts(make_camera(10, 1.5), FRONT_POSITIONS)
    assert [len(detector(image)) for image in (ceiling_image, wall_image, ceiling_image)] == [
        12,
        6,
        12,
    ]
    assert (
        detector.get_pipeline(ceiling_image)
        is detector.get_pipeline(ceiling_image.copy())
        is not detector.get_pipeline(wall_image)
    )


def test_rig_mask_drops_masked_objects(tmp_path):
    camera = make_camera(90)
    write_lens(camera.lens, tmp_path / "lens.json")
    (tmp_path / "rig.yaml").write_text(
        "cameras:\n- lens: lens.json\n  pose: {pitch: 90, position: [0, 0, 3]}\n"
        "  mask: [[[0, 0], [640, 0], [640, 290], [0, 290]]]\n"
    )
    objects = barreleye.load(find_posts, rig=tmp_path / "rig.yaml")(
        render_posts(camera, RING_POSITIONS)
    )
    assert (
        len(objects) == 7 and objects.positions[:, 0].max() < 0.1 and not objects.approximate.any()
    )


def test_function_model_must_return_objects():
    with pytest.raises(BarreleyeError, match="must return"):
        barreleye.load(lambda image: [])(render_posts(make_camera(90), []))


def test_yolox_detects_cars_near_the_edge_of_a_real_frame(shared, nano):
    frame = shared / "data/lenses/woodscape/front"
    detector = barreleye.load(nano, lens=frame.with_suffix(".json"), classes="vehicle")
    objects = detector(frame.with_suffix(".jpg"))
    assert set(objects.labels) <= {"car", "bus", "truck"}
    assert shapely.contains_xy(objects.outlines, 75, 415).any()


def test_hub_model_detects_a_car(shared, detr):
    detector = barreleye.load(detr, view="raw", size=416, conf=0.7)
    objects = detector(shared / "data/lenses/woodscape/00164_FV.jpg")
    assert "car" in objects[shapely.contains_xy(objects.get_shapes(), 1000, 430)].labels
