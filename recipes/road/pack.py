"""Write a trained road model into the package: python pack.py RUN"""

import sys
from pathlib import Path

import onnx

from barreleye.detectors import road
from barreleye.files import write_file
from barreleye.models.serialization import read_model, write_tensors
from barreleye.structures.spec import SPEC_KEY
from barreleye.training.export import export_onnx

model = read_model(Path(sys.argv[1], "last.safetensors"))
model.spec = model.spec.model_copy(update={"trained_on": ()})
trained = {
    name: tensor.half() if tensor.ndim == 4 else tensor
    for name, tensor in model.state_dict().items()
    if not name.startswith(road.BACKBONE) and tensor.is_floating_point()
}
write_tensors(road.MODEL.tensors, trained, {SPEC_KEY: model.spec.model_dump_json()})
graph = onnx.load_model_from_string(export_onnx(model, fold_constants=False))
for tensor in graph.graph.initializer:
    tensor.ClearField("raw_data")
write_file(road.MODEL.graph, graph.SerializeToString())
print(f"{sum(path.stat().st_size for path in (road.MODEL.graph, road.MODEL.tensors)) / 1e6:.1f} MB")
