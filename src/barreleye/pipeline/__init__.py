"""The per-frame pipeline: calibration, region selection, inference, fusion and output sinks."""
