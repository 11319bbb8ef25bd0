import threading

import cv2
import numpy as np
import pytest
import shapely
import yaml
from support import find_posts, make_camera, render_posts

import barreleye
from barreleye import BarreleyeError
from barreleye.camera.autocalibration import AutoCalibrator, find_camera_framing
from barreleye.camera.camera import Camera
from barreleye.camera.circle import Circle
from barreleye.camera.config import CameraConfig
from barreleye.camera.framing import CirclePair, Panorama, find_framing, find_seam
from barreleye.camera.gravity import Evidence, classify_mount, estimate_gravity
from barreleye.camera.models import DualFisheye, Equirectangular, Ideal
from barreleye.camera.pose import Pose
from barreleye.media.images import write_image

RING_POSITIONS = [
    (3 * np.cos(angle), 3 * np.sin(angle)) for angle in np.arange(6) * np.pi / 3 + 0.3
]

pytestmark = pytest.mark.usefixtures("small_probe_size")


def render_texture(camera, seed=0):
    """Render a smooth random color for each world direction that `camera` covers."""
    rng = np.random.default_rng(seed)
    pixels = np.indices(camera.size).T + 0.5
    waves = np.sin(camera.unproject(pixels) @ rng.normal(0, 12, (3, 24)) + rng.uniform(0, 6, 24))
    image = (140 + 10 * waves @ rng.normal(0, 1, (24, 3))).clip(50, 255).astype(np.uint8)
    return image * camera.lens.unproject(pixels)[1][..., None]


def render_panorama(positions, size=(960, 480)):
    """Render posts at `positions` around a level camera 1 m high, by the closed-form projection."""
    longitudes = np.pi * (2 * (np.arange(size[0]) + 0.5) / size[0] - 1)
    slopes = np.tan(np.pi * (0.5 - (np.arange(size[1])[:, None] + 0.5) / size[1]))
    image = np.where(slopes > 0, np.uint8(190), np.uint8(110)).repeat(size[0], 1)
    image = np.dstack([image] * 3)
    for x, y in positions:
        lateral = np.abs(np.angle(np.exp(1j * (longitudes + np.arctan2(y, x))))) * np.hypot(x, y)
        heights = 1 + slopes * np.hypot(x, y)
        image[(lateral < 0.25) & (heights > 0) & (heights < 1.7)] = (0, 200, 0)
        image[(lateral < 0.25) & (heights > 1.2) & (heights < 1.7)] = (220, 0, 0)
    return image


def test_people_at_all_azimuths_imply_ceiling_mount_with_rotation_invariant_detector():
    azimuth, angle = np.meshgrid(*[np.arange(8) * np.pi / 4] * 2)
    cos, sin, angle = np.cos(azimuth.ravel()), np.sin(azimuth.ravel()), angle.reshape(-1, 1)
    rays = np.c_[0.8 * cos, 0.8 * sin, np.full(64, 0.6)]
    lateral = np.c_[-sin, cos, np.zeros(64)]
    ups = np.cos(angle) * lateral + np.sin(angle) * np.cross(rays, lateral)
    # The weights slightly favor the top of the image, which alone would indicate a wall mount.
    evidence = Evidence(rays, ups, 0.5 - 0.1 * ups[:, 1], np.ones(64, bool))
    assert classify_mount(estimate_gravity(evidence, None).down) == "ceiling"


@pytest.mark.parametrize("mount", [None, "table"])
def test_upward_facing_camera_is_calibrated_and_logged(mount, caplog):
    image = render_posts(make_camera(-90, 0.7, side=480, fov=185), np.multiply(RING_POSITIONS, 0.4))
    objects = barreleye.load(find_posts, mount=mount, size=320)(image)
    assert len(objects) == 6 and (objects.bearings[:, 1] > 10).all()
    assert "table mount" in caplog.text and "estimated from the scene" in caplog.text


