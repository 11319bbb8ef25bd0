import json

import av
import numpy as np
import pytest
import yaml
from support import (
    find_bright,
    find_posts,
    make_bright_box_frame,
    make_camera,
    read_jsonl,
    read_video_frames,
    render_posts,
    write_video,
)

import barreleye
from barreleye import BarreleyeError, read_image
from barreleye.media.images import write_image


def detect(sources, output, **options):
    return barreleye.detect(sources, output, **{"model": find_bright, "view": "raw", **options})


def test_each_image_gets_a_line_and_an_annotation_and_a_corrupt_one_is_reported(tmp_path):
    for name in ("a/1.jpg", "b/1.jpg"):
        write_image(tmp_path / "in" / name, make_bright_box_frame())
    (tmp_path / "in/a/0.jpg").write_text("not an image")
    outcome = detect(tmp_path / "in", out := tmp_path / "in/out")
    assert outcome.frames == 2 and "0.jpg" in outcome.failures[0]
    first = read_jsonl(out / "detections.jsonl")[0]
    [detection] = first.pop("objects")
    assert first == {
        "source": str(tmp_path / "in/a/1.jpg"),
        "frame": 0,
        "width": 160,
        "height": 120,
    }
    assert detection == {
        "label": "light",
        "score": 1,
        "box": pytest.approx([20, 30, 60, 50], abs=0.5),
    }
    assert all(np.ptp(read_image(out / name), axis=2).max() > 50 for name in ("a/1.jpg", "b/1.jpg"))


def test_outputs_need_overwrite_and_inputs_are_never_replaced(tmp_path):
    write_image(image := tmp_path / "in/1.png", make_bright_box_frame())
    with pytest.raises(BarreleyeError, match="is an input"):
        detect(tmp_path / "in", tmp_path / "in", overwrite=True)
    assert np.array_equal(read_image(image), make_bright_box_frame())
    detect(image, tmp_path / "out")
    with pytest.raises(BarreleyeError, match="--overwrite"):
        detect(image, tmp_path / "out")
    detect(image, tmp_path / "out", overwrite=True)
    assert len(read_jsonl(tmp_path / "out/detections.jsonl")) == 1


@pytest.fixture
def moving():
    return [make_bright_box_frame(left=4 * index) for index in range(20)]


def test_a_video_gets_times_and_a_copy_that_a_browser_plays(tmp_path, moving):
    detect(write_video(tmp_path / "12:30.mkv", moving), tmp_path / "out")
    frames = read_jsonl(tmp_path / "out/detections.jsonl")
    assert [frame["time"] for frame in frames] == pytest.approx(np.arange(20) / 10)
    assert [frame["objects"][0]["box"][2] for frame in frames] == pytest.approx(
        np.arange(20) * 4 + 40, abs=1
    )
    copy = tmp_path / "out/12:30.mp4"
    assert [time for time, _ in read_video_frames(copy)] == pytest.approx(np.arange(20) / 10)
    assert read_video_frames(copy)[0][1][100, 100] == pytest.approx([40] * 3, abs=3)
    with av.open(str(copy)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert copy.read_bytes().index(b"moov") < copy.read_bytes().index(b"mdat")


def test_fps_subsamples_a_video_and_lines_can_go_to_standard_output(tmp_path, moving, capsys):
    detect(write_video(tmp_path / "a.mp4", moving), "-", fps=2)
    assert [json.loads(line)["frame"] for line in capsys.readouterr().out.splitlines()] == [
        0,
        5,
        10,
        15,
    ]


def test_a_rotation_tag_is_applied(tmp_path):
    """A phone held upright stores its frames rotated counterclockwise, and tags them -90."""
    stored = np.ascontiguousarray(np.rot90(make_bright_box_frame()))
    detect(write_video(tmp_path / "a.mp4", [stored] * 2, rotation=-90), tmp_path / "out")
    frame = read_jsonl(tmp_path / "out/detections.jsonl")[0]
    assert frame["width"] == 160 and frame["objects"][0]["box"] == pytest.approx(
        [20, 30, 60, 50], abs=1
    )


def test_a_truncated_video_is_processed_to_its_end_and_reported(tmp_path, moving):
    path = write_video(tmp_path / "a.mp4", moving * 3, options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(BarreleyeError, match=r"a\.mp4: damaged"):
        detect(path, tmp_path / "out")
    assert (
        10
        < len(read_video_frames(tmp_path / "out/a.mp4"))
        == len(read_jsonl(tmp_path / "out/detections.jsonl"))
        < 60
    )


@pytest.mark.parametrize("kind", ["png", "mp4"])
def test_a_rig_puts_each_object_in_the_birds_eye_view_once(tmp_path, kind):
    positions, entries = [(4, 4), (5, -2), (-2, 5)], []
    for name, pose in {
        "front": {"position": (1, 0, 1)},
        "left": {"yaw": 90, "position": (0, 1, 1)},
    }.items():
        camera = make_camera(20, **pose)
        image, path = render_posts(camera, positions), tmp_path / f"in/{name}.{kind}"
        path.parent.mkdir(exist_ok=True)
        write_image(path, image) if kind == "png" else write_video(path, [image] * 2)
        geometry = {key: getattr(camera, key).model_dump(mode="json") for key in ("lens", "pose")}
        entries.append({"source": f"{name}.*", **geometry})
    (tmp_path / "rig.yaml").write_text(yaml.safe_dump({"cameras": entries}))
    outcome = barreleye.detect(
        tmp_path / "in", out := tmp_path / "out", model=find_posts, rig=tmp_path / "rig.yaml"
    )
    sets = read_jsonl(out / "birdseye.jsonl")
    assert outcome.objects == 4 * len(sets) and len(sets) == (1 if kind == "png" else 2)
    actual = sorted(
        (entry["x"], entry["y"], len(entry["cameras"])) for entry in sets[-1]["objects"]
    )
    assert np.abs(np.subtract(actual, [(-2, 5, 1), (4, 4, 2), (5, -2, 1)])).max() < 0.5
    assert (out / ("birdseye.jpg" if kind == "png" else "birdseye.mp4")).exists()


def test_lens_fit_saves_what_detect_would_estimate_and_lens_show_draws_it(tmp_path):
    positions = [(3, 0), (0, 3), (-3, 0), (0, -3), (2, 2)]
    for name, camera in {
        "hall_1.png": make_camera(80),
        "yard_1.png": make_camera(90, side=480),
    }.items():
        write_image(tmp_path / "in" / name, render_posts(camera, positions))
    rig = barreleye.fit_lens(tmp_path / "in", tmp_path / "rig.yaml", model=find_posts, height=3)
    for image in (tmp_path / "in").iterdir():
        estimated, saved = (
            barreleye.load(find_posts, **options)(image)
            for options in ({"height": 3}, {"rig": rig})
        )
        assert len(saved) == 5 and np.allclose(saved.positions, estimated.positions, atol=0.01)
        assert saved.approximate.all()
    assert (
        len(barreleye.load(find_posts, rig=rig)(read_image(image), source=f"{image.name[:5]}2.png"))
        == 5
    )

    hall, _ = barreleye.show_lens(tmp_path / "in", tmp_path / "shown", rig=rig)
    assert (
        np.abs(read_image(hall).astype(int) - read_image(tmp_path / "in/hall_1.png")) > 50
    ).mean() > 0.01
    one = barreleye.fit_lens(tmp_path / "in/hall_1.png", tmp_path / "one.json", model=find_posts)
    assert barreleye.read_lens(one).centre == pytest.approx((320, 320), abs=2)
