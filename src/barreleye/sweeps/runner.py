"""Training and scoring the cells of a grid. Several processes may share one output directory."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from filelock import FileLock, Timeout

from barreleye.errors import BarreleyeError, format_list, summarize_error
from barreleye.files import (
    PathLike,
    lock_directory,
    read_json,
    require_output_directory,
    write_json,
)
from barreleye.models.registry import get_family
from barreleye.progress import log
from barreleye.structures import Dataset
from barreleye.sweeps.cache import compute_cell_key, compute_data_digest
from barreleye.sweeps.grid import Cell, Metric
from barreleye.sweeps.table import Result
from barreleye.training.initial_model import DEFAULT_MODEL
from barreleye.training.run_directory import RunDirectory, is_directory_empty
from barreleye.training.splits import load_splits

_LOCK_TIMEOUT = 3  # seconds


class CellJob(NamedTuple):
    """`val` is the test split, if the recipe has one."""

    cell: Cell
    train: Dataset
    val: Dataset
    directory: Path

    @property
    def result_path(self) -> Path:
        return self.directory / "result.json"


def plan_jobs(
    cells: Sequence[Cell],
    data: PathLike,
    val: PathLike | None,
    output: Path,
    max_images: int | None,
) -> list[CellJob]:
    require_output_directory(output)
    _require_sweep_directory(output)
    jobs, loaded = [], {}
    for cell in cells:
        recipe = cell.recipe
        key = (recipe.rename, recipe.val_fraction, recipe.test_fraction, recipe.split_seed)
        if key not in loaded:
            # With validation on, the held-out images are certain to have a label.
            needs_labels = {"validation": recipe.val_fraction != 0}
            splits = load_splits(data, val, recipe.with_overrides(needs_labels))
            parts = [_subsample(d, max_images) for d in (splits.train, splits.test or splits.val)]
            loaded[key] = (parts[0], parts[1], compute_data_digest(*parts))
        train, held_out, digest = loaded[key]
        directory = output / "cells" / compute_cell_key(recipe, digest)
        jobs.append(CellJob(cell, train, held_out, directory))
    return jobs


def run_jobs(
    jobs: Sequence[CellJob],
    output: Path,
    train: Callable[..., Path],
    evaluate: Callable[..., dict[str, Any]],
) -> list[Result]:
    """Skip the cells that another process has locked, and then wait for them."""
    with lock_directory(output, _LOCK_TIMEOUT):
        _require_sweep_directory(output)
        (output / "cells").mkdir(exist_ok=True)
    results: dict[Path, Result] = {}
    for timeout in (0, -1):
        for number, job in enumerate(jobs, 1):
            if job.directory in results:
                continue
            job.directory.mkdir(parents=True, exist_ok=True)
            try:
                with FileLock(job.directory / "lock", timeout=timeout):
                    status = ": done" if job.result_path.exists() else ""
                    log.info("[%d/%d] %s%s", number, len(jobs), job.cell.name, status)
                    results[job.directory] = _run_job(job, train, evaluate)
            except Timeout:
                continue
    return [results[job.directory] for job in jobs]


def _run_job(
    job: CellJob, train: Callable[..., Path], evaluate: Callable[..., dict[str, Any]]
) -> Result:
    recipe, run = job.cell.recipe, RunDirectory(job.directory / "run")
    if job.result_path.exists():
        return dict(read_json(job.result_path))
    has_only_backbone = get_family(recipe.model or DEFAULT_MODEL).load_backbone and not recipe.init
    if recipe.tuning == "zero-shot" and has_only_backbone:
        return {"error": "not run: only the backbone is pretrained"}
    try:
        if not run.read_summary().get("finished"):
            settings = recipe.get_settings(explicit_only=True)
            train(job.train, run.path, val=job.val, set=settings, resume=run.recipe.exists())
        summary = run.read_summary()
        cameras = {key: getattr(recipe, key) for key in ("lens", "mount", "height", "rig")}
        metrics = evaluate(run.path, job.val, job.directory, overwrite=True, **cameras)
        if unreadable := summary["unreadable"] + metrics["unreadable"]:
            raise BarreleyeError(format_list(unreadable, 1))
    except Exception as error:  # one cell's failure, such as out of memory, must not end the rest
        log.error("%s failed: %s", job.cell.name, error)
        return {"error": f"failed: {summarize_error(error)}", "failed": True}
    result: dict[str, Any] = {"cell": job.cell.name}
    for metric in get_args(Metric):
        shape, dot, key = metric.partition(".")
        result[metric] = (metrics[shape] or {}).get(key) if dot else (summary | metrics)[metric]
    write_json(job.result_path, result)
    return result


def _require_sweep_directory(directory: Path) -> None:
    if not is_directory_empty(directory) and not (directory / "cells").is_dir():
        raise BarreleyeError(f"{directory} is not empty and contains no sweep; change -o")


def _subsample(dataset: Dataset, max_count: int | None) -> Dataset:
    indices = np.sort(np.random.default_rng(0).permutation(len(dataset))[:max_count])
    return dataset.with_samples(dataset[index] for index in indices)
