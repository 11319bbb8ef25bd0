import csv
import json
import shutil
import statistics

import pytest
import yaml
from support import TINY

import barreleye
from barreleye import BarreleyeError
from barreleye.sweeps.grid import GRID_DIRECTORY, Grid, build_cells, read_grid
from barreleye.sweeps.runner import plan_jobs
from barreleye.training.defaults import require_valid_keys
from barreleye.training.recipe import list_bundled_files
from barreleye.training.run_directory import RunDirectory

GRID = {
    "set": TINY | {"model": "timm/test_resnet"},
    "seeds": [0, 1],
    "axes": {"prompt": {"=1+1": {"prompt": "frame:4"}, "<b>too wide": {"prompt": "frame:40"}}},
    "metrics": ["prompt_level", "box.ap50"],
    "published": {"box.ap50": [0.5, None]},
}


def write_grid(directory, **changes):
    (directory / "grid.yaml").write_text(yaml.safe_dump(GRID | changes, sort_keys=False))
    return directory / "grid.yaml"


@pytest.mark.usefixtures("final_export_only")
def test_a_sweep_survives_a_failed_cell_and_reuses_its_cells(garage, tmp_path, monkeypatch):
    monkeypatch.setattr("barreleye.sweeps.estimate._CPU_TIMING_SIZE", (64, 64))
    monkeypatch.setattr("barreleye.training.job.require_exportable", lambda model: None)
    grid, out = write_grid(tmp_path), tmp_path / "out"
    assert "4 runs to do" in barreleye.sweep(grid, out, data=garage, dry_run=True).text
    assert not out.exists()

    result = barreleye.sweep(grid, out, data=garage)
    assert (
        len(result.failures) == 2
        and "--prompt frame:40" in result.text
        and "\\<b\\>" in result.text
    )
    results = {path: path.stat().st_mtime_ns for path in out.glob("cells/*/result.json")}
    levels = [json.loads(path.read_text())["prompt_level"] for path in results]
    good, failed = csv.DictReader((out / "grid.csv").read_text().splitlines())
    assert (good["prompt"], good["box.ap50 published"], failed["seeds"]) == ("'=1+1", "0.5", "0")
    assert float(good["prompt_level mean"]) == pytest.approx(statistics.mean(levels))
    assert float(good["prompt_level spread"]) == pytest.approx(statistics.stdev(levels))

    assert barreleye.sweep(grid, out, data=garage).text == result.text
    assert results == {path: path.stat().st_mtime_ns for path in out.glob("cells/*/result.json")}
    for change in ({"frames": 2}, {"epochs": 2}):
        assert "done" not in barreleye.sweep(grid, out, data=garage, dry_run=True, **change).text


def test_a_sweep_rejects_a_directory_that_a_run_has_locked(garage, tmp_path, monkeypatch):
    monkeypatch.setattr("barreleye.sweeps.runner._LOCK_TIMEOUT", 0)
    with RunDirectory(tmp_path / "out").lock(), pytest.raises(BarreleyeError, match="in use"):
        barreleye.sweep(write_grid(tmp_path), tmp_path / "out", data=garage)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": [0]}, "seed is not a known key; did you mean seeds"),
        ({"axes": {"tunning": ["pt", "ft"]}}, "tunning is not a known key"),
        ({"axes": {"model": ["yolox-nano", "yolox-xl"]}}, "yolox-xl is unknown"),
        ({"axes": {"loss.iou": ["ciou", "eiou"]}}, "does not use the key loss.iou"),
        ({"special": {"nothing": {}}}, "names no cell"),
        ({"published": {"box.ap50": [1]}}, "needs 2 values"),
    ],
)
def test_an_error_in_a_grid_fails_before_the_first_run(garage, tmp_path, change, message):
    with pytest.raises(BarreleyeError, match=message):
        barreleye.sweep(write_grid(tmp_path, **change), tmp_path / "out", data=garage)
    assert not (tmp_path / "out").exists()


def test_the_papers_tables_agree_wherever_they_report_the_same_run():
    values = {}
    for name, path in list_bundled_files(GRID_DIRECTORY).items():
        grid = read_grid(name)
        cells = build_cells(grid, [], {}, path)
        for cell, value in zip(cells, grid.published.get("polygon.paper_miou", ()), strict=False):
            require_valid_keys(cell.recipe)
            assert values.setdefault(cell.recipe.to_yaml(), value) == value, (name, cell.row)
    assert len(values) > 60


def test_each_lens_rig_and_image_has_its_own_cell(garage, tmp_path):
    data = shutil.copytree(garage, tmp_path / "data")
    rig_path, names = tmp_path / "rig.yaml", []

    def add_cell_names(axes):
        cells = build_cells(Grid(set=TINY, axes=axes), [], {}, tmp_path / "grid.yaml")
        names.extend(
            job.directory.name for job in plan_jobs(cells, data, None, tmp_path / "o", None)
        )

    add_cell_names({"lens": [150, 220]})
    for degrees in (150, 220):
        rig_path.write_text(f"cameras: [{{lens: {degrees}}}]")
        add_cell_names({"rig": [str(rig_path)]})
    shutil.copy(data / "train/0001.jpg", data / "val/0001.jpg")
    add_cell_names({"lens": [150]})
    assert len(set(names)) == 5
