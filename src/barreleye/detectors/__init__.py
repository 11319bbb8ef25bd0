"""Detector families: registry, output decoders and inference runtimes. Does not import torch."""
