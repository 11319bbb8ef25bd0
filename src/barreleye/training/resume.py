"""Checking that `--resume` has the recipe and the images that the run was saved with."""

from barreleye.errors import BarreleyeError
from barreleye.files import PathLike
from barreleye.structures import Dataset
from barreleye.training.checkpoint import read_checkpoint
from barreleye.training.defaults import disable_mixing_for_prompt, get_unused_keys
from barreleye.training.recipe import Recipe
from barreleye.training.run_directory import RunDirectory
from barreleye.training.splits import DataSplits, get_split, load_splits

_CHANGEABLE_KEYS = frozenset(
    {"epochs", "minutes", "early_stopping_rounds", "val_interval"}
    | {"num_workers", "precision", "cuda_graphs", "logger"}
    | {"init", "lens", "rig"}  # paths, which may have moved
)


def resolve_resumed_recipe(run: RunDirectory, requested: Recipe) -> Recipe:
    """Return `requested`, unless it changes a key that affects the optimization."""
    stored = run.read_recipe()
    if requested.view == "auto":
        requested = requested.with_overrides({"view": stored.view})
    if stored.val_fraction is None:  # the data has its own validation split
        requested = requested.with_overrides({"val_fraction": None})
    requested = disable_mixing_for_prompt(requested)
    ignored_keys = _CHANGEABLE_KEYS | get_unused_keys(stored.model or "")
    images_per_step = {
        recipe.batch_size * recipe.grad_accum_steps for recipe in (stored, requested)
    }
    if len(images_per_step) == 1:
        ignored_keys |= {"batch_size", "grad_accum_steps"}
    before, after = stored.get_settings(), requested.get_settings()
    for key in before | after:
        if key not in ignored_keys and before.get(key) != after.get(key):
            raise BarreleyeError(
                f"{run.path} was trained with {key} {before.get(key)}, not {after.get(key)}. "
                f"To change it, start a new run with --init {run.path}"
            )
    return requested


def load_resumed_splits(
    run: RunDirectory, data: PathLike | Dataset, val: PathLike | Dataset | None, recipe: Recipe
) -> DataSplits:
    """Load the splits, and reject other training or validation images than the run's."""
    splits = load_splits(data, val, recipe, run.read_split_assignment())
    # Images that the initial weights were trained on were excluded from the validation split.
    spec = read_checkpoint(run.checkpoint).spec
    assignment = dict.fromkeys(spec.trained_on if spec else (), "train")
    assignment |= dict.fromkeys(run.read_split("val"), "val")
    included = (sample for sample in splits.val.samples if get_split(sample, assignment) != "train")
    splits = splits._replace(val=splits.val.with_samples(included))
    for split, description, dataset in (
        ("train", "trained", splits.train),
        ("val", "validated", splits.val),
    ):
        stored = run.read_split(split)
        assignment = dict.fromkeys(stored, split)
        if len(stored) != len(dataset) or not all(
            get_split(s, assignment) for s in dataset.samples
        ):
            raise BarreleyeError(
                f"{run.path} was {description} on other images. Give the same DATA and --val, "
                f"or start a new run with --init {run.path}"
            )
    return splits
