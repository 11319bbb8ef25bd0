"""A YAML grid, its cells, and the cache key of each cell's result."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import shapely
from pydantic import Field, ValidationError, field_validator, model_validator

from barreleye.errors import BarreleyeError, format_validation_error
from barreleye.files import PathLike
from barreleye.structures import Dataset
from barreleye.structures.spec import Strict
from barreleye.training.recipe import DEFAULT_EPOCHS, Recipe, compose, read_settings, shipped

Settings = dict[str, Any]
Metric = Literal[
    "box.ap50",
    "box.ap",
    "box.precision",
    "box.recall",
    "box.f1",
    "box.mean_iou",
    "box.paper_miou",
    "polygon.ap50",
    "polygon.ap",
    "polygon.precision",
    "polygon.recall",
    "polygon.f1",
    "polygon.mean_iou",
    "polygon.paper_miou",
    "parameters",
    "tunable_parameters",
    "prompt_parameters",
    "prompt_level",
    "seconds",
    "milliseconds",
]
SHIPPED = Path(__file__).parent / "grids"
_MAX_CELLS = 10_000
_PACKAGES = ("geometry", "structures", "detectors", "pipeline", "evaluation", "models", "training")


class Grid(Strict):
    """docs/sweeps.md explains each key."""

    title: str = ""
    data: str | None = None
    val: str | None = None
    recipe: str | None = None
    set: Settings = Field(default_factory=dict)
    seeds: list[int] = Field([0], min_length=1)
    axes: dict[str, dict[str, Settings]] = Field(min_length=1)
    special: dict[str, Settings] = Field(default_factory=dict)
    metrics: list[Metric] = Field(["box.ap50", "polygon.ap50"], min_length=1)
    published: dict[Metric, list[float | None]] = Field(default_factory=dict)
    notes: dict[str, str] = Field(default_factory=dict)

    @field_validator("axes", mode="before")
    @classmethod
    def _labelled(cls, axes: Any) -> Any:
        """`tuning: [pt, ft]` is short for `tuning: {pt: {tuning: pt}, ft: {tuning: ft}}`."""
        if not isinstance(axes, dict):
            return axes
        for key, axis in axes.items():
            if not axis or not isinstance(axis, list | dict):
                raise ValueError(f"{key} must be a list of values, or labels with their settings")
        return {
            key: {str(value): {key: value} for value in axis}
            if isinstance(axis, list)
            else {str(label): settings or {} for label, settings in axis.items()}
            for key, axis in axes.items()
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        count = len(self.seeds)
        for axis in self.axes.values():
            count *= len(axis)
        if count > _MAX_CELLS:
            raise ValueError(f"{count:,} runs are past the limit of {_MAX_CELLS:,}")
        rows = self.rows()
        for metric, figures in self.published.items():
            if len(figures) != len(rows) or metric not in self.metrics:
                raise ValueError(f"published.{metric} needs {len(rows)} figures, and its metric")
        for name in (*self.special, *self.notes):
            if not any(applies(name, row) for row in rows):
                raise ValueError(f"{name!r} names no cell of the axes")
        return self

    def rows(self) -> list[tuple[str, ...]]:
        """Each combination of labels, with the last axis changing fastest."""
        return list(product(*self.axes.values()))


def applies(name: str, row: Sequence[str]) -> bool:
    """Whether a row has all the labels in `name`, which joins them with " & "."""
    return set(name.split(" & ")) <= set(row)


class Cell(NamedTuple):
    """One run. `changes` are the grid's settings that the caller has replaced."""

    row: tuple[str, ...]
    recipe: Recipe
    changes: tuple[str, ...]


def read_grid(source: PathLike) -> Grid:
    """The files that a grid names are found from its folder."""
    try:
        grid = Grid.model_validate(read_settings(source, SHIPPED))
    except ValidationError as error:
        raise BarreleyeError(f"{source}: {format_validation_error(error)}") from None
    folder = Path(source).parent
    named = {"data": grid.data, "val": grid.val}
    if grid.recipe not in shipped():
        named["recipe"] = grid.recipe
    return grid.model_copy(update={key: str(folder / path) for key, path in named.items() if path})


def grid_cells(
    grid: Grid, overrides: Sequence[Mapping[str, Any]], inits: Mapping[str, str], origin: Path
) -> list[Cell]:
    """`inits` gives each model's starting weights; those under "" serve all other models."""
    base = [{"epochs": DEFAULT_EPOCHS}, read_settings(grid.recipe) if grid.recipe else {}, grid.set]
    cells = []
    for seed, row in product(grid.seeds, grid.rows()):
        layers = [
            *base,
            *(axis[label] for axis, label in zip(grid.axes.values(), row, strict=True)),
        ]
        layers += [extra for name, extra in grid.special.items() if applies(name, row)]
        # A sweep reports the last weights, so its validation frames choose nothing.
        shift = next((layer["seed"] for layer in reversed(layers) if "seed" in layer), 0)
        fixed = {
            "seed": seed + shift if isinstance(shift, int) else shift,
            "keep": "last",
            "validation": False,
            "init": None,
        }
        where = f"{origin}: {', '.join(row)}"
        planned = compose(*layers, fixed, origin=where)
        recipe = compose(*layers, *overrides, fixed, origin=where)
        changes = tuple(key for key, value in recipe if value != getattr(planned, key))
        init = next((layer["init"] for layer in reversed(layers) if "init" in layer), None)
        init = init and (init if init == "random" else str(origin.parent / str(init)))
        for given in overrides:
            init = given.get("init", init)
        init = inits.get(recipe.model or "", inits.get("", init))
        if recipe.tuning != "scratch":
            recipe = recipe.model_copy(update={"init": init})
        if recipe.prompt == "none":  # cells that differ only in an unused setting are one run
            unused = ("prompt_start", "prompt_optimiser", "lens")
            recipe = recipe.model_copy(update={key: getattr(Recipe(), key) for key in unused})
        cells.append(Cell(row, recipe, changes))
    return cells


@cache
def code_version() -> str:
    """A digest of the source that trains and scores: a version number would miss local edits."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for name in _PACKAGES for path in (root / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def data_version(dataset: Dataset) -> str:
    digest = hashlib.sha256(repr(dataset.names).encode())
    for sample in dataset.samples:
        objects = sample.objects
        digest.update(sample.fingerprint.encode())
        digest.update(
            objects.boxes.tobytes() + objects.classes.tobytes() + objects.ignore.tobytes()
        )
        digest.update(shapely.get_coordinates(objects.outlines).tobytes())
    return digest.hexdigest()[:12]


def _file_digest(name: str | None) -> str | None:
    """A file counts by what it holds, not by where it lies."""
    if name is None or not Path(name).exists():
        return name
    path, digest = Path(name), hashlib.sha256()
    for part in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        with part.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def cell_key(recipe: Recipe, data: str) -> str:
    """A digest of all that a result depends on: the recipe, the data and the code."""
    files = {"init": _file_digest(recipe.init), "lens": _file_digest(recipe.lens), "workers": None}
    text = recipe.model_copy(update=files).model_dump_json() + data + code_version()
    return hashlib.sha256(text.encode()).hexdigest()[:16]
