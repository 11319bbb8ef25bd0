import json

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from support import find_posts, make_camera, read_video_frames, render_posts, seeds, write_video

import barreleye
from barreleye.camera.projections import GRIDS, plan_projection
from barreleye.media.images import write_image

POSITIONS = [(2.5, 0.4), (2, -2), (1.5, 2.4)]


def write_camera_rig(camera, path):
    entry = {"lens": camera.lens.model_dump(mode="json"), "pose": camera.pose.model_dump()}
    path.write_text(json.dumps({"cameras": [entry]}))
    return path


def measure_poles(image):
    """Yield each colored blob's range of row centers, in pixels, and whether red is on top."""
    pixels = image.astype(int)
    count, label_map = cv2.connectedComponents((np.ptp(pixels, axis=2) > 90).astype(np.uint8))
    for blob in (np.argwhere(label_map == label) for label in range(1, count)):
        if len(blob) > 50:
            row_centers = [blob[blob[:, 0] == row, 1].mean() for row in np.unique(blob[:, 0])[3:-3]]
            red = pixels[*blob.T, 0] > pixels[*blob.T, 1]
            yield np.ptp(row_centers), blob[red, 0].mean() < blob[~red, 0].mean()


@pytest.mark.parametrize("pose", [{"pitch": 90}, {"pitch": 70, "roll": 20}, {"pitch": 25}])
def test_poles_stand_straight_and_upright_in_a_panorama(pose):
    camera = make_camera(**pose)
    frame = render_posts(camera, POSITIONS, post_height=2.5, radius=0.08)
    measurements = list(measure_poles(plan_projection(camera)(frame)))
    assert len(measurements) == 3 and all(
        deviation < 2.5 and upright for deviation, upright in measurements
    )


@given(seeds)
def test_points_map_both_ways(rng):
    camera = make_camera(rng.uniform(-90, 90), roll=rng.uniform(-30, 30), yaw=rng.uniform(0, 360))
    view = plan_projection(camera, rng.choice(list(GRIDS)))
    pixels = view.to_fisheye(rng.uniform(0, view.size, (50, 2)))
    pixels = pixels[np.isfinite(pixels[:, 0])]
    np.testing.assert_allclose(view.to_fisheye(view.from_fisheye(pixels)), pixels, atol=0.01)
    assert np.isnan(view.from_fisheye([1, 1])).all() and np.isnan(view.to_fisheye([-1, 5])).all()


def test_pan_tilt_and_fov_match_the_closed_form():
    camera = make_camera(90)
    view = plan_projection(camera, "perspective", pan=90, tilt=45, fov=60, size=(400, 300))
    # 3 m to the right of a camera that is 3 m high, and then 30 degrees further to the right.
    ground = np.array([[0, -3, -3], [-3 * 2**0.5 * np.tan(np.pi / 6), -3, -3]]) * [0.999, 1, 1]
    points = view.from_fisheye(camera.project(ground)[0])
    np.testing.assert_allclose(points, [[200, 150], [400, 150]], atol=0.3)
    top = plan_projection(camera, "top", fov=90, size=(600, 600))  # 100 pixels per meter
    points = top.from_fisheye(camera.project(np.array([[2.0, 1, -3]]))[0])
    np.testing.assert_allclose(points, [[200, 100]], atol=0.1)


@pytest.mark.parametrize("to", GRIDS)
def test_video_image_and_point_mapping_agree(to, tmp_path, command):
    camera = make_camera(90, side=320)
    frame = render_posts(camera, POSITIONS[:1], radius=0.4)
    write_image(tmp_path / "still.png", frame)
    sources = tmp_path / "still.png", write_video(tmp_path / "clip.mp4", [frame] * 5)
    rig, out = write_camera_rig(camera, tmp_path / "rig.json"), tmp_path / "out"
    result = command("dewarp", *sources, "-o", out, "--to", to, "--rig", rig, "--size", "400x240")
    assert result.status == 0, result.err
    image, frames = barreleye.read_image(out / "still.png"), read_video_frames(out / "clip.mp4")
    assert [round(time, 3) for time, _ in frames] == [0, 0.1, 0.2, 0.3, 0.4]
    assert image.shape == (240, 400, 3)
    assert all(np.abs(pixels - 1.0 * image).mean() < 3 for _, pixels in frames)
    view = barreleye.projection(frame, to=to, rig=rig, size=(400, 240))
    red = np.argwhere(frame[..., 0] > 200).mean(axis=0)[::-1]
    x, y = view.from_fisheye(red).astype(int)
    assert image[y, x, 0] > 200 and frames[0][1][y, x, 0] > 180


