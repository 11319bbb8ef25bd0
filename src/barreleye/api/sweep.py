"""`sweep`: train and score every cell of a grid, and write its table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from barreleye.api.evaluate import evaluate
from barreleye.api.train import train
from barreleye.errors import BarreleyeError, require_extra
from barreleye.files import PathLike
from barreleye.sweeps.grid import build_cells, read_grid
from barreleye.sweeps.table import Row, summarize_results, write_tables
from barreleye.training.recipe import RANDOM_INIT, parse_assignments


@dataclass
class Sweep:
    """`text` is the Markdown table, or for a dry run, the plan."""

    text: str
    rows: list[Row]
    failures: list[str]


def sweep(
    grid: PathLike,
    output: PathLike,
    *,
    data: PathLike | None = None,
    val: PathLike | None = None,
    init: str | Iterable[str] | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    frames: int | None = None,
    seeds: int | None = None,
    set: Iterable[str] | Mapping[str, Any] | None = None,
    device: str = "auto",
    dry_run: bool = False,
) -> Sweep:
    """Train and score each cell of a grid, and write its tables into `output`.

    grid       a YAML file, or the name of a bundled grid
    data, val  the datasets, instead of the grid's
    init       initial weights for all cells, or MODEL=WEIGHTS for one model
    epochs, minutes, seeds, set   override every cell
    frames     the maximum number of images, for a trial
    dry_run    only list the cells, and estimate the hours

    >>> print(barreleye.sweep("vp-table1", "tables", data="WoodScape", dry_run=True).text)
    """
    config, directory = read_grid(grid), Path(output)
    for option, count in (("--seeds", seeds), ("--frames", frames)):
        if count is not None and count < 1:
            raise BarreleyeError(f"{option} must be at least 1, got {count}")
    config = config.model_copy(update={"seeds": list(range(seeds))}) if seeds else config
    length = {"epochs": epochs, "minutes": minutes}
    overrides = [parse_assignments(set), {key: v for key, v in length.items() if v is not None}]
    cells = build_cells(config, overrides, _parse_inits(init), Path(grid))
    require_extra("train", "sweep")
    from barreleye.models.devices import select_device
    from barreleye.sweeps.estimate import format_plan
    from barreleye.sweeps.runner import plan_jobs, run_jobs
    from barreleye.training.defaults import require_valid_keys

    for cell in cells:
        if cell.recipe.model or not cell.recipe.init:  # otherwise `init` determines the model
            require_valid_keys(cell.recipe)
    torch_device = select_device(device)
    data, val = (data, val) if data else (config.data, val or config.val)
    if data is None and dry_run:
        return Sweep(
            format_plan(cells, [None] * len(cells), [False] * len(cells), torch_device), [], []
        )
    if data is None:
        raise BarreleyeError(f"{grid} names no data; add --data")
    jobs = plan_jobs(cells, data, val, directory, frames)
    if dry_run:
        completed = [job.result_path.exists() for job in jobs]
        return Sweep(
            format_plan(cells, [job.train for job in jobs], completed, torch_device), [], []
        )
    results = run_jobs(jobs, directory, partial(train, device=device), evaluate)
    rows = summarize_results(config, list(zip(cells, results, strict=True)))
    text = write_tables(directory, Path(grid).stem, config, rows, cells, jobs[0].train, jobs[0].val)
    return Sweep(text, rows, [result["error"] for result in results if result.get("failed")])


def _parse_inits(arguments: str | Iterable[str] | None) -> dict[str, str]:
    inits = {}
    for text in map(str, [arguments] if isinstance(arguments, str | Path) else arguments or ()):
        model, _, weights = ("", "", text) if Path(text).exists() else text.rpartition("=")
        if weights != RANDOM_INIT and not Path(weights).exists():
            raise BarreleyeError(f"--init {text}: no such file or directory")
        inits[model] = weights
    return inits
