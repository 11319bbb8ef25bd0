"""`demo`: the end-to-end workflow on a synthetic dataset, with no download."""

from pathlib import Path
from typing import Any

from barreleye.api.detect import detect
from barreleye.api.evaluate import evaluate
from barreleye.api.export import export
from barreleye.api.track import track
from barreleye.api.train import train
from barreleye.datasets.demo_scene import FOV, write_garage, write_garage_video
from barreleye.errors import require_extra
from barreleye.files import PathLike, write_json
from barreleye.progress import log
from barreleye.reports.page import write_report
from barreleye.training.recipe import build_recipe
from barreleye.training.run_directory import RunDirectory

_FRAMES_PER_SPLIT = {"train": 240, "val": 20, "test": 60}
_EXAMPLE_IMAGE_COUNT = 12


def demo(output: PathLike, *, minutes: float = 2.5) -> dict[str, Any]:
    """Render a synthetic dataset, then train, detect, track and evaluate on it.

    `output` is the output directory, and `minutes` the training time budget. Returns the metrics on
    the test split, which is used for neither training nor checkpoint selection.

    >>> barreleye.demo("demo")["polygon"]["ap50"]
    """
    directory = Path(output)
    require_extra("train", "the demo")
    build_recipe({"minutes": minutes}, origin="demo")
    with RunDirectory(directory).lock():
        return _run_demo(directory, minutes)


def _run_demo(directory: Path, minutes: float) -> dict[str, Any]:
    log.info("Rendering a synthetic parking garage dataset into %s", directory / "data")
    labels = {
        split: write_garage(directory / "data", split, frame_count, seed)
        for seed, (split, frame_count) in enumerate(_FRAMES_PER_SPLIT.items())
    }
    run = train(
        labels["train"], directory / "run", val=labels["val"], recipe="demo", minutes=minutes
    )
    model = export(run, directory / "model.onnx")
    image_paths = sorted((directory / "data" / "test").iterdir())[:_EXAMPLE_IMAGE_COUNT]
    detect(image_paths, directory / "detections", model=model)
    clip = directory / "data" / "aisle.mp4"
    rig = write_garage_video(clip)
    track(clip, directory / "tracks", model=model, rig=rig)
    metrics = evaluate(model, labels["test"], lens=FOV)
    write_json(directory / "metrics.json", metrics)
    history = RunDirectory(run).read_summary()["history"]
    description = "Evaluated on synthetic test frames that were not used for training."
    write_report(
        directory / "report.html", "The barreleye demo", metrics, history, subtitle=description
    )
    return metrics
