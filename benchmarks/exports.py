"""AP50 of a model's TensorRT files, run in ONNX Runtime on a CPU.

python benchmarks/exports.py MODEL DATA OUTPUT_DIRECTORY [VARIANT ...]
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import barreleye
from barreleye.deployment.float16 import convert_to_float16
from barreleye.deployment.int8 import quantize_graph
from barreleye.deployment.quantize import (
    InputRenderer,
    iter_calibration_batches,
    split_calibration_data,
)
from barreleye.deployment.tensorrt import append_nms
from barreleye.detectors.model_file import ModelFile
from barreleye.detectors.onnx_files import read_embedded_spec
from barreleye.detectors.runtime import open_session
from barreleye.detectors.tensorrt_export import FAMILY


def emulate_float16(model):
    """Return a float32 copy that rounds each float16 tensor.

    On a CPU, ONNX Runtime computes float16 nodes in float32 and skips the rounding between them.
    """
    graph, nodes = (model := copy.deepcopy(model)).graph, []
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]).endswith(".float16"):
            if node.op_type == "Cast":
                node.attribute[0].i = TensorProto.FLOAT
            node.output[0] = f"{name}.exact"
            nodes += [
                helper.make_node("Cast", node.output, [f"{name}.rounded"], to=TensorProto.FLOAT16),
                helper.make_node("Cast", [f"{name}.rounded"], [name], to=TensorProto.FLOAT),
            ]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def compute_score_error(model, reference, batches):
    """Return the mean absolute error of the scores that are above 0.1 in either model."""
    actual, expected = (
        np.stack([session(batch)[1] for batch in batches])
        for session in (open_session(graph, "model") for graph in (model, reference))
    )
    return float(np.abs(actual - expected)[np.maximum(actual, expected) > 0.1].mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("variants", nargs="*")
    parser.add_argument("--every", type=int, default=1, help="evaluate every Nth image")
    arguments = parser.parse_args()

    path = arguments.output / "float32.onnx"
    barreleye.export(arguments.model, path, target="tensorrt", static="640x512", overwrite=True)
    file = ModelFile(path)
    model, spec = file.graph, read_embedded_spec(file.graph, path)
    image_paths, dataset = split_calibration_data(arguments.data, arguments.output)
    dataset = dataset.with_samples(dataset.samples[:: arguments.every])
    renderer = InputRenderer(spec, FAMILY.input(file).size)
    batches = list(iter_calibration_batches(image_paths, renderer, FAMILY.input(file)))
    test_paths = [sample.path for sample in dataset.samples[:20]]
    test_batches = list(iter_calibration_batches(test_paths, renderer, FAMILY.input(file)))
    quantize = partial(quantize_graph, model, batches, path)
    variants = {
        "source": None,
        "float32": lambda: model,
        "nms": lambda: append_nms(model, spec),
        "half": lambda: convert_to_float16(model, path),
        "half-rounded": lambda: emulate_float16(convert_to_float16(model, path)),
        "int8": lambda: quantize(symmetric=True),
        "int8-half-rounded": lambda: emulate_float16(convert_to_float16(quantize(True), path)),
        "uint8": quantize,
    }
    for name in arguments.variants or variants:
        variant_path = arguments.model
        if build_variant := variants[name]:
            variant = build_variant()
            helper.set_model_props(variant, {p.key: p.value for p in model.metadata_props})
            onnx.save(variant, variant_path := arguments.output / f"{name}.onnx")
        if "int8" in name:
            print(name, "score error", compute_score_error(variant, model, test_batches))
        metrics = barreleye.evaluate(variant_path, dataset, view="raw", size=640, device="cpu")
        ap50 = {shape: metrics[shape]["ap50"] for shape in ("box", "polygon") if metrics.get(shape)}
        print(name, f"{len(dataset)} images", ap50, flush=True)


if __name__ == "__main__":
    main()
