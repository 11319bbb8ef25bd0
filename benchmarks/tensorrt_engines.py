"""Parse ONNX files and build their engines with TensorRT for RTX, which needs no GPU for that.

pip install tensorrt-rtx; python benchmarks/tensorrt_engines.py FILE.onnx ...
"""

import sys
from pathlib import Path

import tensorrt_rtx as trt

logger, failure_count = trt.Logger(trt.Logger.ERROR), 0
for path in map(Path, sys.argv[1:]):
    builder = trt.Builder(logger)
    network, config = builder.create_network(), builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    parser = trt.OnnxParser(network, logger)
    engine = parser.parse(path.read_bytes()) and builder.build_serialized_network(network, config)
    print(f"{path}: {f'an engine of {engine.nbytes:,} bytes' if engine else 'failed'}", flush=True)
    failure_count += not engine
sys.exit(failure_count > 0)