def test_frames_keep_their_order_and_pixels_outside_the_lens_are_black(tmp_path):
    frames = [np.full((160, 160, 3), 30 * n, np.uint8) for n in range(1, 8)]
    clip, rig = (
        write_video(tmp_path / "a.mp4", frames),
        write_camera_rig(make_camera(0, side=160), tmp_path / "r"),
    )
    barreleye.dewarp(clip, tmp_path / "out", rig=rig, fov=360, size=(202, 60))
    images = np.array([image for _, image in read_video_frames(tmp_path / "out/a.mp4")])
    np.testing.assert_allclose(images[:, 30, 100, 1], range(30, 240, 30), atol=4)
    assert images[:, :, :30].max() < 8


def test_colors_and_rotation_tags_survive(tmp_path):
    camera = make_camera(0, side=160)
    frame = np.full((160, 160, 3), (30, 200, 60), np.uint8)
    with av.open(str(tmp_path / "709.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=160, height=160)
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2
        yuv = av.VideoFrame.from_ndarray(frame, format="rgb24").reformat(
            format="yuv420p", dst_colorspace="ITU709", dst_color_range="JPEG"
        )
        container.mux([*stream.encode(yuv), *stream.encode(None)])
    frame[:80] = 250
    write_video(tmp_path / "turned.mp4", [np.rot90(frame, -1).copy()], rotation=90)
    rig = write_camera_rig(camera, tmp_path / "rig.json")
    barreleye.dewarp(tmp_path.glob("*.mp4"), tmp_path / "out", to="perspective", rig=rig)
    [(_, green)], [(_, rotated)] = (
        read_video_frames(tmp_path / "out" / n) for n in ("709.mp4", "turned.mp4")
    )
    np.testing.assert_allclose(green[240, 320], (30, 200, 60), atol=5)
    assert rotated[100, 320].min() > 240 > rotated[400, 320].max()


def test_an_unknown_camera_is_calibrated_as_for_detect(tmp_path):
    frame = render_posts(make_camera(90, side=480), [*POSITIONS, (-2, 1), (-1, -2.5)])
    view = barreleye.projection(frame, model=find_posts)
    pipeline = barreleye.load(find_posts, view="upright").feed()
    pipeline(frame)
    assert view.camera.pose == pipeline.camera.pose and view.camera.pose.pitch > 80
    assert all(upright for _, upright in measure_poles(view(frame)))


def test_invalid_input_is_reported_and_the_rest_is_processed(tmp_path, command):
    camera = make_camera(90, side=160)
    write_image(good := tmp_path / "good.png", render_posts(camera, []))
    (tmp_path / "broken.mp4").write_bytes(b"nothing")
    common = ["-o", tmp_path / "out", "--rig", write_camera_rig(camera, tmp_path / "rig.json")]
    result = command("dewarp", tmp_path / "broken.mp4", good, *common)
    assert result.status == 2 and "broken.mp4" in result.err
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["good.png"]
    for flags, expected_message in [
        ("", "exists already"),
        ("--to cube", "choose from"),
        ("--to quad --fov 180", "1 to 170"),
        ("--tilt nan", "-90 to 90"),
        ("--size 99999x99999", "limit"),
        ("--size 101x100", "even"),
        ("--size 640", "1920x540"),
    ]:
        result = command("dewarp", good, *common, *flags.split())
        assert (result.status, result.err.count("\n")) == (
            2,
            1,
        ) and expected_message in result.err, result.err
