"""The model that a run starts from, and the pretrained baseline that it is compared with."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from barreleye.detectors.registry import DETECTORS, find_named_detector
from barreleye.errors import BarreleyeError
from barreleye.geometry.anchors import fit_anchors
from barreleye.models.distillation import build_neck_teacher
from barreleye.models.model import DetectionModel
from barreleye.models.pretrained import (
    count_class_outputs,
    get_inherited_outputs,
    get_pretrained_names,
    read_backbone_state,
    read_weights,
    transfer_weights,
)
from barreleye.models.registry import get_family, resolve_model_name
from barreleye.progress import log
from barreleye.structures import Architecture, ClassMatcher, Dataset, ModelSpec
from barreleye.structures.classes import describe_match
from barreleye.training.prompts import build_prompt_spec
from barreleye.training.recipe import RANDOM_INIT, Recipe, TrainingView
from barreleye.training.run_directory import RunDirectory

DEFAULT_MODEL = "yolox-nano"
OPTIONAL_LAYERS = ("deformable", "coordinate_attention", "slim_neck")


class PretrainedWeights(NamedTuple):
    """A whole `detector`, the state dict of a `backbone`, or neither."""

    path: Path | None = None
    detector: DetectionModel | None = None
    backbone: dict[str, torch.Tensor] | None = None

    def get_split_assignment(self) -> dict[str, str]:
        """Return the split of each image that the weights' own runs used, by fingerprint."""
        if not (self.path and self.detector and (spec := self.detector.spec).trained_on):
            return {}
        validated_on = RunDirectory(self.path.parent).read_split("val")
        splits = {"val": validated_on, "test": spec.test_part, "train": spec.trained_on}
        return {fingerprint: split for split, images in splits.items() for fingerprint in images}


class InitialModel(NamedTuple):
    model: DetectionModel
    pretrained: frozenset[str]  # names of the tensors that use the base learning rate
    teacher: DetectionModel | None = None  # whose neck is distilled into a new slim neck


def find_weights_file(recipe: Recipe, model_name: str) -> Path | None:
    """Return None for random weights, and for a backbone that downloads its own."""
    if recipe.tuning == "scratch" or recipe.init == RANDOM_INIT:
        return None
    if record := find_named_detector(recipe.init) if recipe.init else DETECTORS.get(model_name):
        return record.fetch_trainable_weights()
    if recipe.init:
        path = Path(recipe.init)
        return RunDirectory(path).get_exported_weights() if path.is_dir() else path
    if (family := get_family(model_name)).load_backbone:
        return None
    raise BarreleyeError(
        f"--tuning {recipe.tuning} needs pretrained weights, and those of {recipe.model} are not "
        f"downloaded automatically. Pass {family.describe_weights(model_name)} with --init, "
        "or use --tuning scratch"
    )


def read_pretrained_weights(recipe: Recipe) -> PretrainedWeights:
    name = resolve_model_name(recipe.model or DEFAULT_MODEL)
    path = find_weights_file(recipe, name)
    backbone = read_backbone_state(path) if path and get_family(name).load_backbone else None
    if path is None or backbone is not None:
        if recipe.tuning in ("zero-shot", "prompt") and recipe.init != RANDOM_INIT:
            raise BarreleyeError(
                f"--tuning {recipe.tuning} needs a pretrained head, and {name} has only a backbone"
            )
        return PretrainedWeights(path, None, backbone)
    detector = read_weights(path)
    if recipe.model is not None and name != (stored_name := detector.spec.architecture.name):
        raise BarreleyeError(f"{path} contains {stored_name}, but --model is {recipe.model}")
    return PretrainedWeights(path, detector)


def match_class_outputs(
    recipe: Recipe, dataset: Dataset, source: DetectionModel | None, *, verbose: bool = False
) -> list[list[int]]:
    """Return, for each class of `dataset`, the class outputs of `source` that initialize it."""
    if source is None:
        return [[] for _ in dataset.names]
    matches = ClassMatcher(recipe.rename).find_source_classes(source.spec.classes, dataset.names)
    if verbose:
        log.info("Classes: %s", describe_match(source.spec.classes, dataset.names, matches))
    return get_inherited_outputs(source.spec, matches)


def build_baseline_model(
    recipe: Recipe, dataset: Dataset, source: DetectionModel, view: TrainingView
) -> DetectionModel:
    """Return the pretrained detector with the dataset's classes, and none of the new layers."""
    class_outputs, architecture = (
        match_class_outputs(recipe, dataset, source),
        source.spec.architecture,
    )
    changes: dict[str, Any] = {"kinds": count_class_outputs(class_outputs)}
    if view == "raw" and architecture.head == "box" != recipe.head:
        changes |= {"head": "residual", "rays": recipe.rays}  # the same boxes, with their ellipses
    keeps_prompt = view == "raw" and source.spec.size == recipe.image_size
    spec = ModelSpec(
        architecture=architecture.model_copy(update=changes),
        classes=dataset.names,
        size=recipe.image_size,
        view=view,
        prompt=source.spec.prompt if keeps_prompt else None,
        trained_on=source.spec.trained_on,
    )
    transfer_weights(source, model := DetectionModel(spec), class_outputs)
    return model.eval()


