"""Components for users' own training code: models, extension points, ray targets and anchors."""

# Keeps `help()` working on signatures whose torch types are imported only for type checking.
from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import shapely
from numpy.typing import ArrayLike
from pydantic import ValidationError

from barreleye.detectors.registry import find_named_detector
from barreleye.errors import BarreleyeError, format_validation_error, require_choice, require_extra
from barreleye.files import PathLike
from barreleye.geometry import anchors
from barreleye.geometry.polygons import convert_mask_to_polygon, make_polygon_array
from barreleye.geometry.rays import Crossing, convert_polygons_to_rays, convert_rays_to_points
from barreleye.structures import Architecture, ClassMatcher, ModelSpec

if TYPE_CHECKING:
    import torch

    from barreleye.models.losses import LossFunction
    from barreleye.models.model import DetectionModel

_ARCHITECTURE_OPTIONS = sorted(Architecture.model_fields.keys() - {"name", "kinds"})


def encode_rays(
    mask_or_vertices: ArrayLike, ray_count: int = 24, crossing: Crossing = "farthest"
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2,) center of a shape's bounding box, and the (ray_count,) radii from there.

    Ray 0 points along +x, and the others follow clockwise in the image.

    mask_or_vertices  an (H, W) mask, or the (K, 2) x and y of a polygon's vertices; a mask that is
                      2 pixels wide must be bool
    ray_count         from 4 to 360
    crossing          "farthest" ends a ray at the last edge it crosses, "first" at its first exit

    >>> barreleye.encode_rays([(0, 0), (8, 0), (8, 4), (0, 4)], ray_count=4)
    (array([4., 2.]), array([4., 2., 4., 2.]))
    """
    require_choice("crossing", crossing, get_args(Crossing))
    _require_integer("ray_count", ray_count, 4, 360)
    values = _to_finite_array("mask_or_vertices", mask_or_vertices)
    if values.ndim != 2:
        raise BarreleyeError(
            f"mask_or_vertices must have shape (H, W) or (K, 2), got {values.shape}"
        )
    if values.shape[1] != 2 or values.dtype == bool:
        if not values.any():
            raise BarreleyeError(f"The mask of shape {values.shape} has no nonzero pixel")
        polygon = convert_mask_to_polygon(values)
    elif len(values) < 3:
        raise BarreleyeError(f"A polygon needs at least 3 vertices, got shape {values.shape}")
    else:
        polygon = shapely.Polygon(values)
    centers, radii = convert_polygons_to_rays(make_polygon_array([polygon]), ray_count, crossing)
    return centers[0], radii[0]


def decode_rays(center: ArrayLike, radii: ArrayLike) -> np.ndarray:
    """Return the (..., rays, 2) vertices of polygons: the inverse of `encode_rays`.

    center  (..., 2) x and y
    radii   (..., rays)

    >>> barreleye.decode_rays((4, 2), (4, 2, 4, 2)).round().tolist()
    [[8.0, 2.0], [4.0, 4.0], [0.0, 2.0], [4.0, 0.0]]
    """
    centers, lengths = _to_finite_array("center", center), _to_finite_array("radii", radii)
    if not lengths.ndim or lengths.shape[-1] < 3 or centers.shape != (*lengths.shape[:-1], 2):
        raise BarreleyeError(
            "center and radii must have shapes (..., 2) and (..., rays), with at least 3 rays; "
            f"got {centers.shape} and {lengths.shape}"
        )
    vertices = convert_rays_to_points(
        centers.reshape(-1, 2), lengths.reshape(-1, lengths.shape[-1])
    )
    return vertices.reshape(*lengths.shape, 2)


def fit_anchors(box_sizes: ArrayLike, anchor_count: int = 9) -> np.ndarray:
    """Return (anchor_count, 2) anchors sorted by area: k-means++ with 1 - IoU as the distance.

    box_sizes     (N, 2) positive widths and heights, in pixels of the network's input
    anchor_count  from 1 to 100

    >>> barreleye.fit_anchors([(10, 20), (10, 20), (50, 30)], anchor_count=2).tolist()
    [[10.0, 20.0], [50.0, 30.0]]
    """
    _require_integer("anchor_count", anchor_count, 1, 100)
    sizes = _to_finite_array("box_sizes", box_sizes).astype(float)
    if sizes.shape[1:] != (2,) or not len(sizes):
        raise BarreleyeError(f"box_sizes must have shape (N, 2) with N > 0, got {sizes.shape}")
    if sizes.min() <= 0:
        raise BarreleyeError(f"box_sizes must be positive, got {sizes.min():g}")
    return anchors.fit_anchors(sizes, anchor_count)


def _to_finite_array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
        if np.isfinite(array).all():
            return array
    except TypeError, ValueError:
        raise BarreleyeError(
            f"{name} must be a rectangular array of numbers, got a {type(values).__name__}"
        ) from None
    raise BarreleyeError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")


def _require_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    if not (isinstance(value, int | np.integer) and minimum <= value <= maximum):
        raise BarreleyeError(
            f"{name} must be an integer from {minimum} to {maximum}, got {value!r}"
        )


def build_model(
    name: str,
    class_names: Sequence[str],
    weights: PathLike | None = None,
    *,
    head: str | None = None,
    rays: int | None = None,
    crossing: Crossing | None = None,
    ray_branch: bool | None = None,
    deformable: bool | None = None,
    coordinate_attention: bool | None = None,
    slim_neck: bool | None = None,
    anchors: Sequence[tuple[float, float]] | None = None,
) -> DetectionModel:
    """Return a detector as a `torch.nn.Module`, in training mode.

    name         a name that `train --model` takes, such as "yolox-nano" or "parking-s"
    class_names  the classes to detect
    weights      what `load_torch_model` takes, or a backbone's state dict; matching layers and
                 classes are copied. None gives random weights
    anchors      nine (width, height) pairs in pixels, for YOLOv5

    The other options are the recipe keys of the same names; None selects the model's default.

    >>> model = barreleye.build_model("parking-n", ["vehicle", "person"])
    >>> model.decode(model(torch.zeros(1, 3, 64, 64)))["scores"].shape
    torch.Size([1, 252, 2])
    """
    arguments = locals()
    options = {key: arguments[key] for key in _ARCHITECTURE_OPTIONS if arguments[key] is not None}
    require_extra("train", "build_model")
    from barreleye.models import pretrained
    from barreleye.models.model import DetectionModel
    from barreleye.models.registry import get_family

    family, spec = get_family(name), _build_spec(name, class_names, options)
    if weights is None:
        return DetectionModel(spec)
    path = _find_weights_file(weights)
    if family.load_backbone and (state := pretrained.read_backbone_state(path)) is not None:
        model = DetectionModel(spec)
        family.load_backbone(model.network.backbone, state, path)
        return model.train()
    source = pretrained.read_weights(path)
    if (stored_name := source.spec.architecture.name) != spec.architecture.name:
        raise BarreleyeError(f"{path} contains {stored_name}, but name is {name}")
    matches = ClassMatcher().find_source_classes(source.spec.classes, spec.classes)
    class_outputs = pretrained.get_inherited_outputs(source.spec, matches)
    inherited = {
        "kinds": pretrained.count_class_outputs(class_outputs),
        "anchors": spec.architecture.anchors or source.spec.architecture.anchors,
    }
    architecture = spec.architecture.model_copy(update=inherited)
    model = DetectionModel(spec.model_copy(update={"architecture": architecture}))
    pretrained.transfer_weights(source, model, class_outputs)
    return model


def _build_spec(name: str, class_names: Sequence[str], options: dict[str, Any]) -> ModelSpec:
    from barreleye.models.registry import get_family, resolve_model_name

    family = get_family(name)
    supported = [key for key in _ARCHITECTURE_OPTIONS if key in family.supported_keys]
    for key in options:
        require_choice(f"{name}'s option", key, supported)
    defaults = {key: value for key, value in family.default_config.items() if key in supported}
    if "ray_branch" in supported:
        defaults["ray_branch"] = options.get("head", "residual") == "residual"
    if isinstance(class_names, str):
        raise BarreleyeError(f"class_names must be a list of names, got {class_names!r}")
    architecture = {"name": resolve_model_name(name), **defaults, **options}
    try:
        return ModelSpec.model_validate({"architecture": architecture, "classes": class_names})
    except ValidationError as error:
        raise BarreleyeError(f"build_model: {format_validation_error(error)}") from None


def load_torch_model(model: PathLike) -> DetectionModel:
    """Return a trained detector as a `torch.nn.Module`, in evaluation mode.

    model  a run directory or one of its `.safetensors` files, a name such as "overhead", or YOLOX's
           or YOLOv5's weights

    >>> barreleye.load_torch_model("run").spec.classes
    ('vehicle', 'person')
    """
    require_extra("train", "load_torch_model")
    from barreleye.models.pretrained import read_weights

    return read_weights(_find_weights_file(model))


def _find_weights_file(model: PathLike) -> Path:
    from barreleye.training.run_directory import RunDirectory

    if record := find_named_detector(model):
        return record.fetch_trainable_weights()
    path = Path(model)
    return RunDirectory(path).get_exported_weights() if path.is_dir() else path


def register_backbone(name: str, factory: Callable[[], torch.nn.Module]) -> None:
    """Register a backbone as the model `name`, with YOLOX's neck and head.

    name     letters, digits, `-` and `_`
    factory  returns a module that maps (B, 3, H, W) RGB pixels from 0 to 255 to a list of three
             NCHW maps, at strides 8, 16 and 32

    It trains from scratch, unless `init` names a run or a file with the module's state dict. The
    exported ONNX file runs without the registration; the run's `.safetensors` files need it.

    >>> barreleye.register_backbone("my-net", MyBackbone)
    >>> barreleye.train("data", "run", model="my-net")
    PosixPath('run')
    """
    require_extra("train", "register_backbone")
    from barreleye.models import registry

    registry.register_backbone(name, factory)


def register_loss(name: str, function: LossFunction) -> None:
    """Register a loss term, which the recipe key `loss.terms` then enables with a weight.

    name      the term's key in `loss.terms` and in the logs
    function  takes the model, its outputs and the targets, and returns a scalar tensor

    >>> barreleye.register_loss("l1", lambda model, outputs, _: outputs.features[0].abs().mean())
    >>> barreleye.train("data", "run", set={"loss.terms": {"l1": 0.1}})
    PosixPath('run')
    """
    require_extra("train", "register_loss")
    from barreleye.models import losses

    losses.register_loss(name, function)
