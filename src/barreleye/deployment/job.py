"""The steps of `export` that follow reading the model, for each target."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from barreleye.deployment import quantize
from barreleye.deployment.float16 import convert_to_float16
from barreleye.deployment.int8 import quantize_graph
from barreleye.deployment.static import build_embedded_graph
from barreleye.deployment.tensorrt import append_nms, build_tensorrt_graph
from barreleye.detectors.model_file import ModelFile
from barreleye.detectors.onnx_files import freeze_prompt_mode
from barreleye.detectors.registry import find_family
from barreleye.errors import BarreleyeError
from barreleye.files import PathLike
from barreleye.geometry.letterbox import Size, compute_padded_size
from barreleye.media.images import read_image
from barreleye.progress import log
from barreleye.structures import ModelSpec
from barreleye.structures.spec import SPEC_KEY

# A converted model, and its comparison with float32 if it is quantized.
ExportResult = tuple[onnx.ModelProto, dict[str, Any] | None]


class ExportJob(NamedTuple):
    """The options of one export, which `barreleye.export` documents.

    `origin` identifies the model in errors. `canvas` is the static width and height in pixels.
    """

    origin: Path
    is_tensorrt: bool
    canvas: Size | None
    int8_data: PathLike | None
    half: bool
    nms: bool

    def convert(self, model: onnx.ModelProto, spec: ModelSpec) -> ExportResult:
        """Convert `model`, a dynamic export with `spec`."""
        is_quantized = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
        if is_quantized and (self.is_tensorrt or self.int8_data is not None):
            raise BarreleyeError(f"{self.origin} is int8 already; pass its float32 model")
        if self.is_tensorrt:
            default_canvas = compute_padded_size((spec.size, spec.size))
            canvas = self.canvas or (spec.prompt.canvas if spec.prompt else default_canvas)
            model, spec = _prepare_static_export(model, spec, canvas)
            model = build_tensorrt_graph(model, canvas)
            model = append_nms(model, spec) if self.nms else model
            return self._reduce_precision(model, spec)
        model, metrics = self._reduce_precision(model, spec)
        if self.canvas:
            if spec.architecture.ray_branch:
                log.warning("--static omits the ray branch, so polygons are less accurate.")
            model, _ = _prepare_static_export(model, spec, self.canvas)
            model = build_embedded_graph(model, self.canvas, self.origin)
        return model, metrics

    def _reduce_precision(self, model: onnx.ModelProto, spec: ModelSpec) -> ExportResult:
        if self.int8_data is None:
            return (convert_to_float16(model, self.origin) if self.half else model), None
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            image_paths, dataset = quantize.split_calibration_data(self.int8_data, directory)
            paths = {dtype: directory / f"{dtype}.onnx" for dtype in ("float32", "int8")}
            onnx.save(model, paths["float32"])
            file = ModelFile(paths["float32"])
            input_format = find_family(file).input(file)
            log.info("Calibrating on %d images.", len(image_paths))
            renderer = quantize.InputRenderer(spec, input_format.size)
            batches = quantize.iter_calibration_batches(image_paths, renderer, input_format)
            model = quantize_graph(model, batches, self.origin, symmetric=self.is_tensorrt)
            model = convert_to_float16(model, self.origin) if self.half else model
            onnx.save(model, paths["int8"])
            metrics: dict[str, Any] = {
                "calibration_frames": len(image_paths),
                "runtime": "onnxruntime",
            }
            if not self.is_tensorrt:  # CPU latency does not predict TensorRT's.
                metrics |= quantize.measure_latency(paths, read_image(image_paths[0]), renderer)
            metrics |= quantize.measure_accuracy(paths, metrics["runtime"], dataset, renderer)
        return model, metrics


def _prepare_static_export(
    model: onnx.ModelProto, spec: ModelSpec, canvas: Size
) -> tuple[onnx.ModelProto, ModelSpec]:
    """Return `model` and `spec` with the prompt always on if it fits `canvas`, and else removed."""
    if spec.view == "upright":
        log.warning(
            "This model detects in upright views. Outside barreleye, its input must be dewarped: "
            "it is less accurate on a raw fisheye image. See barreleye dewarp."
        )
    if spec.prompt and spec.prompt.canvas != canvas:
        log.warning("The prompt is left out: it requires --static %dx%d.", *spec.prompt.canvas)
        spec = spec.model_copy(update={"prompt": None})
    model = freeze_prompt_mode(model, bool(spec.prompt))
    onnx.helper.set_model_props(model, {SPEC_KEY: spec.model_dump_json()})
    return model, spec
