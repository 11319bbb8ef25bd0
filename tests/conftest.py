import gc
import hashlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings
from support import TINY

import barreleye
from barreleye.cli import main
from barreleye.datasets.demo_scene import write_garage
from barreleye.detectors.downloads import DETR, DownloadError, fetch_detr_weights
from barreleye.files import write_file

os.environ["OMP_NUM_THREADS"] = "1"  # pytest-xdist starts one test process for each core
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or every full collection traverses the objects of torch and the test modules


def skip_intermediate_exports(monkeypatch):
    """Make a training run export model.onnx only when it has finished. Each export takes 1.5 s."""
    from barreleye.training.run_writer import RunWriter

    export_model = RunWriter._export_model

    def export_if_finished(writer, trainer, is_best):
        if trainer.is_finished:
            export_model(writer, trainer, is_best)

    monkeypatch.setattr(RunWriter, "_export_model", export_if_finished)


@pytest.fixture
def final_export_only(monkeypatch):
    skip_intermediate_exports(monkeypatch)


@pytest.fixture
def fast_saves(monkeypatch):
    """Replace the ONNX export by a digest of the weights, and the report by its subtitle."""

    def hash_weights(model):
        tensors = model.state_dict().values()
        return hashlib.sha256(b"".join(t.cpu().numpy().tobytes() for t in tensors)).digest()

    monkeypatch.setattr("barreleye.training.job.require_exportable", lambda model: None)
    monkeypatch.setattr("barreleye.training.run_writer.export_onnx", hash_weights)
    monkeypatch.setattr(
        "barreleye.training.run_writer.write_report",
        lambda path, *_, subtitle: write_file(path, subtitle),
    )


@pytest.fixture
def small_probe_size(monkeypatch):
    monkeypatch.setattr("barreleye.camera.tilt_estimation._PROBE_VIEW_SIZE", 320)


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party data and weights, which are not part of the project."""
    directory = Path(os.environ.get("BARRELEYE_SHARED", Path(__file__).parents[2] / "shared"))
    if not (directory / "data").is_dir():
        pytest.skip(f"the outside data and weights are not in {directory}")
    return directory


@pytest.fixture(scope="session")
def nano(shared):
    return shared / "models" / "yolox_nano.onnx"


@pytest.fixture(scope="session")
def garage(tmp_path_factory):
    directory = tmp_path_factory.mktemp("garage")
    write_garage(directory, "train", 8, 0)
    write_garage(directory, "val", 3, 1)
    return directory


@pytest.fixture(scope="session")
def run(garage, tmp_path_factory):
    """A finished one-epoch training run with a prompt; its accuracy is near zero."""
    directory = tmp_path_factory.mktemp("runs") / "run"
    with pytest.MonkeyPatch.context() as monkeypatch:
        skip_intermediate_exports(monkeypatch)
        return barreleye.train(garage, directory, prompt="frame:8", set=TINY)


@pytest.fixture(autouse=True)
def _isolated(caplog, monkeypatch, tmp_path_factory):
    log = logging.getLogger("barreleye")
    log.handlers, log.propagate = [], True
    caplog.set_level(logging.INFO, "barreleye")
    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as result:
            main([str(argument) for argument in arguments])
        return CommandResult(result.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def detr():
    try:
        fetch_detr_weights()
    except DownloadError as error:
        pytest.skip(str(error))
    return DETR


@pytest.fixture(scope="module")
def browser():
    from service.live import launch_chromium

    sync_api = pytest.importorskip("playwright.sync_api")
    sync_api.expect.set_options(timeout=90_000)
    with sync_api.sync_playwright() as playwright:
        try:
            browser = launch_chromium(playwright)
        except sync_api.Error as error:
            pytest.skip(f"Chromium cannot be started: {error.message.splitlines()[0]}")
        yield browser
