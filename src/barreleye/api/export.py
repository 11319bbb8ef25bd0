"""`export`: write one ONNX file that contains the network, its prompt and its spec."""

from pathlib import Path

import onnx

from barreleye import limits
from barreleye.deployment.job import ExportJob
from barreleye.deployment.static import describe_operators, serialize_sample
from barreleye.detectors import stock_yolox
from barreleye.detectors.model_file import ModelFile
from barreleye.detectors.onnx_files import read_embedded_spec, read_onnx, require_dynamic
from barreleye.detectors.registry import (
    find_family,
    reject_ultralytics_checkpoint,
    resolve_model_path,
)
from barreleye.errors import BarreleyeError, require_choice, require_extra
from barreleye.files import (
    PathLike,
    claim_outputs,
    require_output_directory,
    write_file,
    write_json,
)
from barreleye.geometry.letterbox import Size, compute_padded_size
from barreleye.progress import log
from barreleye.structures import ModelSpec

_TARGETS = ("onnx", "tensorrt")


def export(
    model: PathLike,
    output: PathLike,
    *,
    target: str = "onnx",
    int8: PathLike | None = None,
    static: str | None = None,
    half: bool = False,
    nms: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a model as one ONNX file, and return its path.

    Args:
        model: A run directory or one of its `.safetensors` files, a name such as "road", or
            YOLOX's or YOLOv5's weights.
        output: The `.onnx` file to write.
        target: "onnx" for ONNX Runtime and OpenVINO, or "tensorrt" for a file with static shapes,
            a (1, 3, H, W) float input and only operators that TensorRT supports.
        int8: A dataset, images or a video on which to calibrate int8 quantization. The comparison
            with float32 is written to `NAME.int8.json`.
        static: A fixed input width and height in pixels, such as "640x480". For TensorRT it
            defaults to the prompt's canvas, or else to a square of the model's size. With the
            "onnx" target it writes a file without decoding for embedded toolchains, and also
            `NAME.operators.txt` and `NAME.sample.npz`.
        half: For TensorRT, whether the network uses float16. Decoding stays in float32.
        nms: For TensorRT, whether the graph includes non-maximum suppression.
        overwrite: Whether to replace existing output files.

    >>> barreleye.export("run", "small.onnx", int8="clip.mp4")
    PosixPath('small.onnx')
    >>> barreleye.export("run", "jetson.onnx", target="tensorrt", half=True)
    PosixPath('jetson.onnx')
    """
    source_path, output_path = Path(model), Path(output)
    if output_path.suffix.lower() != ".onnx":
        raise BarreleyeError(f"-o must name a file that ends in .onnx, got {output_path}")
    require_choice("--target", target, _TARGETS)
    if (half or nms) and target != "tensorrt":
        option = "--half" if half else "--nms"
        raise BarreleyeError(f"{option} requires --target tensorrt, got --target {target}")
    canvas = None if static is None else _parse_canvas(static)
    source_path = source_path if source_path.is_file() else resolve_model_path(model)
    metrics_path, operators_path, sample_path = map(
        output_path.with_suffix, (".int8.json", ".operators.txt", ".sample.npz")
    )
    output_paths = [output_path] if int8 is None else [output_path, metrics_path]
    if is_embedded := canvas is not None and target == "onnx":
        output_paths += [operators_path, sample_path]
    require_output_directory(output_path.parent)
    claim_outputs(output_paths, [source_path], overwrite)

    job = ExportJob(source_path, target == "tensorrt", canvas, int8, half, nms)
    graph, metrics = job.convert(*_read_model(source_path))
    if metrics is not None:
        write_json(metrics_path, metrics)
    if is_embedded:
        lines = describe_operators(graph)
        write_file(operators_path, "\n".join(lines) + "\n")
        write_file(sample_path, serialize_sample(graph))
        log.info("Operators:\n  %s", "\n  ".join(lines))
    write_file(output_path, graph.SerializeToString(), durable=True)
    return output_path


def _parse_canvas(text: str) -> Size:
    """Parse the value of `--static`, such as "640x480", into a width and a height."""
    width_text, _, height_text = text.lower().replace("\u00d7", "x").partition("x")
    width, height = (
        int(side) if side.strip().isdecimal() and len(side) < 9 else 0
        for side in (width_text, height_text)
    )
    low, high = limits.NETWORK_SIZES
    if not (low <= width <= high and low <= height <= high):
        raise BarreleyeError(
            f"--static must be WIDTHxHEIGHT, each from {low} to {high} pixels, got {text}"
        )
    if (padded := compute_padded_size((width, height))) != (width, height):
        raise BarreleyeError(
            f"--static width and height must be multiples of 32, got {text}; "
            f"use {padded[0]}x{padded[1]}"
        )
    return padded


def _read_model(path: Path) -> tuple[onnx.ModelProto, ModelSpec]:
    """Return the dynamic ONNX graph and the spec of an export or a weights file."""
    graph = read_onnx(path) if path.suffix.lower() == ".onnx" else None
    if graph and (spec := read_embedded_spec(graph, path)):
        require_dynamic(graph, path)
        return graph, spec
    is_model_file = graph or path.suffix.lower() == ".xml"
    if is_model_file and find_family(ModelFile(path)) is not stock_yolox.FAMILY:
        raise BarreleyeError(
            f"{path}: cannot convert another tool's export; pass it to detect as it is"
        )
    reject_ultralytics_checkpoint(path)
    require_extra("train", f"exporting {path}")
    from barreleye.models.pretrained import read_weights
    from barreleye.training.export import export_onnx

    weights = read_weights(path)
    return onnx.load_model_from_string(export_onnx(weights)), weights.spec
