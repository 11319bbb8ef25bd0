"""The cache key of a cell: a digest of everything that its result depends on."""

import hashlib
from functools import cache
from pathlib import Path

from barreleye.structures import Dataset
from barreleye.training.recipe import Recipe
from barreleye.training.splits import compute_dataset_digest

# These change no result.
_IGNORED_KEYS = {"num_workers", "cuda_graphs", "logger"}


@cache
def compute_code_digest() -> str:
    """Hash the package's source, since a version number would miss local edits."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def compute_data_digest(*datasets: Dataset) -> str:
    """Hash the images, the labels, and the calibration files that come with them."""
    paths = {s.calibration for dataset in datasets for s in dataset.samples if s.calibration}
    calibrations = sorted(_hash_file(str(path)) or "" for path in paths)
    return "".join([*map(compute_dataset_digest, datasets), *calibrations])


def compute_cell_key(recipe: Recipe, data_digest: str) -> str:
    """Files count by their content, not their path; a rig also by the files that it names."""
    settings = {k: v for k, v in recipe.get_settings().items() if k not in _IGNORED_KEYS}
    settings |= {key: _hash_file(settings[key]) for key in ("init", "lens", "rig")}
    cameras = [(c.lens, c.pose, _hash_file(str(c.mask_file))) for c in recipe.get_cameras()]
    # A key that is not set is inherited from `init`, or derived, so it differs from its default.
    inheritable = {"head", "rays", "crossing", "ray_branch", "prompt", "freeze_batch_norm"}
    explicit_keys = sorted(inheritable & recipe.model_fields_set)
    text = repr((settings, explicit_keys, cameras, data_digest, compute_code_digest()))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _hash_file(name: str | None) -> str | None:
    """Hash a file or a run directory's weights. Any other `name` is returned as it is."""
    if name is None or not Path(name).exists():
        return name
    path, digest = Path(name), hashlib.sha256()
    for file_path in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        with file_path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
