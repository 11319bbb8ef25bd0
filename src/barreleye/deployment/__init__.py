"""Convert ONNX exports for deployment: int8, static shapes and TensorRT. Needs no torch."""
