"""An ONNX or OpenVINO model file: its inputs, outputs, metadata and image preprocessing."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx

from barreleye import limits
from barreleye.detectors.metadata import Metadata, read_metadata
from barreleye.detectors.network import DEFAULT_SIZE
from barreleye.detectors.onnx_files import read_onnx
from barreleye.detectors.runtime import (
    Session,
    format_runtime_error,
    get_openvino_core,
    open_session,
)
from barreleye.errors import BarreleyeError, format_list, require_extra
from barreleye.files import require_file
from barreleye.geometry.letterbox import STRIDE, Size, get_image_size, make_padded_batch, pad_image
from barreleye.progress import log

SIZES_INPUT = "orig_target_sizes"  # (B, 2) width and height, in RT-DETR and D-FINE exports
_PROBE_SIZE = (384, 256)  # An unusual input size, to test whether a model is really dynamic.


class TensorInfo(NamedTuple):
    """A model input or output. Dynamic dimensions of `shape` are None."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        shape = "x".join("?" if length is None else str(length) for length in self.shape)
        return f"{self.name} {self.dtype} {shape}".strip()


class Normalization(NamedTuple):
    """Maps RGB values in [0, 255] to network inputs: `(pixel * scale - mean) / std`."""

    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


class InputFormat(NamedTuple):
    """The preprocessing that converts images into a network's inputs.

    Attributes:
        tensors: The network's inputs, of which the first is (B, C, H, W) floats. Empty if the
            graph takes (B, H, W, 3) uint8 and normalizes it internally.
        normalization: The normalization of the first of `tensors`.
        size: The fixed input width and height in pixels, or None if the size is dynamic.
        stride: A dynamic input is padded to a multiple of this many pixels.
        min_side: The minimum width and height of a dynamic input, in pixels.
        is_centered: Whether an image is centered on a fixed-size input, or else at its top left.
    """

    tensors: tuple[TensorInfo, ...] = ()
    normalization: Normalization = Normalization()
    size: Size | None = None
    stride: int = STRIDE
    min_side: int = 1
    is_centered: bool = True

    def get_batch_size(self, image_count: int) -> int:
        """Return the batch size with which to run `image_count` images."""
        # A dynamic batch axis is run at 1: exports with built-in NMS are traced at one batch size.
        return (self.tensors[0].shape[0] or 1) if self.tensors else image_count

    def get_padded_size(self, size: Size) -> Size:
        """Return the network input's width and height for an image of `size`, in pixels."""
        width, height = (
            math.ceil(max(side, self.min_side) / self.stride) * self.stride for side in size
        )
        return self.size or (width, height)

    def prepare_inputs(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the network's inputs for one batch of (H, W, 3) uint8 RGB `images`.

        If there are fewer images than the fixed batch size, the batch is padded with zeros.
        """
        width, height = padded_size = self.get_padded_size(get_image_size(images[0]))
        if not self.tensors:
            if self.stride != STRIDE:
                images = [pad_image(image, padded_size) for image in images]
            return [make_padded_batch(images)]
        image_input, *size_inputs = self.tensors
        batch_size = self.get_batch_size(len(images))
        scale, mean, std = (
            np.reshape(values, (-1, 1, 1)).astype(np.float32) for values in self.normalization
        )
        batch = np.zeros((batch_size, image_input.shape[1] or 3, height, width), np.float32)
        for planes, image in zip(batch, images, strict=False):
            image = pad_image(image, padded_size)
            if len(planes) == 1:
                image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
            np.multiply(cv2.split(image), scale / std, out=planes)
            if mean.any():
                planes -= mean / std
        sizes = (np.full((batch_size, 2), padded_size, tensor.dtype) for tensor in size_inputs)
        return [batch.astype(image_input.dtype, copy=False), *sizes]


class ModelFile:
    """A parsed model file, which is compiled with `runtime`, `device` and `precision` on demand.

    Attributes:
        path: The `.onnx` file, or the `.xml` file of an OpenVINO model.
        graph: The ONNX model, or None for an OpenVINO model.
        inputs, outputs: The name, dtype and shape of each input and output.
    """

    def __init__(
        self, path: Path, runtime: str = "auto", device: str = "cpu", precision: str = "float32"
    ) -> None:
        self.path, self._backend = path, (runtime, device, precision)
        self.graph = None if path.suffix.lower() == ".xml" else read_onnx(path)
        self._model = self.graph or _read_openvino(path)
        list_tensors = _list_onnx_tensors if self.graph else _list_openvino_tensors
        self.inputs, self.outputs = list_tensors(self._model)

    @cached_property
    def metadata(self) -> Metadata:
        from_transformers = any(tensor.name == "logits" for tensor in self.outputs)
        metadata = read_metadata(self.path, self.graph, from_transformers)
        labels_key = ["model_info", "labels"]  # OpenVINO's tools store the class names here.
        if not metadata.names and not self.graph and self._model.has_rt_info(labels_key):
            names = self._model.get_rt_info(labels_key).astype(str).split()[: limits.CLASSES]
            return metadata.model_copy(update={"names": dict(enumerate(names))})
        return metadata

    def compile_graph(self, model: Any) -> Session:
        """Compile `model`, a rewritten graph of this file, with this file's backend."""
        runtime, device, precision = self._backend
        if model.graph.output[0].name == "boxes":  # bfloat16 is too imprecise for coordinates.
            precision = "float32"
        return open_session(model, self.path, runtime, device, precision)

    @cached_property
    def session(self) -> Session:
        """The unmodified model, compiled in float32.

        Its graph computes pixel coordinates, for which bfloat16 is too imprecise.
        """
        return open_session(self._model, self.path, *self._backend[:2])

    @property
    def has_image_input(self) -> bool:
        """Whether the first input is (B, C, H, W) floats with 1 or 3 channels."""
        if not self.inputs or len(shape := self.inputs[0].shape) != 4:
            return False
        return self.inputs[0].dtype.kind == "f" and shape[1] in (None, 1, 3)

    @cached_property
    def fixed_size(self) -> Size | None:
        """The input width and height in pixels, or None if the model accepts other sizes too."""
        if not any(self.inputs[0].shape[2:]):
            # An export can declare a dynamic size although its anchors were traced at one size.
            with suppress(BarreleyeError):
                self._run_on_noise(_PROBE_SIZE)
                return None
        return self.nominal_size

    @property
    def nominal_size(self) -> Size:
        """The declared input width and height, or those from the metadata if they are dynamic."""
        height, width = self.inputs[0].shape[2:]
        default_size = self.metadata.input_size or (DEFAULT_SIZE, DEFAULT_SIZE)
        return width or default_size[0], height or default_size[1]

    @cached_property
    def sample_outputs(self) -> list[np.ndarray]:
        """The outputs for one image of random noise, without the batch axis.

        They identify the layout: declared shapes are often symbolic, and some layouts differ
        only in their values.
        """
        size, batch_size = self.nominal_size, self.inputs[0].shape[0] or 1
        pixel_count = batch_size * size[0] * size[1]
        if max(size) > limits.NETWORK_SIZES[1] or pixel_count > limits.IMAGE_PIXELS:
            raise BarreleyeError(
                f"{self.path}: input {self.inputs[0]} exceeds the limit of "
                f"{limits.NETWORK_SIZES[1]} pixels per side or "
                f"{limits.IMAGE_PIXELS:,} pixels per batch"
            )
        outputs = self._run_on_noise(size)
        if not all(
            isinstance(output, np.ndarray) and output.shape[:1] == (batch_size,)
            for output in outputs
        ):
            raise self.make_layout_error()
        pairs = zip(self.outputs, outputs, strict=True)
        self.outputs = tuple(tensor._replace(shape=output.shape) for tensor, output in pairs)
        return [output[0] for output in outputs]

    def _run_on_noise(self, size: Size) -> list[np.ndarray]:
        noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
        return self.session(*InputFormat(self.inputs, size=size).prepare_inputs([noise]))

    def get_class_names(self, count: int) -> tuple[str, ...]:
        """Return `count` class names from the metadata, or the class ids if it has no names."""
        if not 0 < count <= limits.CLASSES:
            raise self.make_layout_error(f"expected 1 to {limits.CLASSES:,} classes, got {count}")
        if not (names := self.metadata.classes):
            log.warning(
                "%s has no class names; using class ids. %s.", self.path, self._class_names_hint
            )
            return tuple(map(str, range(count)))
        if len(names) != count:
            raise self.make_layout_error(
                f"the metadata has {len(names)} class names, but the output has {count} classes"
            )
        return names

    def require_class_names(self) -> tuple[str, ...]:
        """Return the class names from the metadata, or raise an error if it has none.

        Needed for outputs that contain class ids, whose shape does not give the class count.
        """
        if not self.metadata.classes:
            raise BarreleyeError(
                f"{self.path} has no class names, and its class count is unknown. "
                f"{self._class_names_hint}"
            )
        return self.metadata.classes

    @property
    def _class_names_hint(self) -> str:
        return f"List the names in {self.path.stem}.yaml next to it, as `names: [person, car]`"

    def make_layout_error(self, reason: str = "unsupported detector layout") -> BarreleyeError:
        """Return an error that states `reason` and lists the model's inputs and outputs."""
        inputs, outputs = format_list(self.inputs) or "none", format_list(self.outputs)
        return BarreleyeError(f"{self.path}: {reason} (inputs: {inputs}; outputs: {outputs})")


_Tensors = tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]


