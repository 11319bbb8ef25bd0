import re
import shlex
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import yaml
from support import find_posts, make_camera, render_posts, write_video

import barreleye
from barreleye.camera.views import LAYOUTS
from barreleye.geometry.letterbox import resize_image
from barreleye.media.images import write_image
from barreleye.sweeps.grid import build_cells, read_grid
from barreleye.training.recipe import Recipe

ROOT = Path(__file__).parents[1]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?) *```", (ROOT / "docs" / page).read_text(), re.S)


SHORT = {
    "train": ["--epochs", "1", "--size", "64"],
    "adapt": ["--set", "epochs=1", "--size", "64"],
    "eval": ["--size", "64", "--view", "raw"],
    "sweep": ["--dry-run"],
    "split": ["--ratios", "1:1"],  # the stand-in has two clips
}
GUIDES = (
    "../README people traffic car-park car-cameras cameras tracking dewarp models adapt "
    "training evaluation data deployment parking sweeps"
)


@pytest.fixture(scope="module")
def saved_detections(garage, run, tmp_path_factory):
    """The `detections.jsonl` of DATA/val."""
    with chdir(directory := tmp_path_factory.mktemp("detections")):
        shutil.copytree(garage, "DATA")
        barreleye.detect("DATA/val", ".", model=run, media=False)
    return directory / "detections.jsonl"


@pytest.fixture
def docs_workspace(
    garage, run, shared, nano, saved_detections, final_export_only, tmp_path, monkeypatch
):
    """A working directory with every file that the guides name, and a cached YOLOX-nano."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BARRELEYE_CACHE", "cache")
    monkeypatch.setattr("barreleye.sweeps.estimate._CPU_TIMING_SIZE", (64, 64))
    monkeypatch.setattr("barreleye.deployment.quantize._TIMED_RUN_COUNT", 2)
    monkeypatch.setattr("barreleye.deployment.quantize.RUNTIMES", ["onnxruntime"])
    monkeypatch.setitem(LAYOUTS, "best", LAYOUTS["fast"])
    monkeypatch.setattr("barreleye.camera.tilt_estimation._PROBE_VIEW_SIZE", 256)
    frame = resize_image(
        barreleye.read_image(shared / "data/lenses/woodscape/00164_FV.jpg"), (424, 320)
    )
    for name in ("frame.jpg", "frames/1.jpg"):
        write_image(Path(name), frame)
    write_video("clip.mp4", [frame])
    Path("cache").mkdir()
    shutil.copy(nano, "cache")
    shutil.copy(shared / "models/yolov5n.pt", ".")
    Path("yolov5s.pt").touch()
    shutil.copy(shared / "models/yolov8n_int8.onnx", "yolo11n.onnx")
    shutil.copytree(shared / "models" / (directory := "yolo11n_int8_openvino_model"), directory)
    Path("grid.yaml").write_text(
        read_code_blocks("sweeps.md", "yaml")[0].replace("paper-vp", "demo")
    )
    for name in ("DATA", "PHOTOS"):
        shutil.copytree(garage, name)
    shutil.copy(saved_detections, ".")
    return lambda: shutil.copytree(run, "run")


@pytest.mark.parametrize("page", GUIDES.split())
def test_the_commands_of_a_guide_run(page, docs_workspace, command, monkeypatch):
    """Commands that need a live camera are skipped, and training is limited to one epoch."""
    if page in ("training", "parking"):  # these calibrate only the rendered images of DATA
        monkeypatch.setattr("barreleye.camera.tilt_estimation._PROBE_VIEW_SIZE", 96)
    lines = "".join(read_code_blocks(f"{page}.md", "sh")).splitlines()
    commands = [shlex.split(re.sub(r"--minutes \d+", "", line), comments=True) for line in lines]
    commands = [arguments[1:] for arguments in commands if arguments[:1] == ["barreleye"]]
    commands = [arguments for arguments in commands if not re.match("rtsp:|0$", arguments[1])]
    # tests/service runs the commands that start a server.
    commands = [arguments for arguments in commands if arguments[0] not in ("serve", "review")]
    assert commands
    if not any(arguments[-2:] == ["-o", "run"] for arguments in commands):
        docs_workspace()
    for arguments in commands:
        short = SHORT.get(arguments[arguments[0] == "data"], []) * ("--detections" not in arguments)
        result = command(*arguments, *short)
        assert result.status == 0, (arguments, result.err)


def test_the_tracking_example_counts_the_people_in_its_zone(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers")
    camera = make_camera(90)
    walks = [[(3, 1 + step / 20), (2.5, step / 20 - 2), (-3, step / 20)] for step in range(5)]
    write_video(tmp_path / "clip.mp4", [render_posts(camera, positions) for positions in walks])
    monkeypatch.chdir(tmp_path)
    load = partial(barreleye.load, find_posts)
    monkeypatch.setattr(barreleye, "load", lambda name, **options: load(**options))
    exec(read_code_blocks("tracking.md", "python")[-1], {})
    assert capsys.readouterr().out == "2 people were in the zone\n"


def test_the_example_grid_is_valid(tmp_path):
    (path := tmp_path / "grid.yaml").write_text(read_code_blocks("sweeps.md", "yaml")[0])
    assert len(build_cells(read_grid(path), [], {}, path)) == 12


def test_every_recipe_key_is_explained():
    page = (ROOT / "docs/training.md").read_text()
    keys = set(yaml.safe_load(Recipe().to_yaml())) - {"format", "model", "init", "rename"}
    assert [key for key in keys if f"`{key}" not in page] == []


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, target, anchor)


@pytest.mark.parametrize("page", ["../README", "python", "cameras", "dewarp", "tracking"])
def test_the_python_of_a_guide_runs(page, docs_workspace):
    examples = [
        block for block in read_code_blocks(f"{page}.md", "python") if "ByteTrack" not in block
    ]
    assert examples
    for example in examples:
        exec(example, {})