def has_requested_architecture(baseline: ModelSpec, requested: ModelSpec) -> bool:
    """Return whether exporting `baseline` instead of `requested` would drop no layer or prompt.

    An untrained residual head predicts the ellipse in its box, so it equals a box head.
    """
    actual, expected = baseline.architecture, requested.architecture
    is_default_head = (actual.head, expected.head) == ("box", "residual")
    fields = [*OPTIONAL_LAYERS, *([] if is_default_head else ["head", "rays"])]
    has_same_layers = all(getattr(actual, field) == getattr(expected, field) for field in fields)
    return has_same_layers and baseline.prompt == requested.prompt


def build_initial_model(
    recipe: Recipe, dataset: Dataset, weights: PretrainedWeights | None = None
) -> InitialModel:
    """Return the model at step 0."""
    path, source, backbone_state = weights or read_pretrained_weights(recipe)
    class_outputs = match_class_outputs(recipe, dataset, source, verbose=True)
    spec = _build_spec(recipe, dataset, source.spec if source else None, class_outputs)
    torch.manual_seed(recipe.seed)
    model = DetectionModel(spec)
    if model.prompt:
        model.prompt.reset_parameters(recipe.prompt_init)
    if source is not None:
        copied_names = transfer_weights(source, model, class_outputs)
        _log_transferred_fractions(model, copied_names)
        # A regularizer that holds the weights near their initial values rules out a higher rate.
        is_regularized = recipe.tuning == "l2sp" or recipe.lwf_weight > 0
        has_polygons = any(sample.objects.has_polygon.any() for sample in dataset.samples)
        names = get_pretrained_names(
            source, model, copied_names, has_polygons and not is_regularized
        )
        return InitialModel(model, names, build_neck_teacher(source, model, class_outputs))
    backbone, load_backbone = (
        model.network.backbone,
        get_family(spec.architecture.name).load_backbone,
    )
    is_pretrained = recipe.init == RANDOM_INIT
    if load_backbone and recipe.tuning != "scratch" and not is_pretrained:
        is_pretrained = load_backbone(backbone, backbone_state, path or "the hub")
        if not is_pretrained:
            log.info("%s has no pretrained weights, so it trains from scratch.", recipe.model)
    return InitialModel(model, frozenset(model.get_tensor_names(backbone) if is_pretrained else ()))


def _log_transferred_fractions(model: DetectionModel, copied_names: set[str]) -> None:
    fractions = []
    for part in ("backbone", "neck", "head"):
        parameters = dict(model.network.get_submodule(part).named_parameters(f"network.{part}"))
        copied = sum(tensor.numel() for name, tensor in parameters.items() if name in copied_names)
        total = sum(tensor.numel() for tensor in parameters.values())
        fractions.append(f"{copied / total:.0%} of the {part}")
    log.info("Transferred %s.", ", ".join(fractions))


def _build_spec(
    recipe: Recipe, dataset: Dataset, source: ModelSpec | None, class_outputs: list[list[int]]
) -> ModelSpec:
    name = source.architecture.name if source else resolve_model_name(recipe.model or DEFAULT_MODEL)
    anchors: Any = (source and source.architecture.anchors) or get_family(name).default_anchors
    if anchors and recipe.anchors == "fit" and recipe.epochs != 0 and recipe.tuning != "prompt":
        anchors = fit_anchors(dataset.compute_scaled_box_sizes(recipe.image_size)).round(2).tolist()
    keys = ("head", "rays", "crossing", "ray_branch", *OPTIONAL_LAYERS)
    architecture = Architecture(
        name=name,
        kinds=count_class_outputs(class_outputs),
        anchors=anchors,
        **{key: getattr(recipe, key) for key in keys},
    )
    fingerprints = {sample.fingerprint for sample in dataset.samples if recipe.epochs != 0}
    return ModelSpec(
        architecture=architecture,
        classes=dataset.names,
        size=recipe.image_size,
        view="upright" if recipe.view == "upright" else "raw",
        prompt=build_prompt_spec(recipe, dataset, source.prompt if source else None),
        is_calibrated=bool(source and source.is_calibrated and recipe.ignored == "keep"),
        trained_on=tuple(sorted(fingerprints.union(source.trained_on if source else ()))),
    )
