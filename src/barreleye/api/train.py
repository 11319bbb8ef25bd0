"""`train`: fine-tune a detector, or resume a run."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from barreleye.datasets.reader import list_defined_splits
from barreleye.errors import BarreleyeError, require_extra
from barreleye.files import PathLike
from barreleye.structures import Dataset
from barreleye.training.recipe import (
    DEFAULT_EPOCHS,
    build_recipe,
    parse_assignments,
    read_settings,
)
from barreleye.training.run_directory import RunDirectory
from barreleye.training.splits import exclude_trained_images, load_splits

if TYPE_CHECKING:
    from barreleye.training.batches import Transform
    from barreleye.training.callbacks import Callback
    from barreleye.training.loss_terms import LossTerm


def train(
    data: PathLike | Dataset,
    output: PathLike,
    *,
    val: PathLike | Dataset | None = None,
    model: str | None = None,
    init: PathLike | None = None,
    tuning: str | None = None,
    prompt: str | None = None,
    view: str | None = None,
    lens: PathLike | float | None = None,
    mount: str | None = None,
    height: float | None = None,
    rig: PathLike | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    size: int | None = None,
    batch: int | None = None,
    lr: float | None = None,
    workers: int | None = None,
    seed: int | None = None,
    rename: Iterable[str] | None = None,
    logger: str | None = None,
    recipe: PathLike | None = None,
    set: Iterable[str] | Mapping[str, Any] | None = None,
    resume: bool = False,
    device: str = "auto",
    callbacks: Iterable["Callback"] = (),  # noqa: UP037  # `help` must work without torch
    loss_terms: Mapping[str, "LossTerm"] | None = None,  # noqa: UP037
    transform: "Transform | None" = None,  # noqa: UP037
    started: float | None = None,
) -> Path:
    """Train on `data`, and return the run directory, which `load`, `evaluate` and `export` take.

    val      the validation data; by default the data's own split, or a tenth of it
    model    the architecture: "yolox-nano" by default, or that of `init`
    init     the initial weights: a run, a model name or a file
    tuning   which tensors are trained, such as "ft" or "pt"
    prompt   a visual prompt, such as "frame:30"
    view     "raw" or "upright"; by default the one in which the initial weights score higher
    lens, mount, height, rig   the cameras, as for `load`
    epochs, minutes            the length; minutes count from `started`, a `time.monotonic()`
    size, batch, lr, workers   the keys image_size, batch_size, optimizer.learning_rate, num_workers
    seed, rename, logger       the recipe keys of those names
    recipe   a YAML file or the name of a bundled recipe; `set` overrides single keys
    resume   continue the run in `output`, or extend it
    device   "auto", "cpu", "cuda" or "cuda:N"
    callbacks   instances of `Callback`, called after the built-in ones
    loss_terms  functions `(model, batch, outputs) -> scalar tensor` by name, added to the loss
    transform   a function `(image, objects, rng) -> (image, objects)`, applied after augmentation

    The last three are not stored: pass them again with `resume`.

    >>> run = barreleye.train("labels.json", "run", minutes=20, mount="ceiling")
    >>> barreleye.load(run)("frame.jpg").labels
    """
    start_time = time.monotonic() if started is None else started
    options = {
        "model": model,
        "init": init and str(init),
        "tuning": tuning,
        "prompt": prompt,
        "view": view,
        "lens": None if lens is None else str(lens),
        "mount": mount,
        "height": height,
        "rig": rig and str(rig),
        "epochs": epochs,
        "minutes": minutes,
        "image_size": size,
        "batch_size": batch,
        "optimizer.learning_rate": lr,
        "num_workers": workers,
        "seed": seed,
        "rename": [rename] if isinstance(rename, str) else (rename and list(rename)) or None,
        "logger": logger,
    }
    layers = [
        read_settings(recipe) if recipe else {},
        parse_assignments(set),
        {key: value for key, value in options.items() if value is not None},
    ]
    if recipe:
        build_recipe(layers[0] | {"tuning": "ft"}, origin=recipe)  # an error then names the file
    run = RunDirectory(Path(output))
    require_extra("train", "train")
    with run.lock(resume):
        if resume:
            config = run.read_recipe(*layers)
        else:
            config = build_recipe(
                {"epochs": DEFAULT_EPOCHS, "view": "auto"}, *layers, origin="train"
            )
        config.get_cameras()  # rejects an invalid lens or rig before the data is read
        from barreleye.training.initial_model import read_pretrained_weights
        from barreleye.training.job import TrainingJob
        from barreleye.training.resume import load_resumed_splits, resolve_resumed_recipe

        extensions = (list(callbacks), loss_terms or {}, transform)
        if resume and run.checkpoint.exists():
            config = resolve_resumed_recipe(run, config)
            splits = load_resumed_splits(run, data, val, config)
            has_length = any(
                layer.get(k) is not None for layer in layers for k in ("epochs", "minutes")
            )
            job = TrainingJob(run, config, splits, device, start_time, *extensions)
            job.resume(run.read_recipe(), has_length)
            return run.path
        from barreleye.training.upright import UnknownCameraError

        if not isinstance(data, Dataset):
            list_defined_splits(data)  # rejects a wrong path before any weights are downloaded
        weights = read_pretrained_weights(config)
        previous = weights.get_split_assignment()
        splits = exclude_trained_images(load_splits(data, val, config, previous), previous)
        try:
            TrainingJob(run, config, splits, device, start_time, *extensions).start(weights)
        except UnknownCameraError as error:
            flags = " and ".join(f"--{option}" for option in error.missing)
            raise BarreleyeError(f"{error}. Give {flags}, or --rig; or use --view raw") from None
    return run.path
