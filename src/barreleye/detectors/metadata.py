"""Read a model's metadata from its file and sidecar files. Metadata is never executed."""

import ast
from pathlib import Path
from typing import Annotated, Any

import onnx
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    field_validator,
)

from barreleye import limits
from barreleye.errors import BarreleyeError, format_validation_error
from barreleye.files import parse_yaml, read_json, read_text

_ONNX_METADATA_KEYS = ("names", "imgsz", "stride", "task")
_ClassId = Annotated[int, Field(ge=0, lt=limits.CLASSES)]
_SideLength = Annotated[int, Field(ge=1, le=limits.NETWORK_SIZES[1])]


class Metadata(BaseModel):
    """The supported keys of Ultralytics metadata and of transformers configuration files."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    names: dict[_ClassId, str] = Field({}, validation_alias=AliasChoices("names", "id2label"))
    imgsz: tuple[_SideLength, _SideLength] | None = None  # height, width
    stride: int = Field(32, ge=1, le=256)
    task: str = "detect"
    # Keys of transformers' config.json and preprocessor_config.json:
    model_type: str = "rt_detr"
    size: dict[str, _SideLength | None] | _SideLength = {}
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool | None = None
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)

    @field_validator("names", mode="before")
    @classmethod
    def _parse_names(cls, value: Any) -> Any:
        names = _parse_literal(value) or {}
        return dict(enumerate(names)) if isinstance(names, list | tuple) else names

    @field_validator("imgsz", mode="before")
    @classmethod
    def _parse_image_size(cls, value: Any) -> Any:
        sides = _parse_literal(value)
        return (sides, sides) if isinstance(sides, int) else sides

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names indexed by class id, or () if there are none.

        An id that has no name is named by its number.
        """
        class_count = max(self.names, default=-1) + 1
        return tuple(self.names.get(class_id, str(class_id)) for class_id in range(class_count))

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The input width and height in pixels used for export or training, if they are known."""
        if self.imgsz:
            return self.imgsz[1], self.imgsz[0]
        sides = self.size if isinstance(self.size, dict) else {}
        width, height = sides.get("width"), sides.get("height")
        return (width, height) if width and height else None


def _parse_literal(value: Any) -> Any:
    """Parse a string as a Python literal, which is how Ultralytics stores lists and dicts."""
    if not isinstance(value, str):
        return value
    if len(value) > limits.SETTINGS_FILE_BYTES:
        raise ValueError(f"longer than the limit of {limits.SETTINGS_FILE_BYTES >> 20} MiB")
    try:
        return ast.literal_eval(value.strip() or "None")  # Does not execute code.
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
        raise ValueError("expected a list or dict literal") from None


def read_metadata(path: Path, graph: onnx.ModelProto | None, from_transformers: bool) -> Metadata:
    """Read a model's embedded metadata and the sidecar files that its exporter wrote.

    If these have no class names, the names are read from the YAML file with the model's stem.

    Args:
        path: The path of the `.onnx` or `.xml` file.
        graph: The ONNX model, or None for an OpenVINO model.
        from_transformers: Whether to read config.json and preprocessor_config.json.
    """
    if graph:
        entries = {
            entry.key: entry.value
            for entry in graph.metadata_props
            if entry.key in _ONNX_METADATA_KEYS and entry.value
        }
    else:
        entries = _read_first_existing(path.with_name("metadata.yaml"), path.with_suffix(".yaml"))
    if from_transformers:
        directory = path.absolute().parent
        # Hugging Face repositories store the model in onnx/ and the configuration in the root.
        root = directory.parent if directory.name == "onnx" else directory
        for name in ("config.json", "preprocessor_config.json"):
            entries |= _read_first_existing(directory / name, root / name)
    if "names" not in entries and (
        names := _read_first_existing(path.with_suffix(".yaml")).get("names")
    ):
        entries["names"] = names
    try:
        return Metadata.model_validate(entries)
    except ValidationError as error:
        raise BarreleyeError(
            f"{path}: invalid metadata: {format_validation_error(error)}"
        ) from None


def _read_first_existing(*paths: Path) -> dict[str, Any]:
    """Return the non-empty entries of the first JSON or YAML file in `paths` that exists."""
    if (file := next(filter(Path.is_file, paths), None)) is None:
        return {}
    is_json = file.suffix == ".json"
    content = read_json(file) if is_json else parse_yaml(read_text(file), file, as_text=True)
    if not isinstance(content, dict):
        raise BarreleyeError(
            f"{file}: model metadata must be a mapping with keys such as names, "
            f"got {type(content).__name__}"
        )
    return {key: value for key, value in content.items() if value not in (None, "")}