def _list_onnx_tensors(model: onnx.ModelProto) -> _Tensors:
    def describe_tensor(value: onnx.ValueInfoProto) -> TensorInfo:
        tensor = value.type.tensor_type
        is_known_type = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if is_known_type else object
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        return TensorInfo(value.name, np.dtype(dtype), shape)

    # Old exporters also list the initializers as inputs.
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = (value for value in model.graph.input if value.name not in initializer_names)
    return tuple(map(describe_tensor, inputs)), tuple(map(describe_tensor, model.graph.output))


def _list_openvino_tensors(model: Any) -> _Tensors:
    def describe_tensor(port: Any) -> TensorInfo:
        dims = port.partial_shape if port.partial_shape.rank.is_static else ()
        shape = tuple(dim.get_length() if dim.is_static else None for dim in dims)
        name = min(port.names, key=lambda name: (not name.isidentifier(), name), default="")
        return TensorInfo(name, np.dtype(port.element_type.to_dtype()), shape)

    return tuple(map(describe_tensor, model.inputs)), tuple(map(describe_tensor, model.outputs))


def _read_openvino(path: Path) -> Any:
    require_extra("openvino", f"{path} is an OpenVINO model, which")
    for file in (path, path.with_suffix(".bin")):
        require_file(file, limits.MODEL_FILE_BYTES)
    try:
        return get_openvino_core().read_model(path)
    except RuntimeError as error:
        reason = format_runtime_error(error)
        raise BarreleyeError(f"{path}: not an OpenVINO model, or truncated: {reason}") from None