def test_back_to_back_circles_are_one_camera_and_seam_object_is_detected_once(caplog):
    positions = np.array([(3, 0), (2, 2), (0, 2.5), (-3, 1), (-2, -2), (0.1, -3)])
    cameras = [make_camera(0, 1, side=480, fov=200, yaw=yaw) for yaw in (0, 180)]
    # The blur closes the gaps between a post's rings, which are edge-on at the camera's height.
    image = cv2.medianBlur(np.hstack([render_posts(camera, positions) for camera in cameras]), 3)
    objects = barreleye.load(find_posts, size=320)(image)
    expected = np.sort(np.degrees(np.arctan2(-positions[:, 1], positions[:, 0])))
    assert np.sort(objects.bearings[:, 0]) == pytest.approx(expected, abs=4)
    assert np.ptp(objects.boxes[:, ::2], axis=1).max() < 80
    assert "two image circles, of back-to-back lenses" in caplog.text


@pytest.mark.parametrize(("fov", "roll"), [(190, 0), (210, 90), (200, 180)])
def test_find_seam_recovers_field_of_view_and_roll(fov, roll):
    front, back = (render_texture(make_camera(0, side=320, fov=fov, yaw=yaw)) for yaw in (0, 180))
    image = np.hstack([front, np.rot90(back, -roll // 90)])
    seam = find_seam(image, pair := find_framing(image))
    assert seam.fov == pytest.approx(fov, abs=2.5) and abs(seam.back_roll % 360 - roll) <= 1
    lens, world = (
        DualFisheye.from_circles(pair, (640, 320), *seam),
        Equirectangular.from_size((90, 45)),
    )
    pixels = lens.project(world.unproject(np.indices(world.size).T + 0.5)[0])[0].astype(int)
    stitched = image[pixels[..., 1], pixels[..., 0]]
    assert np.abs(stitched - render_texture(Camera(world)).astype(int)).mean() < 10
    unrelated = np.hstack([front, render_texture(make_camera(0, side=320, fov=fov), seed=1)])
    assert find_seam(unrelated, pair) is None


@pytest.mark.parametrize("stack", [np.hstack, np.vstack])
def test_two_ceiling_views_in_one_frame_are_separate_cameras(stack, caplog):
    camera = make_camera(90, side=400, fov=185)
    halves = [
        render_posts(camera, RING_POSITIONS),
        render_posts(camera, np.multiply(RING_POSITIONS[:4], (0.6, -0.6))),
    ]
    detector = barreleye.load(find_posts, size=320, height=3)
    combined, *separate = (detector.feed()(image).positions for image in (stack(halves), *halves))
    distances = np.linalg.norm(np.vstack(separate)[:, None] - combined, axis=2)
    assert distances.shape == (10, 10) and distances.min(axis=1).max() < 0.1
    assert "two image circles, of separate cameras" in caplog.text


def test_equirectangular_frame_is_logged_and_seam_object_is_detected_once(caplog):
    objects = barreleye.load(find_posts, size=320, height=1)(
        render_panorama([(3, 0), (0, 2), (-3, 0)])
    )
    assert np.sort(np.abs(objects.bearings[:, 0])) == pytest.approx([0, 90, 180], abs=3)
    assert np.sort(np.linalg.norm(objects.positions, axis=1)) == pytest.approx([2, 3, 3], abs=0.2)
    assert shapely.area(objects.get_shapes()).max() < 5000
    assert "equirectangular" in caplog.text


@pytest.mark.parametrize("radius", [75, 110, 150, 165, 200])
def test_two_to_one_fisheye_frame_is_not_classified_as_panorama_or_pair(radius):
    image = render_texture(Camera(Ideal.from_circle((160, 80, radius, radius), 180, (320, 160))))
    mirrored = np.hstack([image[:, :160], image[:, 159::-1]])  # the left and right edges match
    assert not any(
        isinstance(find_framing(frame), Panorama | CirclePair) for frame in (image, mirrored)
    )
    assert (
        find_framing(render_texture(Camera(Equirectangular.from_size((320, 160))), radius))
        == Panorama()
    )


def test_find_framing_on_real_frames(shared):
    for path in (shared / "data/cameras").glob("*.jpg"):
        image = barreleye.read_image(path)
        framing = find_framing(image)
        assert isinstance(framing, CirclePair if "dual" in path.name else Circle)
        if "dual" in path.name:
            assert find_seam(image, framing) == pytest.approx((202, 0), abs=3)


def test_mount_sets_tilt_when_pose_has_no_pitch_or_roll(tmp_path):
    entry = {"lens": 190, "mount": "ceiling", "pose": {"yaw": 90, "position": [10, 0, 3]}}
    (rig := tmp_path / "rig.yaml").write_text(yaml.safe_dump({"cameras": [entry]}))
    positions = np.add(RING_POSITIONS[:4], (10, 0))
    image = render_posts(make_camera(90, side=400, yaw=90, position=(10, 0, 3)), positions)
    objects = barreleye.load(find_posts, rig=rig, size=320)(image)
    assert np.linalg.norm(positions[:, None] - objects.positions, axis=2).min(axis=1).max() < 0.7


@pytest.mark.parametrize("is_dark", [True, False])
def test_guessed_tilt_saved_by_lens_fit_is_revised(tmp_path, caplog, is_dark):
    camera = make_camera(20, 1.5, side=400, fov=185)
    write_image(tmp_path / "empty.png", empty := render_posts(camera, []) * (not is_dark))
    rig = barreleye.fit_lens(tmp_path / "empty.png", tmp_path, model=find_posts, height=1.5)
    caplog.clear()
    feed = barreleye.load(find_posts, rig=rig, size=320).feed()
    feed(empty)
    assert "a guess" in caplog.text
    reference = barreleye.load(find_posts).feed()
    for pipeline in (feed, reference):
        pipeline.calibrate(render_posts(camera, [(3, 0), (3, 2), (2, -2), (1, 3), (0.5, -3)]))
    assert classify_mount(feed.camera.pose.down) == "wall"
    assert feed.camera.pose.down == pytest.approx(reference.camera.pose.down, abs=0.01)
    assert feed.camera.lens.pixels_per_radian == pytest.approx(camera.lens.pixels_per_radian, 0.02)
    assert feed.camera.pose.position == (0, 0, 1.5)


def test_saved_lens_accepts_stretched_frame_and_rejects_cropped_frame():
    config = CameraConfig(lens=make_camera(90, side=400).lens, pose=Pose(pitch=90))
    image = render_posts(make_camera(90, side=400), [])

    def calibrate_lens(frame):
        return AutoCalibrator(
            config, (400, 300), find_camera_framing(config, frame), None, 1
        ).camera.lens

    assert calibrate_lens(cv2.resize(image, (400, 300))).get_image_circle() == pytest.approx(
        (200, 150, 196, 147)
    )
    with pytest.raises(BarreleyeError, match=r"400x400.*400x300"):
        calibrate_lens(image[50:350])


def test_background_probe_result_applies_after_fixed_frame_count():
    camera, probe_allowed = make_camera(65), threading.Event()
    empty, populated = render_posts(camera, []), render_posts(camera, RING_POSITIONS)
    synchronous = barreleye.load(find_posts).feed()
    background = barreleye.load(lambda image: probe_allowed.wait(10) and find_posts(image)).feed()
    probe_allowed.set()
    for pipeline in (synchronous, background):
        pipeline.update_camera(empty)
    probe_allowed.clear()
    guess = background.camera
    for _ in range(9 + 7):  # the ninth frame starts the probe, whose result applies 8 frames later
        synchronous.update_camera(populated)
        background.update_camera(populated, in_background=True)
    assert background.camera is guess and synchronous.camera.pose != guess.pose
    probe_allowed.set()
    background.update_camera(populated, in_background=True)
    assert background.camera.pose == synchronous.camera.pose
